"""What detectors judge: one window each of many nodes, as a part of their `Samples`, set against the window before."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, known, only, otherwise
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.samples import ByMetric, Samples
from gpuvigil.models.core.window_buffer import GAP_INTERVALS, GAP_S
from gpuvigil.schemas.metrics import ClockEvent, Shape, names_of
from gpuvigil.schemas.surroundings import Host

COUNTERS = names_of(Shape.COUNTER)

REMEMBERS = {"end": Remember()} | {name: Remember() for name in COUNTERS}


class Window:
    def __init__(self, samples: Samples, part: slice, memory: Memory) -> None:
        self._all, self._part = samples, part
        self.times, self.start, self.end = samples.times[part], samples.start[part], samples.end[part]
        self.shape, self.samples, self.interval = self.start.shape, samples.count, samples.interval[part]
        self.seconds: Floats = self.interval * self.samples
        self.elapsed: Floats = otherwise(self.end - memory["end"], self.seconds)
        self.after_gap: Mask = ~(self.start - memory["end"] <= np.maximum(GAP_S, GAP_INTERVALS * self.interval))
        memory["end"] = self.end

        def own(feature: ByMetric) -> ByMetric:
            return ByMetric(lambda metric: feature[metric][part])

        self.series, self.latest, self.when_busy = own(samples.series), own(samples.latest), own(samples.when_busy)
        self.mean, self.spread, self.slope = own(samples.mean), own(samples.spread), own(samples.slope)
        self.highest, self.lowest, self.busy_mean = own(samples.highest), own(samples.lowest), own(samples.busy_mean)
        self.busy_samples, self.busy_share = samples.busy_samples[part], samples.busy_share[part]
        self.others, self.same_model, self.same_job = samples.others, samples.same_model[part], samples.same_job[part]
        self.growth = {metric: self._count_growth(metric, memory) for metric in COUNTERS}

    def has(self, metric: str) -> Mask:
        return self._all.has[metric][self._part]

    def share_with(self, events: ClockEvent) -> Floats:
        return self._all.share_with[events][self._part]

    def derive(self, feature: Callable[[Samples], Floats]) -> Floats:
        """A feature of the caller's own. It is worked out once, for all the windows that wait to be judged."""
        return self._all.derived[feature][self._part]

    @cached_property
    def hosts(self) -> list[Host]:
        return [buffer.host or Host() for buffer in self._all.buffers[self._part]]

    def _count_growth(self, metric: str, memory: Memory) -> Floats:
        """A counter's first value is history and a fall is a reset: neither is growth."""
        now = self.latest[metric]
        if metric not in self._all.metrics:
            return now
        growth = only(known(now), np.fmax(now - memory[metric], 0))
        memory[metric] = otherwise(now, memory[metric])
        return growth
