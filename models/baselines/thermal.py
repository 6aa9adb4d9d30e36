"""The temperature that a GPU's recent power explains.

    temperature = coolant + resistance * power - heat still soaking in + neighbours' heat + fan curve

Each GPU's coefficients are fitted by a Kalman filter. Its covariance says how far the fit can be
trusted at the present load, so a load never seen before teaches the model and alarms nobody.
Two things are tracked apart, within bounds: the room, which a whole node shares and which moves slowly,
and the job's hot spot, since two programs can heat the sensor differently at the same power.
"""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.arrays import Floats, Mask, among, blend, known, lowest, mean, only, otherwise, quantile, ratios
from gpuvigil.models.baselines.fit import Fit
from gpuvigil.models.baselines.hot_spot import REMEMBERS as HOT_SPOT_REMEMBERS
from gpuvigil.models.baselines.hot_spot import ROOM_C, fit_hot_spot, note_suspicion
from gpuvigil.models.baselines.job import JobBaseline
from gpuvigil.models.baselines.power import PowerBaseline
from gpuvigil.models.memory import Memory, Remember
from gpuvigil.models.window import Window

# The heat sink follows power within a minute, and the chassis or coolant within several.
TIME_CONSTANTS_S = np.array([36.0, 240.0])

# In °C at full power: coolant, resistance, the two soaks, neighbours, and the bend of the fan curve.
# The last two terms are the heat that the metal held, or lacked, when the samples began. They fade.
PRIOR = np.array([25.0, 30.0, -8.0, -1.0, 0.0, 0.0, 0.0, 0.0])
PRIOR_SPREAD = np.array([8.0, 50.0, 8.0, 2.0, 3.0, 6.0, 15.0, 4.0])
TERMS = len(PRIOR)
INITIAL_HEAT = np.arange(TERMS) >= TERMS - len(TIME_CONSTANTS_S)

SENSOR_NOISE_C = 1.0
ADAPTATION_TIME_S = 60 * 86_400
REPAIRED_AFTER_S = 600.0
ROOM_SPEED_C_PER_S = 3 / 3600
ROOM_RANGE_C = 10.0
SHARED_ALLOWANCE_C = 4.0
MIN_MARGIN_C = 4.5
BURST_ALLOWANCE = 0.15
SOAKING_ERROR_C = 2.5
DENSE_S = 3.0
JUMP = 0.25  # of full power, between two samples
JUMP_SAMPLES = 24
BURSTY_JUMPS = 0.1
# Errors at one load are alike from window to window, so more of them add no knowledge, only false confidence.
SURE_ENOUGH = 0.45  # of the noise

REMEMBERS = {
    "full_power": Remember(),
    "began_at": Remember(),
    "soaked": Remember(width=len(TIME_CONSTANTS_S)),
    **Fit.remembers(TERMS),
    "jumps": Remember(0),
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
    terms = _terms(window, power, memory)
    fit = Fit(memory, PRIOR, PRIOR_SPREAD)
    is_repaired = memory["cooler_s"] >= np.maximum(REPAIRED_AFTER_S, 6 * window.seconds)
    fit.forget((window.after_gap[..., None] & INITIAL_HEAT) | is_repaired[..., None])
    fitted, doubt = fit.predict(terms)
    rise = np.maximum(fitted - ROOM_C, 0)
    steady_noise = np.sqrt(memory["scatter"]) + SENSOR_NOISE_C * _unseen_share(window) / 2
    noise = np.hypot(steady_noise, _error_under_change(window, terms, memory))
    normal, is_calm = 2 * (noise + doubt), noise < 2 * steady_noise

    unexplained = only(_power_is_known(window, memory), window.mean["temperature_c"] - fitted)
    hot_spot, settling = fit_hot_spot(window, power, job, terms[..., 1], unexplained - memory["room"], doubt, memory)
    room = _follow_room(window, only((doubt < 2) & is_calm & ~settling, unexplained - hot_spot), normal, memory)
    residual = unexplained - hot_spot - room

    shared = np.clip(otherwise(among(window.others, only(power.loaded, residual), 0.25), 0), 0, SHARED_ALLOWANCE_C)
    excess = residual - shared
    steady_margin = np.maximum(np.maximum(MIN_MARGIN_C, 0.1 * rise), 3.5 * steady_noise)
    margin = np.sqrt(steady_margin**2 + 3.5**2 * (doubt**2 + noise**2 - steady_noise**2))
    # Between bursts the sensor cools less surely than the mean power falls.
    burstiness = otherwise(mean(window.when_busy["power_w"]) / window.mean["power_w"], 1) - 1
    margin += BURST_ALLOWANCE * rise * np.clip(burstiness, 0, 2)
    # A window that is too noisy to show a fault cannot show that there is none.
    excess = only((margin < 2 * steady_margin) | (excess >= margin), excess)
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


def _terms(window: Window, power: PowerBaseline, memory: Memory) -> Floats:
    draw = window.mean["power_w"]
    # Only the priors depend on this scale, so a rough guess will do where no limit is reported.
    guess = np.where(window.has("power_limit_w"), power.ceiling, np.clip(5 * draw, 70, 700))
    memory["full_power"] = full = otherwise(memory["full_power"], guess)
    load = draw / full
    neighbours = otherwise(mean(only(window.others, draw[:, None, :])), 0) / full
    soaking = _soaking(window, memory) / full[..., None]
    memory["began_at"] = began_at = otherwise(only(~window.after_gap, memory["began_at"]), window.start)
    initial_heat = mean(np.exp((began_at[..., None] - window.times)[..., None, :] / TIME_CONSTANTS_S[:, None]))
    steady, bend = np.stack([np.ones_like(load), load], -1), np.stack([neighbours, load * (1 - load)], -1)
    return np.concatenate([steady, soaking, bend, initial_heat], -1)


def _soaking(window: Window, memory: Memory) -> Floats:
    """The watts that went into warming the metal, for each time constant.

    For a first-order lag the mean of (input - output) is exactly tau * (change of output) / duration,
    so only the output at the window's end is needed, and that is a weighted sum.
    """
    draw = window.mean["power_w"]
    samples = otherwise(window.series["power_w"], draw[..., None])
    edges = np.concatenate([(window.start - window.interval)[:, :1, None], window.times], -1)
    remaining = np.exp((edges - edges[..., -1:])[..., None, :] / TIME_CONSTANTS_S[:, None])
    before = otherwise(only(~window.after_gap[..., None], memory["soaked"]), draw[..., None])
    after = before * remaining[..., 0] + (samples[..., None, :] * np.diff(remaining)).sum(-1)
    memory["soaked"] = after
    soaking: Floats = TIME_CONSTANTS_S * (after - before) / (edges[..., -1:] - edges[..., :1])
    return soaking


def _power_is_known(window: Window, memory: Memory) -> Mask:
    """Sparse samples of a bursty load say little of its mean, and a fit on them would come out too flat."""
    jumps = mean((np.abs(np.diff(window.series["power_w"])) > JUMP * memory["full_power"][..., None]).astype(float))
    memory["jumps"] = blend(memory["jumps"], jumps, window.samples / JUMP_SAMPLES)
    is_known: Mask = (window.interval <= DENSE_S) | ((jumps == 0) & (memory["jumps"] < BURSTY_JUMPS))
    return is_known


def _unseen_share(window: Window) -> Floats:
    share: Floats = np.minimum(window.interval / TIME_CONSTANTS_S[0], 1)
    return share


def _error_under_change(window: Window, terms: Floats, memory: Memory) -> Floats:
    """No two heat sinks have the same time constant, and samples far apart miss most of a bursty load."""
    soaking = SOAKING_ERROR_C * np.abs(terms[..., 2:4]).sum(-1)
    swing = PRIOR[1] * window.spread["power_w"] / memory["full_power"]
    error: Floats = np.hypot(soaking, _unseen_share(window) * swing / np.sqrt(window.samples))
    return error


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
