"""How hard each GPU works, on the scale of what it can draw."""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import (
    Floats,
    Mask,
    ewma,
    highest,
    known,
    of_peers,
    only,
    otherwise,
    quantile,
    ratios,
    standard_error,
)
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window

COLUMNS = {
    "peak": Column(),
    "idle": Column(),
    "smoothed": Column(),
    "variance": Column(),
    "usual_swing": Column(),
    "excess_swing": Column(0),
}

LOADED_SHARE_OF_RANGE = 0.3
STEADY_BUSY_SHARE = 0.8

# A GPU's swing is too great when it exceeds its peers' by this much of theirs, and of its ceiling.
SWING_OVER_PEERS = 1.5
SWING_OF_CEILING = 0.035
SWING_SAMPLES = 15
USUAL_SWING_SAMPLES = 45
LIKE_DRAW = 0.75
# Windows are averaged until their mean power is known to within this share.
WANTED_ERROR = 0.03
LOWEST_WEIGHT = 0.08


class PowerBaseline(NamedTuple):
    ceiling: Floats  # the board's limit or, where none is reported, the most that its model has drawn
    idle: Floats
    smoothed: Floats  # its mean draw, over as many windows as it takes to know it
    smoothed_error: Floats
    loaded: Mask  # it makes enough heat for its cooling to show
    steady: Mask  # it was busy throughout the window
    swing: Floats  # the range of the middle half of its busy samples, which a few dips do not move
    peers_swing: Floats
    excess_swing: Floats  # its swing beyond its peers', where 1 is too much
    recent_excess_swing: Floats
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

    smoothed, smoothed_error = _smooth(window, state)
    loaded_of_late = smoothed > floor + LOADED_SHARE_OF_RANGE * (ceiling - floor)

    steady = window.busy_share >= STEADY_BUSY_SHARE
    swing = only(steady, window.derive(_swing))
    # A few samples can miss the swings of a job, so its peers' usual swing counts if that is larger.
    state["usual_swing"] = usual_swing = ewma(state["usual_swing"], swing, window.samples / USUAL_SWING_SAMPLES)
    # A rank that draws far less has other work, such as waiting for this one.
    alike = window.same_job & (ratios(smoothed) > LIKE_DRAW) & loaded_of_late[:, None, :]
    peers_swing = np.maximum(of_peers(alike, swing), of_peers(alike, only(steady, usual_swing), 0.75))
    excess_swing = (swing - peers_swing) / np.maximum(SWING_OVER_PEERS * peers_swing, SWING_OF_CEILING * ceiling)
    # While the whole job swings, a fault would be hidden, so a low value does not show that there is none.
    is_hidden = (excess_swing < 1) & (peers_swing >= SWING_OF_CEILING * ceiling)
    # Clipped, so that one window that straddles a change of phase is not enough.
    state["excess_swing"] = ewma(state["excess_swing"], np.clip(excess_swing, -1, 4), window.samples / SWING_SAMPLES)
    return PowerBaseline(
        ceiling=ceiling,
        idle=idle,
        smoothed=smoothed,
        smoothed_error=smoothed_error,
        loaded=loaded,
        steady=steady,
        swing=swing,
        peers_swing=peers_swing,
        excess_swing=excess_swing,
        recent_excess_swing=only(known(excess_swing) & ~is_hidden, state["excess_swing"]),
        peers_draw=of_peers(window.same_job, only(steady, draw)),
    )


def _smooth(window: Window, state: GpuState) -> tuple[Floats, Floats]:
    """The mean draw and its standard error. A change that is too large to be chance is followed at once."""
    draw, before = window.mean["power_w"], only(~window.after_gap, state["smoothed"])
    own_variance, usual_variance = window.derive(_variance_of_mean), state["variance"]
    variance = otherwise(usual_variance, own_variance)
    # Limited, so that the window in which a job starts is not taken for noise.
    limited = np.fmin(own_variance, 4 * usual_variance + (WANTED_ERROR * draw) ** 2)
    state["variance"] = ewma(usual_variance, limited, 0.2)
    weight = np.clip(2 * (WANTED_ERROR * draw) ** 2 / variance, LOWEST_WEIGHT, 1)
    weight = np.where((draw - before) ** 2 > 3**2 * variance, 1, weight)
    state["smoothed"] = smoothed = ewma(before, draw, weight)
    return smoothed, np.sqrt(variance * weight / (2 - weight))


def _variance_of_mean(samples: Samples) -> Floats:
    return otherwise(standard_error(samples.series["power_w"]), 0) ** 2


def _swing(samples: Samples) -> Floats:
    return quantile(samples.when_busy["power_w"], 0.75) - quantile(samples.when_busy["power_w"], 0.25)
