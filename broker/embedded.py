"""A Kafka broker inside this process, used only by the demo.

It is librdkafka's mock cluster: topics get four partitions, nothing is compacted, and a partition silently drops its
oldest records once it holds 5 MB.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka import Producer

from gpuvigil.broker.topics import Topics


@contextmanager
def embedded_broker(topics: Topics) -> Iterator[str]:
    """Yields the broker's address on loopback."""
    host = Producer({"test.mock.num.brokers": 1, "log_level": 0})
    for topic in topics.configs():
        # Asking for a topic is the only way to create one here.
        metadata = host.list_topics(topic, timeout=10)
    (broker,) = metadata.brokers.values()
    yield f"{broker.host}:{broker.port}"
