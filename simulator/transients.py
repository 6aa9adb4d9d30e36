"""What changes faster than the samples come, so that each reading catches it at another moment."""

import numpy as np

from gpuvigil.simulator.hardware import Floats
from gpuvigil.simulator.load import Load

# Power within a batch follows sin⁴, which is low for most of the time. This is its mean.
RIPPLE_MEAN = 3 / 8
# The GPUs of a node are read one after another, and their sensors update at different moments.
READ_JITTER_S = 0.6


class Transients:
    def __init__(self, shape: tuple[int, int], rng: np.random.Generator, step_s: float) -> None:
        self._shape, self._rng, self._step_s = shape, rng, step_s
        self._progress_s = np.zeros((shape[0], 1))

    def power(self, load: Load) -> Floats:
        """How far each reading is from the mean power, as a share of the limit."""
        offset = np.zeros(self._shape)
        if (at := load.ripple[:, 0] > 0).any():
            count = np.count_nonzero(at)
            # Batches differ in length, so the samples do not stay in step with them.
            self._progress_s[at] += self._rng.normal(self._step_s, 0.2 * self._step_s**0.5, (count, 1))
            read_at_s = self._progress_s[at] + self._rng.normal(0, READ_JITTER_S, (count, self._shape[1]))
            offset[at] = load.ripple[at] * (np.sin(np.pi * read_at_s / load.batch_s[at]) ** 4 - RIPPLE_MEAN)
        return offset

    def clock(self, load: Load) -> Floats:
        """How far each reading is from the sustained clock, as a share of it.

        At the cap, a heavy kernel makes the controller halve the clock for a moment, and a light one lets it rise.
        """
        offset = np.zeros(self._shape)
        if (at := load.clock_dips > 0).any():
            dips = load.clock_dips[at]
            chance, size = self._rng.random((2, len(dips)))
            usual = np.where(chance > 1 - 2 * dips, 0.42 * size, self._rng.normal(0, 0.045, len(dips)))
            offset[at] = np.where(chance < dips, 0.15 * size - 0.55, usual)
        return offset
