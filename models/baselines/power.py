"""How hard each GPU works, on the scale of what it can draw."""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.arrays import Floats, Mask, among, highest, known, only, otherwise, quantile
from gpuvigil.models.memory import Memory, Remember
from gpuvigil.models.window import Window

REMEMBERS = {"peak": Remember(), "idle": Remember()}

LOADED_SHARE_OF_RANGE = 0.3
STEADY_BUSY_SHARE = 0.9


class PowerBaseline(NamedTuple):
    ceiling: Floats  # the board's limit or, where none is reported, the most that its kind has drawn
    idle: Floats
    loaded: Mask  # it makes enough heat for its cooling to show
    steady: Mask  # it was busy throughout the window
    jitter: Floats  # the typical change between two busy samples, in watts
    peers_jitter: Floats
    peers_draw: Floats


def expect(window: Window, memory: Memory) -> PowerBaseline:
    draw = window.mean["power_w"]
    memory["peak"] = peak = np.fmax(memory["peak"], draw)
    memory["idle"] = idle = np.fmin(memory["idle"], draw)
    most_drawn = np.fmax(peak, highest(only(window.same_model, peak[:, None, :])))
    limit = otherwise(window.latest["default_power_limit_w"], window.latest["power_limit_w"])
    ceiling = otherwise(limit, most_drawn)

    # A GPU that has been loaded since its first sample has shown no idle power yet.
    floor = np.fmin(idle, 0.25 * ceiling)
    draws_much = draw > floor + LOADED_SHARE_OF_RANGE * (ceiling - floor)
    utilization = window.mean["utilization_pct"]
    loaded = draws_much & np.where(known(utilization), utilization >= 20, draw > 2 * idle)

    steady = window.busy_share >= STEADY_BUSY_SHARE
    jitter = only(steady, quantile(np.abs(np.diff(window.when_busy["power_w"])), 0.5))
    return PowerBaseline(
        ceiling=ceiling,
        idle=idle,
        loaded=loaded,
        steady=steady,
        jitter=jitter,
        peers_jitter=among(window.same_job, jitter),
        peers_draw=among(window.same_job, only(steady, draw)),
    )
