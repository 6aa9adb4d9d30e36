"""For detectors that watch several signs of one kind of fault."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, known, only, otherwise
from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.core.gpu_state import Memory
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, Verdict


class Sign(NamedTuple):
    score: Floats
    explain: Callable[[At], Diagnosis]


def gravest(*signs: Sign) -> Verdict:
    """The signs come gravest first, and the first that shows does the explaining."""

    def explain(at: At) -> Diagnosis:
        return max(signs, key=lambda sign: min(otherwise(sign.score, 0)[at], 1)).explain(at)

    return Verdict(np.fmax.reduce([sign.score for sign in signs]), explain)


def recent(name: str, events: Floats, span_s: float, window: Window, memory: Memory) -> Floats:
    """About how many came within the last `span_s`: a count that fades. Unknown if the counter is."""
    # What piled up over a long gap is spread over it.
    spread_out = otherwise(events, 0) * np.minimum(span_s / window.elapsed, 1)
    memory[name] = count = memory[name] * np.exp(-window.elapsed / span_s) + spread_out
    return only(known(events), count)
