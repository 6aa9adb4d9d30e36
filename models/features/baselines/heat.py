"""What heats a GPU, as the terms of a linear model, and how well the samples show them.

temperature = coolant + resistance * power - heat still soaking in + neighbours' heat + fan curve
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, ewma, mean, only, otherwise
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines.power import PowerBaseline

# The heat sink follows power within a minute, and the chassis or coolant within several.
TIME_CONSTANTS_S = np.array([36.0, 240.0])

# In °C at full power: coolant, resistance, the two soaks, neighbours, and the bend of the fan curve.
# The last two terms are the heat that the metal held, or lacked, when the samples began. They fade.
PRIOR = np.array([25.0, 30.0, -8.0, -1.0, 0.0, 0.0, 0.0, 0.0])
PRIOR_SPREAD = np.array([8.0, 50.0, 8.0, 2.0, 3.0, 6.0, 15.0, 4.0])
TERMS = len(PRIOR)
INITIAL_HEAT = np.arange(TERMS) >= TERMS - len(TIME_CONSTANTS_S)
LOAD, SOAKS = 1, slice(2, 4)

SOAKING_ERROR_C = 2.5
DENSE_S = 3.0
JUMP = 0.25  # of full power, between two samples
JUMP_SAMPLES = 24
BURSTY_JUMPS = 0.1

COLUMNS = {
    "full_power": Column(),
    "began_at": Column(),
    "soaked": Column(width=len(TIME_CONSTANTS_S)),
    "jumps": Column(0),
}


def terms_of(window: Window, power: PowerBaseline, state: GpuState) -> Floats:
    draw = window.mean["power_w"]
    # Only the priors depend on this scale, so a rough guess will do where no limit is reported.
    guess = np.where(window.has("power_limit_w"), power.ceiling, np.clip(5 * draw, 70, 700))
    state["full_power"] = full = otherwise(state["full_power"], guess)
    load = draw / full
    neighbours = window.derive(_draw_of_neighbours) / full
    soaking = _soaking(window, state) / full[..., None]
    state["began_at"] = began_at = otherwise(only(~window.after_gap, state["began_at"]), window.start)
    initial_heat = mean(np.exp((began_at[..., None] - window.times)[..., None, :] / TIME_CONSTANTS_S[:, None]))
    steady, bend = np.stack([np.ones_like(load), load], -1), np.stack([neighbours, load * (1 - load)], -1)
    return np.concatenate([steady, soaking, bend, initial_heat], -1)


def _draw_of_neighbours(samples: Samples) -> Floats:
    return otherwise(mean(only(samples.others, samples.mean["power_w"][:, None, :])), 0)


def _soaking(window: Window, state: GpuState) -> Floats:
    """The watts that went into warming the metal, for each time constant.

    For a first-order lag the mean of (input - output) is exactly tau * (change of output) / duration,
    so only the output at the window's end is needed, and that is a weighted sum.
    """
    draw = window.mean["power_w"]
    samples = otherwise(window.series["power_w"], draw[..., None])
    edges = np.concatenate([(window.start - window.interval)[:, :1, None], window.times], -1)
    remaining = np.exp((edges - edges[..., -1:])[..., None, :] / TIME_CONSTANTS_S[:, None])
    before = otherwise(only(~window.after_gap[..., None], state["soaked"]), draw[..., None])
    after = before * remaining[..., 0] + (samples[..., None, :] * np.diff(remaining)).sum(-1)
    state["soaked"] = after
    soaking: Floats = TIME_CONSTANTS_S * (after - before) / (edges[..., -1:] - edges[..., :1])
    return soaking


def power_is_known(window: Window, state: GpuState) -> Mask:
    """Sparse samples of a bursty load say little of its mean, and a fit on them would come out too flat."""
    jumps = mean((np.abs(np.diff(window.series["power_w"])) > JUMP * state["full_power"][..., None]).astype(float))
    state["jumps"] = ewma(state["jumps"], jumps, window.samples / JUMP_SAMPLES)
    is_known: Mask = (window.interval <= DENSE_S) | ((jumps == 0) & (state["jumps"] < BURSTY_JUMPS))
    return is_known


def unseen_heat(samples: Samples) -> Floats:
    """From 0 to 1.4. Between samples a steady load may have hidden seconds of other work, or whole phases."""
    unseen: Floats = (np.minimum(samples.interval[..., None] / TIME_CONSTANTS_S, 1) * [0.4, 1.0]).sum(-1)
    return unseen


def error_under_change(window: Window, terms: Floats, state: GpuState) -> Floats:
    """No two heat sinks have the same time constant, and samples far apart miss most of a bursty load."""
    soaking = SOAKING_ERROR_C * np.abs(terms[..., SOAKS]).sum(-1)
    swing = PRIOR[LOAD] * window.spread["power_w"] / state["full_power"]
    missed = np.minimum(window.interval / TIME_CONSTANTS_S[0], 1)
    error: Floats = np.hypot(soaking, missed * swing / np.sqrt(window.samples))
    return error
