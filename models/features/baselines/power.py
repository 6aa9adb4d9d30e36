"""How hard each GPU works, on the scale of what it can draw."""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, ewma, highest, known, of_peers, only, otherwise, quantile
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window

COLUMNS = {"peak": Column(), "idle": Column(), "excess_swing": Column(0)}

LOADED_SHARE_OF_RANGE = 0.3
STEADY_BUSY_SHARE = 0.8

# A GPU's swing is too great when it exceeds its peers' by this much of theirs, and of its ceiling.
SWING_OVER_PEERS = 1.5
SWING_OF_CEILING = 0.035
SWING_SAMPLES = 15


class PowerBaseline(NamedTuple):
    ceiling: Floats  # the board's limit or, where none is reported, the most that its model has drawn
    idle: Floats
    loaded: Mask  # it makes enough heat for its cooling to show
    steady: Mask  # it was busy throughout the window
    swing: Floats  # the range of the middle half of its busy samples, which a few dips do not move
    peers_swing: Floats
    excess_swing: Floats  # its recent swing beyond its peers', where 1 is too much
    peers_draw: Floats


def update(window: Window, state: GpuState) -> PowerBaseline:
    draw = window.mean["power_w"]
    state["peak"] = peak = np.fmax(state["peak"], draw)
    state["idle"] = idle = np.fmin(state["idle"], draw)
    most_drawn = np.fmax(peak, highest(only(window.same_model, peak[:, None, :])))
    limit = otherwise(window.latest["default_power_limit_w"], window.latest["power_limit_w"])
    ceiling = otherwise(limit, most_drawn)

    # A GPU that has been loaded since its first sample has shown no idle power yet.
    floor = np.fmin(idle, 0.25 * ceiling)
    draws_much = draw > floor + LOADED_SHARE_OF_RANGE * (ceiling - floor)
    utilization = window.mean["utilization_pct"]
    loaded = draws_much & np.where(known(utilization), utilization >= 20, draw > 2 * idle)

    steady = window.busy_share >= STEADY_BUSY_SHARE
    swing = only(steady, window.derive(_swing))
    peers_swing = of_peers(window.same_job, swing)
    excess_swing = (swing - peers_swing) / np.maximum(SWING_OVER_PEERS * peers_swing, SWING_OF_CEILING * ceiling)
    # While the whole job swings, a fault would be hidden, so a low value does not show that there is none.
    excess_swing = only((excess_swing >= 1) | (peers_swing < SWING_OF_CEILING * ceiling), excess_swing)
    # Clipped, so that one window that straddles a change of phase is not enough.
    state["excess_swing"] = ewma(state["excess_swing"], np.clip(excess_swing, -1, 4), window.samples / SWING_SAMPLES)
    return PowerBaseline(
        ceiling=ceiling,
        idle=idle,
        loaded=loaded,
        steady=steady,
        swing=swing,
        peers_swing=peers_swing,
        excess_swing=only(known(excess_swing), state["excess_swing"]),
        peers_draw=of_peers(window.same_job, only(steady, draw)),
    )


def _swing(samples: Samples) -> Floats:
    return quantile(samples.when_busy["power_w"], 0.75) - quantile(samples.when_busy["power_w"], 0.25)
