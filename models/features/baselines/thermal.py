"""The temperature that a GPU's recent power explains.

Each GPU's coefficients are fitted by a Kalman filter. Its covariance says how far the fit can be
trusted at the present load, so a load never seen before updates the model and raises no alert.
Two things are tracked apart, within bounds: the room, which a whole node shares and which moves slowly,
and the job's hot spot, since two programs can heat the sensor differently at the same power.
"""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, ewma, known, lowest, of_peers, only, otherwise, quantile, ratios
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines import heat
from gpuvigil.models.features.baselines.fit import Fit
from gpuvigil.models.features.baselines.hot_spot import COLUMNS as HOT_SPOT_COLUMNS
from gpuvigil.models.features.baselines.hot_spot import ROOM_C, fit_hot_spot, note_suspicion
from gpuvigil.models.features.baselines.job import JobBaseline
from gpuvigil.models.features.baselines.power import PowerBaseline
from gpuvigil.schemas.units import DAY_S, HOUR_S

SENSOR_NOISE_C = 1.0
ADAPTATION_TIME_S = 60 * DAY_S
REPAIRED_AFTER_S = 600.0
ROOM_SPEED_C_PER_S = 3 / HOUR_S
ROOM_RANGE_C = 10.0
SHARED_ALLOWANCE_C = 4.0
MIN_MARGIN_C = 4.5
MARGIN_OF_RISE = 0.1
SIGMAS = 3.5
UNCERTAINTY_SIGMAS = 2.5
BURST_ALLOWANCE = 0.15
FAN_ALLOWANCE, FAN_MEMORY_S = 0.3, HOUR_S
# Errors at one load are alike from window to window, so more of them add no knowledge, only false confidence.
SURE_ENOUGH = 0.45  # of the noise

COLUMNS = {
    **heat.COLUMNS,
    **Fit.columns(heat.TERMS),
    "residual": Column(),
    "cooler_s": Column(0),
    "room": Column(0),
    "hottest": Column(),
    **HOT_SPOT_COLUMNS,
    "scatter": Column(SENSOR_NOISE_C**2),
}


class ThermalBaseline(NamedTuple):
    temperature: Floats
    excess: Floats  # above the expected temperature, less a little of what its peers share
    margin: Floats  # the excess that a healthy GPU does not reach
    like_peers: Floats


def update(window: Window, power: PowerBaseline, job: JobBaseline, fall: Floats, state: GpuState) -> ThermalBaseline:
    terms = heat.terms_of(window, power, state)
    fit = Fit(state, heat.PRIOR, heat.PRIOR_SPREAD)
    is_repaired = state["cooler_s"] >= np.maximum(REPAIRED_AFTER_S, 6 * window.seconds)
    fit.reset((window.after_gap[..., None] & heat.INITIAL_HEAT) | is_repaired[..., None])
    fitted, uncertainty = fit.predict(terms)
    steady_noise = np.sqrt(state["scatter"]) + SENSOR_NOISE_C * window.derive(heat.unseen_heat)
    noise = np.hypot(steady_noise, heat.error_under_change(window, terms, state))
    normal, is_calm = 2 * (noise + uncertainty), noise < 2 * steady_noise

    unexplained = only(heat.power_is_known(window, state), window.mean["temperature_c"] - fitted)
    hot_spot, settling = fit_hot_spot(
        window, power, job, terms[..., heat.LOAD], unexplained - state["room"], uncertainty, state
    )
    room = _follow_room(window, only((uncertainty < 2) & is_calm & ~settling, unexplained - hot_spot), normal, state)
    residual = unexplained - hot_spot - room

    shared = np.clip(otherwise(of_peers(window.others, only(power.loaded, residual), 0.25), 0), 0, SHARED_ALLOWANCE_C)
    excess = residual - shared
    margin, is_conclusive = _margin(window, fitted, uncertainty, noise, steady_noise)
    # A GPU may warm by as much as it has been seen to cool at the same power.
    margin = np.maximum(margin, fall + SENSOR_NOISE_C)
    # A fan slows down under a lighter load, which keeps the GPU nearer to the temperature that it had.
    hottest = np.fmax(fitted + (state["hottest"] - fitted) * np.exp(-window.elapsed / FAN_MEMORY_S), fitted)
    state["hottest"] = hottest = otherwise(only(uncertainty < MIN_MARGIN_C, hottest), state["hottest"])
    margin += FAN_ALLOWANCE * np.fmax(hottest - fitted, 0)
    excess = only(is_conclusive | (excess >= margin), excess)
    note_suspicion(only(power.loaded & ~settling, excess / margin), state)

    # The fit does not learn from a GPU that is too warm, or a slow fault would become its baseline.
    # One that stays far cooler has been repaired, and is learned afresh.
    far_cooler = residual < -3 * normal
    cooler_s = np.maximum(state["cooler_s"] + np.where(far_cooler, 1, -1) * power.loaded * window.seconds, 0)
    state["cooler_s"] = cooler_s * ~is_repaired
    learns = (residual < normal) & (residual > -1.5 * normal) & (uncertainty > SURE_ENOUGH * noise)
    drift = SENSOR_NOISE_C * np.sqrt(window.seconds / ADAPTATION_TIME_S)
    # While a hot spot is being measured, the fit learns from it too, since it may be the fit that is wrong.
    fit.learn(terms, only(learns, residual + hot_spot * settling), noise, drift)
    _learn_scatter(only(is_calm & ~settling, residual), window, state)

    return ThermalBaseline(
        only(uncertainty < MIN_MARGIN_C, fitted + hot_spot + room), excess, margin, _like_peers(window, power)
    )


def _margin(
    window: Window, fitted: Floats, uncertainty: Floats, noise: Floats, steady_noise: Floats
) -> tuple[Floats, Mask]:
    """The margin, and whether it is narrow enough that staying within it shows a GPU to be healthy."""
    rise = np.maximum(fitted - ROOM_C, 0)
    narrowest = np.maximum(np.maximum(MIN_MARGIN_C, MARGIN_OF_RISE * rise), SIGMAS * steady_noise)
    margin = np.sqrt(narrowest**2 + (UNCERTAINTY_SIGMAS * uncertainty) ** 2 + SIGMAS**2 * (noise**2 - steady_noise**2))
    # Between bursts the sensor cools less surely than the mean power falls.
    burstiness = otherwise(window.busy_mean["power_w"] / window.mean["power_w"], 1) - 1
    margin += BURST_ALLOWANCE * rise * np.clip(burstiness, 0, 2)
    return margin, margin < 2 * narrowest


def _learn_scatter(residual: Floats, window: Window, state: GpuState) -> None:
    """It uses the change between windows, which a slow fault hardly affects."""
    scatter = np.minimum((residual - state["residual"]) ** 2 / 2, 4 * state["scatter"])
    scatter = ewma(state["scatter"], scatter, np.minimum(window.seconds / (6 * 3600), 0.05))
    state["scatter"], state["residual"] = np.maximum(scatter, SENSOR_NOISE_C**2), residual


def _like_peers(window: Window, power: PowerBaseline) -> Floats:
    """The cooler peers' temperature at this GPU's power. The median will not do: half of a node can be faulty."""
    their_draw = ratios(window.mean["power_w"])
    theirs = only(power.loaded, window.mean["temperature_c"])[:, None, :]
    # Scaled up for a peer that draws less, and never down: the coolant may be warmer than a room.
    scaled = ROOM_C + (theirs - ROOM_C) / np.minimum(their_draw, 1)
    return quantile(only(window.same_model & (their_draw > 0.6), scaled), 0.25)


def _follow_room(window: Window, excess: Floats, normal: Floats, state: GpuState) -> Floats:
    """A change that all of a node's GPUs share is put down to the room, as fast as a room can change."""
    room = state["room"]
    change = excess - room
    reach = ROOM_SPEED_C_PER_S * window.elapsed
    common = otherwise(quantile(only(change < normal, change), 0.5), lowest(change))[..., None]
    moves = known(common) & (common < MIN_MARGIN_C + SHARED_ALLOWANCE_C + reach)
    room = np.clip(room + np.where(moves, np.clip(common, -reach, reach), 0), -ROOM_RANGE_C, ROOM_RANGE_C)
    state["room"] = room
    return room
