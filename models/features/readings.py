"""The metrics that `anomaly` compares among the ranks of a job, in the order in which its models see them."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from gpuvigil.schemas.metrics import METRICS, Metric, Noise
from gpuvigil.schemas.site_metrics import site_metric
from gpuvigil.schemas.units import Unit, unit_of

_GROUPS = ("load", "clocks", "heat", "cooling", "memory_heat", "cores", "traffic", "links")


class Reading(NamedTuple):
    metric: str
    title: str
    unit: Unit
    noise: Noise

    @property
    def name(self) -> str:
        return self.noise.signal

    @property
    def is_site(self) -> bool:
        return self.metric not in METRICS


def _readings(metrics: dict[str, Metric]) -> list[Reading]:
    return [
        Reading(name, metric.title, unit_of(name if name in METRICS else ""), metric.noise)
        for name, metric in metrics.items()
        if metric.noise
    ]


READINGS = tuple(sorted(_readings(METRICS), key=lambda reading: _GROUPS.index(reading.noise.group)))

# Power is left out, since `straggler` and `load_imbalance` compare the nodes' loads.
ACROSS_NODES = tuple(
    reading
    for reading in READINGS
    if min(reading.noise.below, reading.noise.above) < math.inf and reading.noise.group != "load"
)


def all_readings(site_metrics: Iterable[str] = ()) -> tuple[Reading, ...]:
    return (*READINGS, *_readings({name: site_metric(name) for name in site_metrics}))
