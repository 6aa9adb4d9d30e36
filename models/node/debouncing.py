"""Debounces the scores of all node detectors at once. The first axis of every array is the detector."""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, ewma, only, otherwise
from gpuvigil.models.core.debounce import Counts, Hold, debounce
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window

# A load is like the one that showed a fault if it draws this share of its power.
LIKE_LOAD = 0.75

COLUMNS = {
    "since": Column(),
    "faulty_s": Column(0),
    "faulty_samples": Column(0),
    "sound_s": Column(0),
    "sound_samples": Column(0),
    "faulty_w": Column(),
    "worst": Column(0),
    "accepted": Column(0),  # a score that an operator has declared normal
}


class Outcome(NamedTuple):
    faulty: Mask
    fires: Mask
    resolves: Mask
    since: Floats
    is_accepted: Mask


def debounce_all(score: Floats, hold: Hold, needs_like_load: Mask, window: Window, state: GpuState) -> Outcome:
    draw = window.mean["power_w"]
    counts, faulty, fires, resolves = debounce(
        Counts(*(state[name] for name in Counts._fields)),
        score,
        window.seconds,
        window.samples,
        hold,
        accepted=state["accepted"],
        can_resolve=~(needs_like_load & (draw < LIKE_LOAD * state["faulty_w"])),
    )
    for name, values in counts._asdict().items():
        state[name] = values
    state["since"] = since = only(counts.faulty_samples > 0, otherwise(state["since"], window.start))
    state["faulty_w"] = only(~resolves, ewma(state["faulty_w"], only(fires, draw), 0.1))
    state["worst"] = np.fmax(state["worst"], only(faulty, score)) * ~resolves
    state["accepted"] = state["accepted"] * ~resolves
    return Outcome(faulty, fires, resolves, since, is_accepted=state["accepted"] > 0)


def dismiss(state: GpuState, *, accept: bool) -> None:
    """Starts again. An accepted fault fires again only if its score rises by 1, or if it ends and returns."""
    accepted = state["worst"] if accept else state["accepted"]
    state.reset()
    state["accepted"] = state["worst"] = accepted
