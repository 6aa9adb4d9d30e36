"""How hard each GPU works, on the scale of what it can draw."""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, among, blend, highest, known, only, otherwise, quantile
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window

REMEMBERS = {"peak": Remember(), "idle": Remember(), "unrest": Remember(0)}

LOADED_SHARE_OF_RANGE = 0.3
STEADY_BUSY_SHARE = 0.8

# A GPU's wobble is too great when it exceeds its peers' by this much of theirs, and of its ceiling.
WOBBLE_OVER_PEERS = 1.5
WOBBLE_OF_CEILING = 0.035
UNREST_SAMPLES = 15


class PowerBaseline(NamedTuple):
    ceiling: Floats  # the board's limit or, where none is reported, the most that its kind has drawn
    idle: Floats
    loaded: Mask  # it makes enough heat for its cooling to show
    steady: Mask  # it was busy throughout the window
    wobble: Floats  # the range of the middle half of its busy samples, which a few dips do not move
    peers_wobble: Floats
    unrest: Floats  # its recent wobble beyond its peers', where 1 is too much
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
    wobble = only(steady, window.derive(_wobble))
    peers_wobble = among(window.same_job, wobble)
    unrest = (wobble - peers_wobble) / np.maximum(WOBBLE_OVER_PEERS * peers_wobble, WOBBLE_OF_CEILING * ceiling)
    # While the whole job swings it would hide a fault, and so cannot show that there is none.
    unrest = only((unrest >= 1) | (peers_wobble < WOBBLE_OF_CEILING * ceiling), unrest)
    # Clipped, so that one window that straddles a change of phase is not enough.
    memory["unrest"] = blend(memory["unrest"], np.clip(unrest, -1, 4), window.samples / UNREST_SAMPLES)
    return PowerBaseline(
        ceiling=ceiling,
        idle=idle,
        loaded=loaded,
        steady=steady,
        wobble=wobble,
        peers_wobble=peers_wobble,
        unrest=only(known(unrest), memory["unrest"]),
        peers_draw=among(window.same_job, only(steady, draw)),
    )


def _wobble(samples: Samples) -> Floats:
    return quantile(samples.when_busy["power_w"], 0.75) - quantile(samples.when_busy["power_w"], 0.25)
