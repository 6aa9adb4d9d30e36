"""The topics, their settings, and who needs which rights on them."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, ClusterMetadata, OffsetSpec
from confluent_kafka.cimpl import NewTopic

from gpuvigil.broker.connection import Connection
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.schemas.errors import GpuvigilError

DEFAULT_PARTITIONS = 8
_DAY_MS = 86_400_000


class Grant(NamedTuple):
    command: str
    operations: tuple[str, ...]
    resource_type: str
    resource: str
    pattern: str = "literal"


class Retention(NamedTuple):
    """How long raw telemetry is kept. The limit that is reached first applies."""

    hours: float = 24
    gb_per_partition: float = 16


@dataclass(frozen=True)
class Topics:
    prefix: str
    retention: Retention = field(default_factory=Retention)

    @property
    def telemetry(self) -> str:
        return f"{self.prefix}.telemetry"

    @property
    def summaries(self) -> str:
        return f"{self.prefix}.summaries"

    @property
    def checkpoints(self) -> str:
        return f"{self.prefix}.checkpoints"

    @property
    def alerts(self) -> str:
        return f"{self.prefix}.alerts"

    @property
    def health(self) -> str:
        return f"{self.prefix}.health"

    @property
    def dead_letters(self) -> str:
        return f"{self.prefix}.dead-letters"

    @property
    def actions(self) -> str:
        return f"{self.prefix}.actions"

    @property
    def notify_group(self) -> str:
        """Each receiver has a group too, whose name begins with this."""
        return f"{self.prefix}.notify"

    @property
    def for_workers(self) -> list[str]:
        return [name for name in self.configs() if name != self.actions]

    @property
    def for_dashboard(self) -> list[str]:
        return [self.summaries, self.alerts, self.health]

    @property
    def worker_group(self) -> str:
        return f"{self.prefix}.process"

    @property
    def of_stages(self) -> tuple[str, ...]:
        """Workers both read and write these."""
        return self.telemetry, self.summaries, self.checkpoints

    def configs(self) -> dict[str, dict[str, str]]:
        # With this, retention and watermarks follow the broker's clock, not a recording's or a node's.
        broker_time = {"message.timestamp.type": "LogAppendTime"}
        # Compaction skips the newest segment, and a starting worker reads all that is left, so segments are short.
        compacted = {"cleanup.policy": "compact", "segment.ms": "600000", "min.cleanable.dirty.ratio": "0.1"}
        hours, gb = self.retention
        return {
            self.telemetry: {"retention.ms": f"{hours * 3.6e6:.0f}", "retention.bytes": f"{gb * 1e9:.0f}"}
            | broker_time,
            self.summaries: {"retention.ms": str(_DAY_MS)},
            self.checkpoints: compacted,
            self.alerts: {"retention.ms": str(30 * _DAY_MS)},
            self.health: {"retention.ms": str(7 * _DAY_MS)},
            self.dead_letters: {"retention.ms": str(7 * _DAY_MS)},
            self.actions: {"retention.ms": str(365 * _DAY_MS)},
        }

    def grants(self) -> list[Grant]:
        return [
            Grant("collect", ("Write",), "topic", self.telemetry),
            *(Grant("process", ("Read", "Write"), "topic", topic) for topic in self.of_stages),
            Grant("process", ("Read", "Write"), "topic", self.alerts),
            Grant("process", ("Write",), "topic", self.health),
            Grant("process", ("Write",), "topic", self.dead_letters),
            Grant("process", ("Read",), "group", self.worker_group),
            Grant("alerts", ("Read",), "topic", self.alerts),
            Grant("resolve", ("Read",), "topic", self.alerts),
            Grant("resolve", ("Write",), "topic", self.telemetry),
            Grant("notify", ("Read",), "topic", self.alerts),
            Grant("notify", ("Read",), "topic", self.health),
            Grant("notify", ("Write",), "topic", self.dead_letters),
            Grant("notify", ("Read", "Write"), "topic", self.actions),
            Grant("notify", ("Read",), "group", self.notify_group, "prefixed"),
            *(Grant("serve", ("Read",), "topic", topic) for topic in self.for_dashboard),
            Grant("serve", ("Read",), "topic", self.actions),
            Grant("silence", ("Write",), "topic", self.summaries),
            Grant("ack", ("Read",), "topic", self.alerts),
            Grant("ack", ("Write",), "topic", self.summaries),
            Grant("verify", ("Read", "Write"), "topic", self.telemetry),
            Grant("verify", ("Write",), "topic", self.actions),
            Grant("import-repairs", ("Write",), "topic", self.summaries),
            Grant("replay", ("Read",), "topic", self.telemetry),
        ]


class TopicAdmin:
    def __init__(self, settings: KafkaSettings, topics: Topics | None = None) -> None:
        self._timeout_s = settings.connect_timeout_s
        self._topics = topics or Topics(settings.topic_prefix)
        connection = Connection(settings)
        self._client = AdminClient(connection.config())
        self._metadata: ClusterMetadata = connection.establish(self._client)

    def partitions(self, topic: str) -> int:
        """Zero if the topic is missing."""
        known = self._metadata.topics.get(topic)
        return len(known.partitions) if known else 0

    def end_offsets(self, partitions: Iterable[tuple[str, int]], timeout_s: float) -> dict[tuple[str, int], int] | None:
        """None if Kafka does not answer for all of them."""
        wanted = {TopicPartition(*each): OffsetSpec.latest() for each in partitions}  # type: ignore[no-untyped-call]
        answers = self._client.list_offsets(wanted, request_timeout=timeout_s)
        with suppress(KafkaException):
            ends = {(each.topic, each.partition): answer.result().offset for each, answer in answers.items()}
            # A broker that does not answer in time gives a negative one.
            if min(ends.values()) >= 0:
                return ends
        # The client would go on asking a partition's former leader.
        with suppress(KafkaException):
            self._client.list_topics(timeout=timeout_s)
        return None

    def create_missing(
        self, names: Sequence[str], partitions: int = DEFAULT_PARTITIONS, replicas: int | None = None
    ) -> list[str]:
        """Returns the topics that were missing. Those that exist already decide the partition count."""
        missing = [name for name in names if not self.partitions(name)]
        if not missing:
            return []
        partitions = next(filter(None, map(self.partitions, self._topics.of_stages)), partitions)
        replicas = replicas or min(3, len(self._metadata.brokers))
        configs = self._topics.configs()
        wanted = [NewTopic(name, partitions, replicas, config=configs[name]) for name in missing]
        for name, outcome in self._client.create_topics(wanted, request_timeout=self._timeout_s).items():
            try:
                outcome.result()
            except KafkaException as failure:
                if failure.args[0].code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise GpuvigilError(
                        f"Cannot create topic {name}: {failure.args[0].str().rstrip('.')}. "
                        "Give the output of `gpuvigil topics --print` to whoever runs Kafka."
                    ) from None
        self._await_metadata(missing)
        return missing

    def require(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if not self.partitions(name)]:
            raise GpuvigilError(
                f"Topics missing, or hidden from this user: {', '.join(missing)}. Create them with "
                "`gpuvigil topics`, or give the output of `gpuvigil topics --print` to whoever runs Kafka."
            )

    def _await_metadata(self, names: Sequence[str]) -> None:
        deadline = time.monotonic() + self._timeout_s
        while not all(map(self.partitions, names)) and time.monotonic() < deadline:
            time.sleep(0.1)
            self._metadata = self._client.list_topics(timeout=self._timeout_s)
