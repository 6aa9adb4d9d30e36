"""Turns scores, which come and go, into findings that do not flap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, blend, known, only, otherwise
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import Patience

SOUND_BELOW = 0.5
LIKE_LOAD = 0.75
HIGHEST_SCORE = 20.0

REMEMBERS = {
    "since": Remember(),
    "faulty_s": Remember(0),
    "faulty_samples": Remember(0),
    "sound_s": Remember(0),
    "sound_samples": Remember(0),
    "faulty_w": Remember(),
    "worst": Remember(0),
    "accepted": Remember(0),  # a score that an operator has declared normal
}


class Latched(NamedTuple):
    suspected: Mask  # faulty now
    confirmed: Mask  # faulty now, and for long enough
    cleared: Mask  # sound now, and for long enough
    since: Floats
    tolerated: Mask


def latch(score: Floats, patiences: Sequence[Patience], window: Window, memory: Memory) -> Latched:
    """For all detectors at once, along the first axis."""
    fire_s, fire_samples, clear_s, needs_like_load = np.array(patiences).T[..., None, None]
    score = np.minimum(score, HIGHEST_SCORE)
    faulty, sound = score - memory["accepted"] >= 1, score < SOUND_BELOW
    doubtful = known(score) & ~faulty & ~sound
    # A doubtful window takes back as much as a faulty one adds, so a score near 1 never adds up.
    step = faulty.astype(float) - doubtful
    faulty_s = np.maximum(memory["faulty_s"] + step * window.seconds, 0) * ~sound
    faulty_samples = np.maximum(memory["faulty_samples"] + step * window.samples, 0) * ~sound
    since = only(faulty_samples > 0, otherwise(memory["since"], window.start))

    draw = window.mean["power_w"]
    sound &= ~((needs_like_load > 0) & (draw < LIKE_LOAD * memory["faulty_w"]))
    sound_s = (memory["sound_s"] + sound * window.seconds) * ~faulty
    sound_samples = (memory["sound_samples"] + sound * window.samples) * ~faulty

    # Samples are never quite evenly spaced; a second short must not cost a whole window.
    slack = 0.1 * window.seconds
    confirmed = faulty & (faulty_s + slack >= fire_s) & (faulty_samples >= fire_samples)
    cleared = sound & (sound_s + slack >= clear_s) & (sound_samples >= 2 * fire_samples)

    memory["since"] = since
    memory["faulty_s"], memory["faulty_samples"] = faulty_s, faulty_samples
    memory["sound_s"], memory["sound_samples"] = sound_s, sound_samples
    memory["faulty_w"] = only(~cleared, blend(memory["faulty_w"], only(confirmed, draw), 0.1))
    memory["worst"] = np.fmax(memory["worst"], only(faulty, score)) * ~cleared
    memory["accepted"] = memory["accepted"] * ~cleared
    return Latched(faulty, confirmed, cleared, since, tolerated=memory["accepted"] > 0)


def dismiss(memory: Memory, *, accept: bool) -> None:
    """Starts afresh. A fault that is accepted fires again only if it grows worse by a whole threshold, or returns."""
    accepted = memory["worst"] if accept else memory["accepted"]
    memory.forget()
    memory["accepted"] = memory["worst"] = accepted
