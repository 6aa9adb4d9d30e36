"""Reads the checkpoints topic.

A Faust table could do this, but a rebalance during a fetch may drop some of a table's records, and Faust's recovery
then waits for them forever.
"""

from collections.abc import Collection
from dataclasses import dataclass, field

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, TopicPartition

from gpuvigil.broker.connection import Connection
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.errors import GpuvigilError

POLL_S = 0.2


@dataclass
class _CachedPartition:
    next_offset: int = OFFSET_BEGINNING
    records: dict[bytes, bytes] = field(default_factory=dict)


class CheckpointLog:
    """Caches the records of a partition while it stays assigned, so that after a rebalance only newer ones are read."""

    def __init__(self, settings: KafkaSettings) -> None:
        topics = Topics(settings.topic_prefix)
        self._topic = topics.checkpoints
        self._consumer = Consumer(
            Connection(settings).config()
            | {
                # It joins no group, but librdkafka needs a group id that the ACLs allow.
                "group.id": topics.worker_group,
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "auto.offset.reset": "earliest",
                "fetch.wait.max.ms": 50,
            }
        )
        self._cache: dict[int, _CachedPartition] = {}
        self._unread: set[int] = set()

    def assign(self, partitions: Collection[int]) -> None:
        self._cache = {partition: self._cache.get(partition, _CachedPartition()) for partition in partitions}
        self._unread = set(partitions)
        self._consumer.assign(
            [TopicPartition(self._topic, at, cached.next_offset) for at, cached in self._cache.items()]
        )

    def catch_up(self) -> bool:
        """Reads until no more records arrive. Returns True once every partition has been read to its end."""
        while self._unread and (message := self._consumer.poll(POLL_S)) is not None:
            partition, error = message.partition() or 0, message.error()
            if not error:
                cached = self._cache[partition]
                cached.records[message.key() or b""] = message.value() or b""
                cached.next_offset = (message.offset() or 0) + 1
            elif error.code() == KafkaError._PARTITION_EOF:
                self._unread.discard(partition)
            elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise GpuvigilError(f"Kafka denies access to {self._topic}. See `gpuvigil topics --print`.")
        if not self._unread:
            self._consumer.unassign()
        return not self._unread

    def records(self, partition: int) -> dict[bytes, bytes]:
        """The latest value of each key."""
        return self._cache[partition].records
