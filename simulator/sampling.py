"""How a node's agent samples. Most report one reading; some report the mean of those since the last sample."""

from collections.abc import Collection

import numpy as np

from gpuvigil.simulator.hardware import GPUS_PER_NODE, Floats

AVERAGING_SHARE = 0.15
READ_EVERY_S = 2
MIN_READINGS, MAX_READINGS = 2, 15


class Sampling:
    def __init__(self, nodes: int, never_averaged: Collection[int], rng: np.random.Generator, step_s: float) -> None:
        self._rng = rng
        self.is_averaged = np.repeat(rng.random((nodes, 1)) < AVERAGING_SHARE, GPUS_PER_NODE, -1)
        self.is_averaged[list(never_averaged)] = False
        self._count = np.where(self.is_averaged, np.clip(step_s // READ_EVERY_S, MIN_READINGS, MAX_READINGS), 1.0)
        self.scatter: Floats = self._count**-0.5  # what is left of a reading's noise in a sample
        self._memory: Floats | None = None

    def busy_share(self, duty: Floats, chance: Floats) -> Floats:
        """The share of a sample's readings that find the GPU computing. `chance` is uniform from 0 to 1."""
        share: Floats = np.ceil(self._count * duty - chance) / self._count + 0.0  # the sum turns -0.0 into 0.0
        return share

    def whole(self, values: Floats) -> Floats:
        """The mean of readings that are whole numbers."""
        means: Floats = ((values * self._count).round() / self._count).round(2)
        return means

    def memory(self, used: Floats) -> Floats:
        """A change comes at some moment between two samples, so the first mean after it lies in between."""
        before, self._memory = used if self._memory is None else self._memory, used
        earlier_share = np.floor(self._rng.random((len(used), 1)) * self._count) / self._count
        means: Floats = (used + earlier_share * (before - used)).round()
        return means
