"""The debouncer, which turns scores that come and go into findings that do not flap.

A score of 1 or more is faulty, and a low one is healthy. One in between is borderline, and NaN says nothing.
It works alike on single numbers and on arrays.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats

SOUND_BELOW = 0.5

Numbers = Any  # a float or a bool, or an array of them


class Hold(NamedTuple):
    """How long a score must be faulty before a finding fires, and healthy before it resolves. All minimums apply."""

    fire_s: float
    fire_samples: float
    resolve_s: float
    resolve_samples: float = 0
    resolve_windows: float = 0
    sound_below: float = SOUND_BELOW
    # How many faulty seconds are taken back by each healthy second, and by each borderline one.
    sound_cancels: float = math.inf
    borderline_cancels: float = 1
    # Samples are never quite evenly spaced. Falling short by this share of a window must not cost another.
    fire_slack: float = 0.1
    resolve_slack: float = 0.1


class Counts(NamedTuple):
    faulty_s: Numbers = 0.0
    faulty_samples: Numbers = 0.0
    sound_s: Numbers = 0.0
    sound_samples: Numbers = 0.0


class Debounced(NamedTuple):
    counts: Counts
    faulty: Numbers
    fires: Numbers  # faulty now, and for long enough
    resolves: Numbers  # healthy now, and for long enough


def debounce(
    before: Counts,
    score: Floats | float,
    seconds: Floats | float,
    samples: float,
    hold: Hold,
    *,
    accepted: Floats | float = 0,
    can_resolve: Numbers = True,
) -> Debounced:
    """Adds one window. With an `accepted` score, only one that is higher by 1 is faulty."""
    faulty, sound = score - accepted >= 1, score < hold.sound_below
    cancels = np.where(sound, hold.sound_cancels, np.where(np.isnan(score), 0, hold.borderline_cancels))
    step = np.where(faulty, 1, -cancels)
    faulty_s = np.maximum(before.faulty_s + step * seconds, 0)
    faulty_samples = np.maximum(before.faulty_samples + step * samples, 0)

    sound = sound & can_resolve
    sound_s = np.where(faulty, 0, before.sound_s + sound * seconds)
    sound_samples = np.where(faulty, 0, before.sound_samples + sound * samples)

    fires = faulty & (faulty_s + hold.fire_slack * seconds >= hold.fire_s) & (faulty_samples >= hold.fire_samples)
    resolve_s = np.maximum(hold.resolve_s, hold.resolve_windows * seconds)
    resolves = sound & (sound_s + hold.resolve_slack * seconds >= resolve_s) & (sound_samples >= hold.resolve_samples)
    return Debounced(Counts(faulty_s, faulty_samples, sound_s, sound_samples), faulty, fires, resolves)
