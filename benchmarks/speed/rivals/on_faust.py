import asyncio
import gc

import faust

from benchmarks.speed.rivals import textbook
from benchmarks.speed.rivals.meter import BROKERS, TOPIC, Meter

app = faust.App(
    TOPIC, broker=f"kafka://{BROKERS}", value_serializer="raw", web_enabled=False, topic_disable_leader=True
)


@app.agent(app.topic(TOPIC))
async def watch(stream):
    meter = Meter()
    async for value in stream:
        textbook.score(value)
        meter.count()


async def main():
    await app.start()
    await asyncio.Event().wait()


# The same favour that gpuvigil does itself.
gc.set_threshold(100_000, 50, 100)
asyncio.run(main())
