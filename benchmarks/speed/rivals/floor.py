"""Only consumes gpuvigil's records, with confluent-kafka, and decodes them, with pydantic."""

from confluent_kafka import Consumer

from benchmarks.speed.rivals.meter import BROKERS, TOPIC, Meter
from gpuvigil.schemas.telemetry import decode_telemetry

consumer = Consumer({"bootstrap.servers": BROKERS, "group.id": TOPIC, "auto.offset.reset": "earliest"})
consumer.subscribe([TOPIC])
meter = Meter()
while True:
    for message in consumer.consume(500, 0.1):
        decode_telemetry(message.value())
        meter.count()
