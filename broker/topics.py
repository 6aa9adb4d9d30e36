"""The topics, their settings, and who needs which rights on them."""

from dataclasses import dataclass, field
from typing import NamedTuple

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
    def deliveries(self) -> str:
        return f"{self.prefix}.deliveries"

    @property
    def notify_group(self) -> str:
        """The names of all groups of `notify` begin with this."""
        return f"{self.prefix}.notify"

    @property
    def for_workers(self) -> list[str]:
        return [name for name in self.configs() if name not in (self.actions, self.deliveries)]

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
            self.deliveries: compacted,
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
            Grant("notify", ("Read", "Write"), "topic", self.deliveries),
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
