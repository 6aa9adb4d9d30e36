"""The clock that a busy GPU should reach.

A GPU at its power cap gives up clock speed by design, and how much depends on the job. So a GPU that
may be capped is compared only with the ranks of its own job. One that is well below the cap should reach
its full clock, and is compared with every busy peer and with its own past.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, ewma, highest, of_peers, only, otherwise, ratios, standard_error
from gpuvigil.models.core.debounce import Numbers
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines.power import PowerBaseline
from gpuvigil.schemas.units import HOUR_S

COLUMNS = {"usual": Column(), "learned_s": Column(0)}

NEAR_CAP = 0.92
GOOD_CHIP = 0.95
LEARNS_WITHIN = 0.06
LEARNING_TIME_S = 6 * HOUR_S
WARM_UP_S = 60


class ClockBaseline(NamedTuple):
    actual: Floats
    draw: Floats  # both while it was busy
    peers: Floats
    expected: Floats
    shortfall: Floats  # as a share of the expected clock; negative for a GPU that is faster
    shortfall_error: Floats


def update(window: Window, power: PowerBaseline, state: GpuState) -> ClockBaseline:
    actual = only(window.busy_share >= 0.5, window.busy_mean["sm_clock_mhz"])
    draw = window.busy_mean["power_w"]
    uncapped = is_uncapped(draw, window.busy_mean["utilization_pct"], power.ceiling)

    like_load = window.same_job & ~(ratios(draw) < 0.95)
    comparable = like_load | (window.same_model & uncapped[..., None])
    # When most of a node is slow, so is its median. The fastest GPU still shows it, less 5 % for a good chip.
    # At the power cap clocks jump about, and the fastest of several is then mostly the luckiest.
    error = otherwise(window.derive(_clock_error), 0)
    peers_error = otherwise(of_peers(comparable, error), 0)
    fastest = GOOD_CHIP * of_peers(comparable, actual - 2 * np.maximum(error, peers_error), 1)
    peers = np.fmax(of_peers(comparable, actual), fastest)
    own_past = only(uncapped & (state["learned_s"] >= WARM_UP_S), state["usual"])

    # Bursts can hit the cap even when the mean draw is low, so its past is compared with its highest clock.
    below_own_past = only(actual > 0, 1 - highest(window.when_busy["sm_clock_mhz"]) / own_past)
    below_peers = 1 - actual / peers
    shortfall = np.fmax(below_peers, below_own_past)

    sound = (actual > 0) & ~(shortfall > LEARNS_WITHIN)
    state["learned_s"] = learned_s = state["learned_s"] + np.where(sound, window.seconds, 0)
    weight = window.seconds / np.minimum(learned_s, LEARNING_TIME_S)
    state["usual"] = ewma(state["usual"], only(sound, actual), weight)

    expected = np.where(below_own_past > below_peers, own_past, otherwise(peers, own_past))
    shortfall_error = np.hypot(error, peers_error) / expected
    return ClockBaseline(actual, only(actual > 0, draw), peers, only(actual > 0, expected), shortfall, shortfall_error)


def is_uncapped(draw: Numbers, utilization: Numbers, ceiling: Numbers) -> Any:
    """A reading is an average. A GPU that computes for part of that time may be at its cap whenever it does."""
    return draw < NEAR_CAP * ceiling * utilization / 100


def _clock_error(samples: Samples) -> Floats:
    return standard_error(samples.when_busy["sm_clock_mhz"])
