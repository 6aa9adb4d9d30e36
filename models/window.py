"""The closed windows of many nodes as arrays, with their rolling features.

Everything here is `(nodes, gpus)`; series add an axis of samples, and peer masks one of GPUs.
"""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import numpy as np

from gpuvigil.models import arrays
from gpuvigil.models.arrays import Floats, Mask, known, only, otherwise
from gpuvigil.models.memory import Memory, Remember
from gpuvigil.models.window_buffer import GAP_INTERVALS, GAP_S, SERIES, WindowBuffer
from gpuvigil.schemas.metrics import FIRST_BLANK, LAST_BLANK, METRICS, ClockEvent, Shape, names_of
from gpuvigil.schemas.surroundings import Host
from gpuvigil.schemas.telemetry import Gpu

COUNTERS = names_of(Shape.COUNTER)
BUSY_PCT = 80.0

REMEMBERS = {"end": Remember()} | {name: Remember() for name in COUNTERS}


class _Computed(dict[str, Floats]):
    """Works a feature out the first time that a detector asks for it."""

    def __init__(self, compute: Callable[[str], Floats]) -> None:
        self._compute = compute

    def __missing__(self, metric: str) -> Floats:
        self[metric] = self._compute(metric)
        return self[metric]


class Window:
    """All buffers have the same number of GPUs and of samples. A lost GPU's values are blanked."""

    def __init__(self, buffers: Sequence[WindowBuffer], lost: Mask, memory: Memory) -> None:
        self._buffers = buffers
        self._lost = lost
        self.gpus = [list(buffer.gpus.values()) for buffer in buffers]
        self.shape = lost.shape
        self.samples = len(buffers[0].times)

        self.times: Floats = np.array([buffer.times for buffer in buffers])[:, None, :]
        self.start: Floats = np.broadcast_to(self.times[..., 0], self.shape)
        self.end: Floats = np.broadcast_to(self.times[..., -1], self.shape)
        self.interval: Floats = np.broadcast_to(arrays.quantile(np.diff(self.times), 0.5), self.shape)
        self.seconds: Floats = self.interval * self.samples
        self.elapsed: Floats = otherwise(self.end - memory["end"], self.seconds)
        self.after_gap: Mask = ~(self.start - memory["end"] <= np.maximum(GAP_S, GAP_INTERVALS * self.interval))
        memory["end"] = self.end

        self.series = _Computed(self._read_series)
        self.latest = _Computed(self._read_latest)
        self.mean = _Computed(lambda metric: arrays.mean(self.series[metric]))
        self.spread = _Computed(lambda metric: arrays.spread(self.series[metric]))
        self.slope = _Computed(lambda metric: arrays.slope(self.series[metric], self.times))
        self.highest = _Computed(lambda metric: arrays.highest(self.series[metric]))
        self.lowest = _Computed(lambda metric: arrays.lowest(self.series[metric]))
        self.when_busy = _Computed(lambda metric: only(self.busy_samples, self.series[metric]))
        self.growth = {metric: self._count_growth(metric, memory) for metric in COUNTERS}

    def has(self, metric: str) -> Mask:
        return known(self.highest[metric] if metric in SERIES else self.latest[metric])

    @cached_property
    def busy_samples(self) -> Mask:
        return self.series["utilization_pct"] >= BUSY_PCT

    @cached_property
    def busy_share(self) -> Floats:
        return arrays.mean(only(known(self.series["utilization_pct"]), self.busy_samples.astype(float)))

    def share_with(self, events: ClockEvent) -> Floats:
        """The share of samples in which any of these held the clock down."""
        reasons = self.series["clock_event_reasons"]
        flagged = (otherwise(reasons, 0).astype(int) & int(events)) > 0
        return arrays.mean(only(known(reasons), flagged.astype(float)))

    @cached_property
    def others(self) -> Mask:
        return ~np.eye(self.shape[1], dtype=bool)[None]

    @cached_property
    def same_model(self) -> Mask:
        return self._pairs_agree(lambda gpu: gpu.model) & self.others

    @cached_property
    def same_job(self) -> Mask:
        """Where jobs are not reported, the ranks of one job give themselves away by their memory."""
        named = np.array([[bool(gpu.jobs) for gpu in gpus] for gpus in self.gpus])
        unlike_memory = np.abs(arrays.ratios(self.mean["memory_used_bytes"]) - 1) > 0.1
        same_names = self._pairs_agree(lambda gpu: tuple(gpu.jobs or ()))
        agree: Mask = same_names & (named[..., None] | ~unlike_memory) & self.same_model
        return agree

    @cached_property
    def hosts(self) -> list[Host]:
        return [buffer.host or Host() for buffer in self._buffers]

    def per_gpu(self, lookup: Callable[[Gpu], float]) -> Floats:
        return np.array([[lookup(gpu) for gpu in gpus] for gpus in self.gpus], dtype=float)

    def _pairs_agree(self, trait: Callable[[Gpu], Collection[str] | None]) -> Mask:
        codes: dict[Collection[str] | None, int] = {}
        coded = self.per_gpu(lambda gpu: codes.setdefault(trait(gpu), len(codes)))
        agree: Mask = coded[:, :, None] == coded[:, None, :]
        return agree

    def _read_series(self, metric: str) -> Floats:
        if not any(metric in buffer.series for buffer in self._buffers):
            return np.full((*self.shape, self.samples), np.nan)
        packed = np.frombuffer(b"".join(buffer.samples_of(metric) for buffer in self._buffers), "<f8")
        values = np.ascontiguousarray(packed.reshape(-1, self.samples, self.shape[1]).transpose(0, 2, 1))
        return only(_in_range(metric, values) & ~self._lost[..., None], values)

    def _read_latest(self, metric: str) -> Floats:
        if not any(metric in buffer.latest for buffer in self._buffers):
            return np.full(self.shape, np.nan)
        blank = [np.nan] * self.shape[1]
        values = np.array([buffer.latest.get(metric, blank) for buffer in self._buffers], dtype=float)
        return only(_in_range(metric, values) & ~self._lost, values)

    def _count_growth(self, metric: str, memory: Memory) -> Floats:
        """A counter's first value is history and a fall is a reset: neither is growth."""
        now = self.latest[metric]
        growth = only(known(now), np.fmax(now - memory[metric], 0))
        memory[metric] = otherwise(now, memory[metric])
        return growth


def _in_range(metric: str, values: Floats) -> Mask:
    _, low, high, _ = METRICS[metric]
    in_range = (values >= low) & (values <= high)
    return in_range if high < FIRST_BLANK else in_range & ((values < FIRST_BLANK) | (values > LAST_BLANK))
