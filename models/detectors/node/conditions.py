"""For detectors that check several conditions of one kind of fault."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, known, only, otherwise
from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.core.gpu_state import GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, Verdict


class Condition(NamedTuple):
    score: Floats
    explain: Callable[[At], Diagnosis]
    is_standing: bool = False  # one sample shows it


def most_severe(*conditions: Condition) -> Verdict:
    """Pass the most severe first. The score is the highest, and the first condition that is met gives the text."""

    def explain(at: At) -> Diagnosis:
        return max(conditions, key=lambda condition: min(otherwise(condition.score, 0)[at], 1)).explain(at)

    is_standing = np.any([(condition.score >= 1) & condition.is_standing for condition in conditions], 0)
    return Verdict(np.fmax.reduce([condition.score for condition in conditions]), explain, is_standing=is_standing)


def recent(name: str, events: Floats, span_s: float, window: Window, state: GpuState) -> Floats:
    """About how many came within the last `span_s`, as a count that decays. Unknown if the counter is."""
    # Events that built up during a long gap are taken to be spread evenly over it.
    spread_out = otherwise(events, 0) * np.minimum(span_s / window.elapsed, 1)
    state[name] = count = state[name] * np.exp(-window.elapsed / span_s) + spread_out
    return only(known(events), count)
