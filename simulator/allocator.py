"""A caching allocator, such as PyTorch's.

It keeps the memory of the largest batch so far, so its steps get rarer and level off. When a batch does not fit, it
frees its cache and starts again. If that happens often, memory jitters near full.
"""

import numpy as np
from numpy.typing import NDArray

from gpuvigil.simulator.hardware import Floats
from gpuvigil.simulator.load import Load

# A batch exceeds the share x of the largest possible one with the chance (1 - x) ** TAIL.
TAIL = 4


def cache_that_overflows(memory: float, share_of_batches: float) -> float:
    """The `Phase.cache` with which this share of the batches does not fit beside `memory`."""
    return float((1 - memory) / (1 - share_of_batches ** (1 / TAIL)))


class Allocator:
    def __init__(self, shape: tuple[int, int], rng: np.random.Generator, step_s: float) -> None:
        self._rng, self._step_s = rng, step_s
        self._cached = np.zeros(shape)
        self._used: Floats | None = None

    def step(self, load: Load, hung: NDArray[np.bool_]) -> Floats:
        """The memory in use, as a share of the total. A hung job keeps what it held."""
        free = 1 - load.memory
        self._cached = np.minimum(self._cached, np.minimum(load.cache, free))
        if (at := (load.cache > 0) & (load.duty > 0)).any():
            chance, refilled = self._rng.random((2, np.count_nonzero(at)))
            # One draw gives the largest of all the batches in the step.
            largest = load.cache[at] * (1 - (1 - chance ** (load.batch_s[at] / self._step_s)) ** (1 / TAIL))
            self._cached[at] = np.where(largest > free[at], refilled * free[at], np.maximum(self._cached[at], largest))
        wanted = load.memory + self._cached
        self._used = wanted if self._used is None else np.where(hung, self._used, wanted)
        return self._used
