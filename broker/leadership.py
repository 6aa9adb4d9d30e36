"""Elects a leader among the running copies of a command, through a consumer group."""

from confluent_kafka import Consumer, TopicPartition

from gpuvigil.broker.connection import Connection, raise_if_denied
from gpuvigil.broker.settings import KafkaSettings


class Leadership:
    """The member that is assigned the topic's first partition is the leader. No records are read."""

    def __init__(self, settings: KafkaSettings, topic: str, group: str, session_timeout_s: float) -> None:
        self._consumer = Consumer(
            Connection(settings).config()
            | {
                "group.id": group,
                "enable.auto.commit": False,
                "session.timeout.ms": round(session_timeout_s * 1000),
                "heartbeat.interval.ms": 1000,
            }
        )
        self._is_leader: bool | None = None
        self._consumer.subscribe([topic], on_assign=self._on_assign, on_revoke=self._on_revoke)

    def check(self, timeout_s: float) -> bool | None:
        """Whether this copy is the leader, or None while that is undecided.

        Call it continually, since it also polls the consumer.
        """
        if (message := self._consumer.poll(timeout_s)) is not None:
            raise_if_denied(message.error(), in_group=True)
        return self._is_leader

    def close(self) -> None:
        self._consumer.close()

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign([])
        self._is_leader = any(partition.partition == 0 for partition in partitions)

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._is_leader = None
