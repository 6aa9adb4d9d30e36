import gc

from quixstreams import Application

from benchmarks.speed.rivals import textbook
from benchmarks.speed.rivals.meter import BROKERS, TOPIC, Meter

app = Application(broker_address=BROKERS, consumer_group=TOPIC, auto_offset_reset="earliest", loglevel="ERROR")
meter = Meter()
app.dataframe(app.topic(TOPIC, value_deserializer="bytes")).apply(textbook.score).update(lambda _: meter.count())

# The same favour that gpuvigil does itself.
gc.set_threshold(100_000, 50, 100)
app.run()
