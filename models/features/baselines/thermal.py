"""The temperature that a GPU's recent power explains.

Each GPU's coefficients are fitted by a Kalman filter. Its covariance says how far the fit can be
trusted at the present load, so a load never seen before teaches the model and alarms nobody.
Two things are tracked apart, within bounds: the room, which a whole node shares and which moves slowly,
and the job's hot spot, since two programs can heat the sensor differently at the same power.
"""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, among, blend, known, lowest, only, otherwise, quantile, ratios
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines import heat
from gpuvigil.models.features.baselines.fit import Fit
from gpuvigil.models.features.baselines.hot_spot import REMEMBERS as HOT_SPOT_REMEMBERS
from gpuvigil.models.features.baselines.hot_spot import ROOM_C, fit_hot_spot, note_suspicion
from gpuvigil.models.features.baselines.job import JobBaseline
from gpuvigil.models.features.baselines.power import PowerBaseline

SENSOR_NOISE_C = 1.0
ADAPTATION_TIME_S = 60 * 86_400
REPAIRED_AFTER_S = 600.0
ROOM_SPEED_C_PER_S = 3 / 3600
ROOM_RANGE_C = 10.0
SHARED_ALLOWANCE_C = 4.0
MIN_MARGIN_C = 4.5
MARGIN_OF_RISE = 0.1
SIGMAS = 3.5
DOUBT_SIGMAS = 2.5
BURST_ALLOWANCE = 0.15
# Errors at one load are alike from window to window, so more of them add no knowledge, only false confidence.
SURE_ENOUGH = 0.45  # of the noise

REMEMBERS = {
    **heat.REMEMBERS,
    **Fit.remembers(heat.TERMS),
    "residual": Remember(),
    "cooler_s": Remember(0),
    "room": Remember(0),
    **HOT_SPOT_REMEMBERS,
    "scatter": Remember(SENSOR_NOISE_C**2),
}


class ThermalBaseline(NamedTuple):
    temperature: Floats
    excess: Floats  # above the expected temperature, less a little of what its peers share
    margin: Floats  # the excess that a sound GPU does not reach
    like_peers: Floats


def expect(window: Window, power: PowerBaseline, job: JobBaseline, memory: Memory) -> ThermalBaseline:
    terms = heat.terms_of(window, power, memory)
    fit = Fit(memory, heat.PRIOR, heat.PRIOR_SPREAD)
    is_repaired = memory["cooler_s"] >= np.maximum(REPAIRED_AFTER_S, 6 * window.seconds)
    fit.forget((window.after_gap[..., None] & heat.INITIAL_HEAT) | is_repaired[..., None])
    fitted, doubt = fit.predict(terms)
    steady_noise = np.sqrt(memory["scatter"]) + SENSOR_NOISE_C * window.derive(heat.unseen_heat)
    noise = np.hypot(steady_noise, heat.error_under_change(window, terms, memory))
    normal, is_calm = 2 * (noise + doubt), noise < 2 * steady_noise

    unexplained = only(heat.power_is_known(window, memory), window.mean["temperature_c"] - fitted)
    hot_spot, settling = fit_hot_spot(
        window, power, job, terms[..., heat.LOAD], unexplained - memory["room"], doubt, memory
    )
    room = _follow_room(window, only((doubt < 2) & is_calm & ~settling, unexplained - hot_spot), normal, memory)
    residual = unexplained - hot_spot - room

    shared = np.clip(otherwise(among(window.others, only(power.loaded, residual), 0.25), 0), 0, SHARED_ALLOWANCE_C)
    excess = residual - shared
    margin, is_telling = _margin(window, fitted, doubt, noise, steady_noise)
    excess = only(is_telling | (excess >= margin), excess)
    note_suspicion(only(power.loaded & ~settling, excess / margin), memory)

    # A GPU that runs warmer than is normal teaches nothing, or a slow fault would become its baseline.
    # One that stays far cooler has been repaired, and is learned afresh.
    far_cooler = residual < -3 * normal
    cooler_s = np.maximum(memory["cooler_s"] + np.where(far_cooler, 1, -1) * power.loaded * window.seconds, 0)
    memory["cooler_s"] = cooler_s * ~is_repaired
    teaches = (residual < normal) & (residual > -1.5 * normal) & (doubt > SURE_ENOUGH * noise)
    drift = SENSOR_NOISE_C * np.sqrt(window.seconds / ADAPTATION_TIME_S)
    # While a hot spot is being measured, the fit gets its share of it: it may be the fit that is wrong.
    fit.learn(terms, only(teaches, residual + hot_spot * settling), noise, drift)
    _learn_scatter(only(is_calm & ~settling, residual), window, memory)

    return ThermalBaseline(
        only(doubt < MIN_MARGIN_C, fitted + hot_spot + room), excess, margin, _like_peers(window, power)
    )


def _margin(window: Window, fitted: Floats, doubt: Floats, noise: Floats, steady_noise: Floats) -> tuple[Floats, Mask]:
    """The margin, and whether it is narrow enough that staying within it shows a GPU to be sound."""
    rise = np.maximum(fitted - ROOM_C, 0)
    narrowest = np.maximum(np.maximum(MIN_MARGIN_C, MARGIN_OF_RISE * rise), SIGMAS * steady_noise)
    margin = np.sqrt(narrowest**2 + (DOUBT_SIGMAS * doubt) ** 2 + SIGMAS**2 * (noise**2 - steady_noise**2))
    # Between bursts the sensor cools less surely than the mean power falls.
    burstiness = otherwise(window.busy_mean["power_w"] / window.mean["power_w"], 1) - 1
    margin += BURST_ALLOWANCE * rise * np.clip(burstiness, 0, 2)
    return margin, margin < 2 * narrowest


def _learn_scatter(residual: Floats, window: Window, memory: Memory) -> None:
    """From the change between windows, to which a slow fault adds nothing."""
    scatter = np.minimum((residual - memory["residual"]) ** 2 / 2, 4 * memory["scatter"])
    scatter = blend(memory["scatter"], scatter, np.minimum(window.seconds / (6 * 3600), 0.05))
    memory["scatter"], memory["residual"] = np.maximum(scatter, SENSOR_NOISE_C**2), residual


def _like_peers(window: Window, power: PowerBaseline) -> Floats:
    """The cooler peers' temperature at this GPU's power. The median will not do: half of a node can be sick."""
    their_draw = ratios(window.mean["power_w"])
    theirs = only(power.loaded, window.mean["temperature_c"])[:, None, :]
    # Scaled up for a peer that draws less, and never down: the coolant may be warmer than a room.
    scaled = ROOM_C + (theirs - ROOM_C) / np.minimum(their_draw, 1)
    return quantile(only(window.same_model & (their_draw > 0.6), scaled), 0.25)


def _follow_room(window: Window, warmth: Floats, normal: Floats, memory: Memory) -> Floats:
    """The room is what all of a node's GPUs have in common, unless it came too fast to be the room."""
    room = memory["room"]
    change = warmth - room
    reach = ROOM_SPEED_C_PER_S * window.elapsed
    common = otherwise(quantile(only(change < normal, change), 0.5), lowest(change))[..., None]
    moves = known(common) & (common < MIN_MARGIN_C + SHARED_ALLOWANCE_C + reach)
    room = np.clip(room + np.where(moves, np.clip(common, -reach, reach), 0), -ROOM_RANGE_C, ROOM_RANGE_C)
    memory["room"] = room
    return room
