"""What the software on each node asks of its GPUs, one phase at a time."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gpuvigil.simulator.hardware import GPUS_PER_NODE, Floats


class Phase(NamedTuple):
    """Each value is either a single one for the node, or an array with one for each GPU."""

    seconds: float
    duty: float | Floats = 0.0  # the share of time spent computing
    demand: float | Floats = 0.0  # the mean power wanted while computing, as a share of the limit
    memory: float | Floats = 0.0  # as a share of the total
    in_step: bool = False  # whether the GPUs pause together
    jobs: Sequence[str | None] = (None,) * GPUS_PER_NODE
    hot_spot: float | Floats = 1.0  # at the same power, some programs heat the sensor more than others
    waiting_pct: float | Floats = 0.0  # the utilisation while not computing, which is 100 inside a collective
    constant_power: bool = False  # whether a waiting GPU reads exactly the same watts each time
    ripple: float = 0.0  # from the lowest to the highest power within a batch, as a share of the limit
    clock_dips: float = 0.0  # the share of readings that catch the power cap cutting the clock deeply
    cache: float = 0.0  # the memory that the largest possible batch adds, as a share of the total
    batch_s: float = 1.0


def limited(phases: Iterable[Phase], seconds: float) -> Iterator[Phase]:
    """The phases that start within `seconds`, with the last one cut short."""
    for phase in phases:
        yield phase._replace(seconds=min(phase.seconds, seconds))
        seconds -= phase.seconds
        if seconds <= 0:
            return


class Load:
    """The present phase of every node, as `(nodes, GPUS_PER_NODE)` arrays."""

    def __init__(self, schedules: list[Iterator[Phase]]) -> None:
        self._schedules = schedules
        self._ends = np.zeros(len(schedules))
        shape = (len(schedules), GPUS_PER_NODE)
        self.duty, self.demand, self.memory, self.in_step, self.hot_spot = np.zeros((5, *shape))
        self.waiting_pct, self.constant_power = np.zeros((2, *shape))
        self.ripple, self.clock_dips, self.cache, self.batch_s = np.zeros((4, *shape))
        self.jobs = [Phase(0).jobs] * len(schedules)

    def advance(self, now: float) -> None:
        for node in np.flatnonzero(self._ends <= now).tolist():
            while self._ends[node] <= now:
                phase = next(self._schedules[node])
                self._ends[node] += phase.seconds
            for name in Phase._fields[1:]:
                getattr(self, name)[node] = getattr(phase, name)
