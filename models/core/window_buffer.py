"""Gathers one node's samples until its window closes. This runs for every record, so it does little."""

import math
import struct
from collections.abc import Sequence
from functools import cache
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

from gpuvigil.models.core.inventory import Gpus, Sample
from gpuvigil.models.core.metrics import Metrics
from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.surroundings import Host, Port, Process, Steps
from gpuvigil.schemas.telemetry import MAX_DETAILS, Readings
from gpuvigil.schemas.timeline import node_window

# With sparse samples a window stays open until it has enough for a spread and a slope.
MIN_SAMPLES = 3
MAX_SAMPLES = 4096
GAP_S = 120.0
GAP_INTERVALS = 5

# Little-endian doubles, sample after sample. As Python's floats they would be four times as large, and slow to free.
Packed = Annotated[bytearray, PlainValidator(lambda stored: bytearray(stored)), PlainSerializer(bytes)]


@cache
def _doubles(count: int) -> struct.Struct:
    return struct.Struct(f"<{count}d")


def pack(values: Sequence[float | None]) -> bytes:
    return _doubles(len(values)).pack(*(math.nan if value is None else value for value in values))


_MISSING = pack([None])


@state
class WindowBuffer:
    gpus: Gpus = stored("gpus", factory=dict)
    times: list[float] = stored("times", factory=list)
    series: dict[str, Packed] = stored("series", factory=dict)
    latest: Readings = stored("latest", factory=dict)
    host: Host | None = stored("host", default=None)
    ports: list[Port] | None = stored("ports", default=None)
    processes: list[Process] | None = stored("processes", default=None)
    steps: list[Steps] = stored("steps", factory=list)
    # It ends a recording that is too short for any hold time, such as a single report.
    is_snapshot: bool = stored("is_snapshot", default=False)

    def add(self, sample: Sample, known: Metrics) -> None:
        time, self.gpus, metrics, record = sample.time, sample.gpus, sample.metrics, sample.record
        times, series, one_sample = self.times, self.series, _doubles(len(self.gpus))
        # Only the third sample can tell whether the second came after a gap or at the usual pace.
        if len(times) == 2 and is_gap(times[1] - times[0], time - times[1]):
            del times[0]
            for column in series.values():
                del column[: one_sample.size]
        filled = len(times) * one_sample.size
        for name in known.series:
            if values := metrics.get(name):
                if (packed := series.get(name)) is None or len(packed) != filled:
                    packed = series[name] = self.samples_of(name)
                try:
                    packed += one_sample.pack(*values)
                except struct.error:
                    packed += pack(values)
        times.append(time)
        self.latest.update(metrics)
        if len(self.latest) > len(known.all):
            self.latest = {name: values for name, values in self.latest.items() if name in known.all}
        self.host, self.ports = record.host or self.host, record.ports or self.ports
        self.processes = record.processes or self.processes
        if record.steps and len(self.steps) < MAX_DETAILS:
            self.steps += record.steps

    def samples_of(self, metric: str) -> bytearray:
        """One value for each time and GPU."""
        column = self.series.get(metric, bytearray())
        return column + _MISSING * (len(self.times) * len(self.gpus) - len(column) // len(_MISSING))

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
        return (len(self.times) > 1 or self.is_snapshot) and bool(self.gpus)


def is_gap(pause: float, interval: float) -> bool:
    return pause > max(GAP_S, GAP_INTERVALS * interval)
