"""Gathers one node's samples until its window closes. This runs for every record, so it does little."""

from dataclasses import dataclass, field

from gpuvigil.models.inventory import Gpus, Sample
from gpuvigil.schemas.metrics import Shape, names_of
from gpuvigil.schemas.surroundings import Host, Steps
from gpuvigil.schemas.telemetry import MAX_DETAILS, Readings
from gpuvigil.schemas.timeline import node_window

SERIES = names_of(Shape.SERIES)

# With sparse samples a window stays open until it has enough for a spread and a slope.
MIN_SAMPLES = 3
MAX_SAMPLES = 4096
GAP_S = 120.0
GAP_INTERVALS = 5


@dataclass
class WindowBuffer:
    gpus: Gpus = field(default_factory=dict)
    times: list[float] = field(default_factory=list)
    series: list[dict[str, list[float | None] | None]] = field(default_factory=list)
    latest: Readings = field(default_factory=dict)
    host: Host | None = None
    steps: list[Steps] = field(default_factory=list)

    def add(self, sample: Sample) -> None:
        times = self.times
        # Only the third sample can tell whether the second came after a gap or at the usual pace.
        if len(times) == 2 and is_gap(times[1] - times[0], sample.time - times[1]):
            del times[0], self.series[0]
        self.gpus = sample.gpus
        times.append(sample.time)
        self.series.append(dict(zip(SERIES, map(sample.metrics.get, SERIES), strict=True)))
        self.latest.update(sample.metrics)
        self.host = sample.record.host or self.host
        if sample.record.steps and len(self.steps) < MAX_DETAILS:
            self.steps += sample.record.steps

    def closes_before(self, sample: Sample) -> bool:
        times = self.times
        if not times:
            return False
        if len(times) >= MAX_SAMPLES or (sample.gpus is not self.gpus and [*sample.gpus] != [*self.gpus]):
            return True
        if len(times) >= MIN_SAMPLES:
            return node_window(sample.time) > node_window(times[-1])
        return len(times) > 1 and is_gap(sample.time - times[-1], times[-1] - times[-2])

    def is_usable(self) -> bool:
        return len(self.times) > 1 and bool(self.gpus)


def is_gap(pause: float, interval: float) -> bool:
    return pause > max(GAP_S, GAP_INTERVALS * interval)
