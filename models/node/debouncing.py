"""Debounces the scores of all node detectors at once. The first axis of every array is the detector."""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, ewma, known, only, otherwise
from gpuvigil.models.core.debounce import Counts, Hold, debounce
from gpuvigil.models.core.evidence import CERTAIN, add_evidence, bounded, steadied
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window

# A load is like the one that showed a fault if it draws this share of its power.
LIKE_LOAD = 0.75
VARIANCE_WINDOWS = 20

COLUMNS = {
    "since": Column(),
    "faulty_s": Column(0),
    "faulty_samples": Column(0),
    "sound_s": Column(0),
    "sound_samples": Column(0),
    "faulty_w": Column(),
    "worst": Column(0),
    "accepted": Column(0),  # a score that an operator has declared normal
    "evidence": Column(0),
    "last_score": Column(),
    "variance": Column(0),
    "variance_windows": Column(0),
}


class Outcome(NamedTuple):
    faulty: Mask
    fires: Mask
    resolves: Mask
    since: Floats
    is_accepted: Mask


def weigh_evidence(score: Floats, standard_error: Floats, state: GpuState) -> tuple[Floats, Mask]:
    """The scores to debounce, and where they are certain. A score with no standard error is taken as it is.

    Samples depend on each other, so the error within a window can be far too small. The change from one window's
    score to the next includes that dependence, as in the method of batch means.
    """
    is_estimate, now, variance = known(standard_error), bounded(score), state["variance"]
    # Limited, so that the step at which a fault begins is not taken for noise.
    change = np.minimum((now - state["last_score"]) ** 2 / 2, 0.25 + 9 * variance)
    state["variance_windows"] = windows = np.minimum(state["variance_windows"] + known(change), VARIANCE_WINDOWS)
    state["variance"] = variance = ewma(variance, change, 1 / windows)
    state["last_score"] = otherwise(now, state["last_score"])
    state["evidence"] = evidence = add_evidence(state["evidence"], score, np.fmax(variance, standard_error**2))
    is_certain = ~is_estimate | ((evidence >= CERTAIN) & (score >= 1))
    return np.where(is_estimate, steadied(score, evidence), score), is_certain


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
    accepted, faulty_w = state["worst" if accept else "accepted"], state["faulty_w"]
    state.reset()
    state["accepted"] = state["worst"] = accepted
    # A lighter load does not show that an accepted fault has ended.
    state["faulty_w"] = only(accepted > 0, faulty_w)
