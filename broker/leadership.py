"""Picks one among the running copies of a command, through a consumer group."""

from confluent_kafka import Consumer, TopicPartition

from gpuvigil.broker.connection import Connection, raise_denial
from gpuvigil.broker.settings import KafkaSettings


class Leadership:
    """The member that holds the topic's first partition leads. Nothing is read."""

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
        self._leads = False
        self._consumer.subscribe([topic], on_assign=self._take, on_revoke=self._give_up)

    def check(self, timeout_s: float) -> bool:
        """Whether this copy leads now. It must be asked all the time."""
        if (message := self._consumer.poll(timeout_s)) is not None:
            raise_denial(message.error(), in_group=True)
        return self._leads

    def close(self) -> None:
        self._consumer.close()

    def _take(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        consumer.assign([])
        self._leads = any(each.partition == 0 for each in partitions)

    def _give_up(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        self._leads = False
