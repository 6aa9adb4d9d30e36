"""Turns scores, which come and go, into findings that do not flap."""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.arrays import Floats, Mask, only, otherwise
from gpuvigil.models.detectors.base import Patience
from gpuvigil.models.memory import Memory, Remember
from gpuvigil.models.window import Window

SOUND_BELOW = 0.5

REMEMBERS = {
    "since": Remember(),
    "faulty_s": Remember(0),
    "faulty_samples": Remember(0),
    "sound_s": Remember(0),
    "sound_samples": Remember(0),
}


class Latched(NamedTuple):
    confirmed: Mask  # faulty now, and for long enough
    cleared: Mask  # sound now, and for long enough
    since: Floats


def latch(score: Floats, patience: Patience, window: Window, memory: Memory) -> Latched:
    faulty, sound = score >= 1, score < SOUND_BELOW
    doubtful = (score < 1) & ~sound
    # A doubtful window takes back as much as a faulty one adds, so a score near 1 never adds up.
    step = faulty.astype(float) - doubtful
    faulty_s = np.maximum(memory["faulty_s"] + step * window.seconds, 0) * ~sound
    faulty_samples = np.maximum(memory["faulty_samples"] + step * window.samples, 0) * ~sound
    sound_s = (memory["sound_s"] + sound * window.seconds) * ~faulty
    sound_samples = (memory["sound_samples"] + sound * window.samples) * ~faulty
    since = only(faulty_samples > 0, otherwise(memory["since"], window.start))

    memory["since"] = since
    memory["faulty_s"], memory["faulty_samples"] = faulty_s, faulty_samples
    memory["sound_s"], memory["sound_samples"] = sound_s, sound_samples
    # Samples are never quite evenly spaced; a second short must not cost a whole window.
    slack = 0.1 * window.seconds
    return Latched(
        confirmed=faulty & (faulty_s + slack >= patience.fire_s) & (faulty_samples >= patience.fire_samples),
        cleared=sound & (sound_s + slack >= patience.clear_s) & (sound_samples >= 2 * patience.fire_samples),
        since=since,
    )
