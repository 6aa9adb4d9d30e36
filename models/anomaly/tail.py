"""Turns a model's scores into tail probabilities, by the scores that it gave to what it has learned."""

import math
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats


class Tail(NamedTuple):
    """A few hundred scores show no rare ones, so the tail is taken to be exponential, beyond their median."""

    median: Floats
    scale: Floats  # a score that is higher by this much is e times as rare

    @classmethod
    def of(cls, history: Floats, through: float = 0.9) -> "Tail":
        """One for each column. It passes through that quantile, so that odd points beyond it do not blunt it."""
        ordered = np.sort(history, 0)
        median, high = (ordered[int(share * (len(ordered) - 1))] for share in (0.5, through))
        return cls(median, (high - median) / math.log(0.5 / (1 - through)))

    def rarity(self, scores: Floats) -> Floats:
        """The negative decimal logarithm of the chance of a score this high. So 3 means one in a thousand."""
        return np.maximum(math.log10(2) + (scores - self.median) / (self.scale * math.log(10)), 0)
