"""The temperature at which a GPU has settled while its work stays the same.

It needs only average power, so it sees a step where the thermal fit cannot: under bursty loads, and in sparse
samples that catch the power at random moments. It follows slow changes, which are left to the fit.
"""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, ewma, highest, known, of_peers, only, otherwise
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines.hot_spot import ROOM_C
from gpuvigil.models.features.baselines.job import JobBaseline
from gpuvigil.models.features.baselines.power import PowerBaseline
from gpuvigil.schemas.units import HOUR_S

ACTIVE_PCT = 10.0
# Work is the same while changes stay within these shares of the GPU's power: in that power itself, in the
# sum of the other GPUs', and in any one of theirs.
SAME_POWER, SAME_NEIGHBOURS, STARTED = 0.1, 0.6, 0.3
# A fan slows down with less power, so the temperature may fall by only this share of what it should.
FOLLOWS_DOWN = 0.5
# The heat sink takes this long to follow a change of work.
SETTLING_S = 90.0
READY_S, READY_SAMPLES = 330.0, 9
FOLLOWS_S, FOLLOWS_SAMPLES = 300.0, 24
# Healthy GPUs stay within this share of their rise above the room. A lone one has no peers to show what the room does.
MARGIN_OF_RISE, MIN_MARGIN_C = 0.15, 3.5
ALONE = 1.2
SIGMAS = 3.0
WARM = 0.6  # from this score a level no longer follows the temperature
RECENT_WEIGHT = 0.3
FALL_FADES_S = HOUR_S
# A level from which a GPU has stepped up is kept through other work for this long, so that it is not relearned.
KEPT_S = 6 * HOUR_S

COLUMNS = {
    "same_s": Column(0),
    "temperature_c": Column(),
    "power_w": Column(),
    "heating_w": Column(),  # the power that goes with that temperature, which `power_w` lags
    "recent_w": Column(),
    "neighbours_w": Column(),
    "variance": Column(0),
    "hot_s": Column(0),
    "unlike_s": Column(0),
    "peak_c": Column(),
    "fall_c": Column(0),
}


class Level(NamedTuple):
    temperature: Floats  # what it should be now
    score: Floats
    is_pending: Mask  # it stepped up, and other work has kept that from being checked since
    fall: Floats  # how far it or its peers recently cooled under unchanged work, as when the air conditioning cycles


def update(window: Window, power: PowerBaseline, job: JobBaseline, state: GpuState) -> Level:
    temperature, draw, utilization = window.mean["temperature_c"], power.smoothed, window.mean["utilization_pct"]
    usual_c, usual_w, same_s, hot_s = (state[name] for name in ("temperature_c", "power_w", "same_s", "hot_s"))
    neighbours_w = np.nansum(draw, -1, keepdims=True) - draw
    is_active = (utilization >= ACTIVE_PCT) & known(temperature) & known(draw)

    error_w = power.smoothed_error
    # A GPU upstream in the airflow can warm this one by 10 °C when it starts to work.
    started_w = highest(only(window.others, (draw - usual_w - SIGMAS * error_w)[:, None, :]))
    is_same = (
        is_active
        & (np.abs(draw - usual_w) <= SAME_POWER * usual_w + SIGMAS * error_w)
        & (np.abs(neighbours_w - state["neighbours_w"]) <= SAME_NEIGHBOURS * usual_w + 0.15 * neighbours_w)
        & ~(started_w > STARTED * usual_w)
        & ~(job.is_new | window.after_gap)
    )
    ready_s = np.maximum(READY_S, READY_SAMPLES * window.interval)
    is_ready = same_s >= ready_s

    rise = np.maximum(usual_c - ROOM_C, 1)
    # A run of busy samples heats the GPU before it shows in the smoothed power.
    state["recent_w"] = recent_w = ewma(state["recent_w"], window.mean["power_w"], RECENT_WEIGHT)
    heating_w = otherwise(state["heating_w"], usual_w)
    more_w, less_w = np.maximum(recent_w, draw) - heating_w - error_w, heating_w - draw - 2 * error_w
    change = np.where(more_w > 0, more_w, -np.maximum(less_w, 0)) / heating_w
    step = only(is_same, temperature - usual_c - rise * np.where(change > 0, change, FOLLOWS_DOWN * change))
    shared = of_peers(window.others, only(is_ready, step / rise))
    own_step = step - np.maximum(otherwise(shared, 0), -MARGIN_OF_RISE / 3) * rise
    margin = np.maximum(MARGIN_OF_RISE * rise, MIN_MARGIN_C) * np.where(known(shared), 1, ALONE)
    fall = state["fall_c"]
    margin = np.maximum(margin, np.maximum(SIGMAS * np.sqrt(state["variance"]), np.where(known(shared), 0, fall + 2)))
    # A cold chassis goes on warming for a while, so a level counts only once the GPU has been seen near it.
    still_climbs = is_ready & (same_s - window.seconds < ready_s) & (own_step / margin > WARM)
    same_s = same_s - still_climbs * window.seconds
    score = only(is_ready & ~still_climbs, own_step / margin)

    is_warm = score > WARM
    state["hot_s"] = hot_s = np.where(score >= 1, hot_s + window.seconds, np.where(score < 0.5, 0, hot_s))
    state["unlike_s"] = unlike_s = (state["unlike_s"] + is_active * window.seconds) * ~is_same
    is_kept = (hot_s >= READY_S) & (unlike_s < KEPT_S)
    restarts = ~is_same & ~is_kept
    state["same_s"] = same_s = (same_s + is_same * window.seconds) * ~restarts
    state["hot_s"] = hot_s * ~restarts

    # At first a plain mean, which begins once the heat sink has settled.
    slowest = np.minimum(window.seconds / FOLLOWS_S, window.samples / FOLLOWS_SAMPLES)
    weight = np.maximum(window.seconds / np.maximum(same_s - SETTLING_S, window.seconds), slowest)
    weight = np.where(restarts, 1, weight * (is_same & ~is_warm))
    # The core follows the power at once, and the heat sink follows its mean.
    state["heating_w"] = ewma(heating_w, (window.mean["power_w"] + draw) / 2, weight)
    for name, now in (("temperature_c", temperature), ("power_w", draw), ("neighbours_w", neighbours_w)):
        state[name] = ewma(state[name], now, weight)
    # Under a load that comes and goes, any window may happen to hold only the hot samples.
    variance = np.maximum(own_step**2, otherwise(window.spread["temperature_c"], 0) ** 2 / 2)
    state["variance"] = ewma(state["variance"], variance, weight) * (same_s > SETTLING_S + window.seconds)

    is_settled = is_same & (same_s > SETTLING_S) & (hot_s == 0)
    state["peak_c"] = peak = only(is_settled, np.fmax(state["peak_c"], temperature))
    is_at_full_power = window.mean["power_w"] >= 0.95 * usual_w
    fall = np.fmax(fall * np.exp(-window.elapsed / FALL_FADES_S), only(is_at_full_power, peak - temperature))
    state["fall_c"] = fall
    # All breathe the same air, and one whose work keeps changing sees only parts of a cycle.
    fall = np.fmax(fall, of_peers(window.others, fall, 0.75))
    return Level(temperature - own_step, score, is_kept & ~is_same, fall)
