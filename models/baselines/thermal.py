"""The temperature that a GPU's recent power explains.

    temperature = coolant + resistance * power - heat still soaking in + neighbours' heat + fan curve

Each GPU's coefficients are fitted by a Kalman filter. Its covariance says how far the fit can be
trusted at the present load, so a load never seen before teaches the model and alarms nobody.
The room is tracked apart, for the whole node, and may move only as fast as rooms do.
"""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.arrays import Floats, among, blend, known, lowest, mean, only, otherwise, quantile
from gpuvigil.models.baselines.power import PowerBaseline
from gpuvigil.models.memory import Memory, Remember
from gpuvigil.models.window import Window

# The heat sink follows power within a minute, and the chassis or coolant within several.
TIME_CONSTANTS_S = np.array([36.0, 240.0])

# In °C at full power: coolant, resistance, the two soaks, neighbours, and the bend of the fan curve.
# The last two terms are the heat that the metal held, or lacked, when the samples began. They fade.
PRIOR = np.array([25.0, 30.0, -8.0, -1.0, 0.0, 0.0, 0.0, 0.0])
PRIOR_SPREAD = np.array([20.0, 50.0, 10.0, 3.0, 4.0, 8.0, 15.0, 4.0])
TERMS = len(PRIOR)
INITIAL_HEAT = np.arange(TERMS) >= TERMS - len(TIME_CONSTANTS_S)

SENSOR_NOISE_C = 1.0
ADAPTATION_TIME_S = 14 * 86_400
ROOM_SPEED_C_PER_S = 3 / 3600
ROOM_RANGE_C = 10.0
SHARED_ALLOWANCE_C = 4.0
MIN_MARGIN_C = 4.5

REMEMBERS = {
    "full_power": Remember(),
    "began_at": Remember(),
    "soaked": Remember(width=len(TIME_CONSTANTS_S)),
    "coefficients": Remember(0, TERMS),  # as departures from the prior
    "certainty": Remember(0, TERMS**2),  # how much of the prior's covariance has been removed
    "room": Remember(0),
    "scatter": Remember(SENSOR_NOISE_C**2),
}


class ThermalBaseline(NamedTuple):
    temperature: Floats
    excess: Floats  # above the expected temperature, less a little of what its peers share
    margin: Floats  # the excess that a sound GPU does not reach


def expect(window: Window, power: PowerBaseline, memory: Memory) -> ThermalBaseline:
    terms = _terms(window, power, memory)
    kept = ~(window.after_gap[..., None] & INITIAL_HEAT)
    memory["coefficients"] = memory["coefficients"] * kept
    coefficients = PRIOR + memory["coefficients"]
    prior_covariance = np.diag(PRIOR_SPREAD**2)
    certainty = memory["certainty"].reshape(*window.shape, TERMS, TERMS)
    covariance = prior_covariance - certainty * (kept[..., :, None] & kept[..., None, :])
    leverage = (covariance * terms[..., None, :]).sum(-1)
    doubt = np.sqrt(np.maximum((leverage * terms).sum(-1), 0))

    fitted = (coefficients * terms).sum(-1)
    noise = np.sqrt(memory["scatter"] + _sampling_error(window, coefficients, memory) ** 2)
    normal = 2 * (noise + doubt)
    room = _follow_room(window, only(doubt < 2, window.mean["temperature_c"] - fitted), normal, memory)
    residual = window.mean["temperature_c"] - fitted - room

    shared = np.clip(otherwise(among(window.others, only(power.loaded, residual), 0.25), 0), 0, None)
    excess = residual - np.minimum(shared, SHARED_ALLOWANCE_C)
    rise = fitted - coefficients[..., 0]
    margin = np.maximum(np.maximum(MIN_MARGIN_C, 0.12 * rise), 4 * noise) + 2 * doubt

    # A GPU that runs warmer than is normal teaches nothing, or a slow fault would become its baseline.
    learns = (residual < normal) & (residual > -3 * normal)
    gain = np.where(learns[..., None], leverage / (doubt**2 + noise**2)[..., None], 0)
    memory["coefficients"] = memory["coefficients"] + gain * otherwise(residual, 0)[..., None]
    covariance = covariance - gain[..., :, None] * otherwise(leverage, 0)[..., None, :]
    covariance[..., 0, 0] += (SENSOR_NOISE_C * window.seconds / ADAPTATION_TIME_S) ** 2
    memory["certainty"] = (prior_covariance - covariance).reshape(*window.shape, -1)
    scatter = only((np.abs(residual) < 1.5 * normal) & (doubt < noise), residual**2)
    scatter = blend(memory["scatter"], scatter, np.minimum(window.seconds / 86_400, 0.05))
    memory["scatter"] = np.maximum(scatter, SENSOR_NOISE_C**2)

    return ThermalBaseline(only(doubt < MIN_MARGIN_C, fitted + room), excess, margin)


def _terms(window: Window, power: PowerBaseline, memory: Memory) -> Floats:
    draw = window.mean["power_w"]
    # Only the priors depend on this scale, so a rough guess will do where no limit is reported.
    guess = np.where(window.has("power_limit_w"), power.ceiling, np.clip(5 * draw, 70, 700))
    memory["full_power"] = full = otherwise(memory["full_power"], guess)
    load = draw / full
    neighbours = otherwise(mean(only(window.others, draw[:, None, :])), 0) / full
    soaking = _soaking(window, memory) / full[..., None]
    memory["began_at"] = began_at = np.where(window.after_gap, window.start, memory["began_at"])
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


def _sampling_error(window: Window, coefficients: Floats, memory: Memory) -> Floats:
    """Samples far apart miss most of what a bursty load did in between."""
    missed = np.minimum(window.interval / TIME_CONSTANTS_S[0], 1)
    swing = np.abs(coefficients[..., 1]) * window.spread["power_w"] / memory["full_power"]
    error: Floats = missed * (swing / np.sqrt(window.samples) + SENSOR_NOISE_C)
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
