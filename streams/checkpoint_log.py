"""Reads the checkpoints topic.

A Faust table could do this, but a fetch that a rebalance overtakes may drop a table's records, and
Faust's recovery then waits for them forever.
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
class _Copy:
    next_offset: int = OFFSET_BEGINNING
    records: dict[bytes, bytes] = field(default_factory=dict)


class CheckpointLog:
    """Keeps what it has read of a partition that stays, so that a rebalance reads only the rest."""

    def __init__(self, settings: KafkaSettings) -> None:
        topics = Topics(settings.topic_prefix)
        self._topic = topics.checkpoints
        self._consumer = Consumer(
            Connection(settings).config()
            | {
                # It joins no group, but librdkafka asks for the right to one.
                "group.id": topics.worker_group,
                "enable.auto.commit": False,
                "enable.partition.eof": True,
                "auto.offset.reset": "earliest",
                "fetch.wait.max.ms": 50,
            }
        )
        self._copies: dict[int, _Copy] = {}
        self._unread: set[int] = set()

    def turn_to(self, partitions: Collection[int]) -> None:
        self._copies = {partition: self._copies.get(partition, _Copy()) for partition in partitions}
        self._unread = set(partitions)
        self._consumer.assign([TopicPartition(self._topic, at, copy.next_offset) for at, copy in self._copies.items()])

    def catch_up(self) -> bool:
        """Reads for as long as records come. True once every partition has been read to its end."""
        while self._unread and (message := self._consumer.poll(POLL_S)) is not None:
            partition, error = message.partition() or 0, message.error()
            if not error:
                copy = self._copies[partition]
                copy.records[message.key() or b""] = message.value() or b""
                copy.next_offset = (message.offset() or 0) + 1
            elif error.code() == KafkaError._PARTITION_EOF:
                self._unread.discard(partition)
            elif error.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
                raise GpuvigilError(f"Kafka denies access to {self._topic}. See `gpuvigil topics --print`.")
        if not self._unread:
            self._consumer.unassign()
        return not self._unread

    def records(self, partition: int) -> dict[bytes, bytes]:
        """The latest value of each key."""
        return self._copies[partition].records
