"""What node detectors evaluate: one window each of many nodes, with the changes since the window before."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, known, only, otherwise
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.samples import ByMetric, Samples
from gpuvigil.models.core.window_buffer import GAP_INTERVALS, GAP_S
from gpuvigil.schemas.metrics import ClockEvent, Shape, names_of
from gpuvigil.schemas.surroundings import Host
from gpuvigil.schemas.telemetry import Gpu

COUNTERS = names_of(Shape.COUNTER)

COLUMNS = {"end": Column()} | {name: Column() for name in COUNTERS}


class Window:
    def __init__(self, samples: Samples, part: slice, nodes: Sequence[str], state: GpuState) -> None:
        self._all, self._part, self.nodes = samples, part, nodes
        self.times, self.start, self.end = samples.times[part], samples.start[part], samples.end[part]
        self.shape, self.samples, self.interval = self.start.shape, samples.count, samples.interval[part]
        self.seconds: Floats = self.interval * self.samples
        self.elapsed: Floats = otherwise(self.end - state["end"], self.seconds)
        self.after_gap: Mask = ~(self.start - state["end"] <= np.maximum(GAP_S, GAP_INTERVALS * self.interval))
        state["end"] = self.end

        def own(feature: ByMetric) -> ByMetric:
            return ByMetric(lambda metric: feature[metric][part])

        self.series, self.latest, self.when_busy = own(samples.series), own(samples.latest), own(samples.when_busy)
        self.mean, self.spread, self.slope = own(samples.mean), own(samples.spread), own(samples.slope)
        self.highest, self.lowest, self.busy_mean = own(samples.highest), own(samples.lowest), own(samples.busy_mean)
        self.busy_samples, self.busy_share = samples.busy_samples[part], samples.busy_share[part]
        self.others, self.same_model, self.same_job = samples.others, samples.same_model[part], samples.same_job[part]
        self.was_reset: Mask = np.zeros(self.shape, bool)  # since the window before, going by its counters
        self.growth = {metric: self._count_growth(metric, state) for metric in COUNTERS}

    def has(self, metric: str) -> Mask:
        return self._all.has[metric][self._part]

    def share_with(self, events: ClockEvent) -> Floats:
        return self._all.share_with[events][self._part]

    def derive(self, feature: Callable[[Samples], Floats]) -> Floats:
        """A feature that the caller defines. It is computed once, for all the windows that wait to be evaluated."""
        return self._all.derived[feature][self._part]

    @cached_property
    def corrected_errors(self) -> Floats:
        """In this window, by whichever counter the source has."""
        return otherwise(self.growth["ecc_corrected_total"], self.growth["ecc_corrected_lifetime_total"])

    @cached_property
    def gpus(self) -> list[list[Gpu]]:
        return [list(buffer.gpus.values()) for buffer in self._all.buffers[self._part]]

    @cached_property
    def hosts(self) -> list[Host]:
        return [buffer.host or Host() for buffer in self._all.buffers[self._part]]

    def _count_growth(self, metric: str, state: GpuState) -> Floats:
        """A counter's first value does not count as growth, and a fall is taken for a reset."""
        now = self.latest[metric]
        if metric not in self._all.metrics:
            return now
        growth = only(known(now), np.fmax(now - state[metric], 0))
        self.was_reset |= now < state[metric] / 2
        state[metric] = otherwise(now, state[metric])
        return growth
