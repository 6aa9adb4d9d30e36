"""How the fleet stands now: each node's last window, the open alerts, and whether any of it is fresh."""

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from gpuvigil.dashboard.rows import readings_of
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.health import Heartbeat, Ranking
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.telemetry import Gpu

FRESH_S = 180.0
MISSED_WINDOWS = 3
HEALTH = ("ok", "info", "warning", "critical")


class Seen(NamedTuple):
    summary: Summary
    written_at: float

    def follows(self, other: "Seen") -> bool:
        """Another recording may begin at any time."""
        if self.summary.recording == other.summary.recording:
            return self.summary.start >= other.summary.start
        return self.written_at >= other.written_at

    def is_stale(self, now: float, newest: float) -> bool:
        """A recording keeps a time of its own, and is fresh while it plays."""
        limit_s, time = max(FRESH_S, MISSED_WINDOWS * self.summary.seconds), self.summary.time.timestamp()
        return now - self.written_at > limit_s or (newest if self.summary.recording else now) - time > limit_s


class GpuNow(NamedTuple):
    summary: Summary
    place: int
    gpu: Gpu
    is_stale: bool
    alerts: list[Alert]  # its own, and those of its whole node

    @property
    def health(self) -> int:
        """An index into `HEALTH`."""
        return max((alert.severity.rank + 1 for alert in self.alerts), default=0)

    @property
    def readings(self) -> dict[str, float | None]:
        return readings_of(self.summary, self.place)

    @property
    def deviation(self) -> float | None:
        """The largest of its load-adjusted signals, in each of which sound GPUs scatter by about 1."""
        signals = (values[self.place] for name, values in self.summary.features.items() if name.startswith("signal."))
        return max((abs(value) for value in signals if value is not None), default=None)


@dataclass
class Present:
    """One thread writes while others read, so readers take copies."""

    nodes: dict[tuple[str, str], Seen] = field(default_factory=dict)
    open_alerts: dict[str, Alert] = field(default_factory=dict)
    rankings: dict[str, Ranking] = field(default_factory=dict)
    heartbeats: dict[int, Heartbeat] = field(default_factory=dict)

    def clusters(self) -> list[str]:
        return sorted({name for name, _ in [*self.nodes]} | {alert.cluster for alert in [*self.open_alerts.values()]})

    def nodes_of(self, cluster: str) -> list[Seen]:
        return [seen for (name, _), seen in [*self.nodes.items()] if name == cluster]

    def alerts_of(self, cluster: str) -> list[Alert]:
        """The gravest first, and of those the newest."""
        own = (alert for alert in [*self.open_alerts.values()] if alert.cluster == cluster)
        return sorted(own, key=lambda alert: (alert.suppressed, -alert.severity.rank, -alert.started_at.timestamp()))

    def newest(self, cluster: str) -> float:
        """The time of its latest data, at which every range ends."""
        return max((seen.summary.time.timestamp() for seen in self.nodes_of(cluster)), default=time.time())

    def heartbeat_at(self) -> float | None:
        """Of the slowest partition."""
        beats = [*self.heartbeats.values()]
        return min(beat.time.timestamp() for beat in beats) if beats and len(beats) >= beats[0].partitions else None

    def gpus_of(self, cluster: str) -> list[GpuNow]:
        on: dict[tuple[str, int | None], list[Alert]] = defaultdict(list)
        for alert in self.alerts_of(cluster):
            for subject in alert.subjects:
                on[subject.node, subject.gpu].append(alert)
        now, newest, gpus = time.time(), self.newest(cluster), []
        for seen in self.nodes_of(cluster):
            node, is_stale = seen.summary.node, seen.is_stale(now, newest)
            for place, gpu in enumerate(seen.summary.gpus):
                alerts = [*on.get((node, gpu.index), ()), *on.get((node, None), ())]
                gpus.append(GpuNow(seen.summary, place, gpu, is_stale, alerts))
        return gpus
