"""Two programs can heat the sensor differently at the same power, by a third of the rise on real A100s.

So the first windows of new work measure its hot spot, which is then held. Within a job, any step shows.
A job that goes back to its main work, as training does after an evaluation, gets that work's hot spot back.
From one job to the next a GPU may differ by what its job's other ranks differ by, and a little more.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, known, of_peers, only, otherwise, quantile
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines.job import JobBaseline
from gpuvigil.models.features.baselines.power import STEADY_BUSY_SHARE, PowerBaseline

ROOM_C = 20.0
WINDOWS = 3
NEW_LOAD = 0.08
SAME_MEMORY = 0.02
# As shares of the rise above the room. A cool job is allowed less, since it may warm up again.
HOTTEST, COOLEST = 0.35, -0.08
OWN_ALLOWANCE_C = 3.5

COLUMNS = {
    "hot_spot": Column(0),  # in °C at full power
    "hot_spot_w": Column(),
    "hot_spot_windows": Column(0),
    "main_hot_spot": Column(0),  # of the longest stretch of like work in this job
    "main_w": Column(),
    "main_bytes": Column(),
    "main_windows": Column(0),
    "bursty_windows": Column(0),
    "suspicion": Column(0),
}


def fit_hot_spot(
    window: Window,
    power: PowerBaseline,
    job: JobBaseline,
    load: Floats,
    excess: Floats,
    uncertainty: Floats,
    state: GpuState,
) -> tuple[Floats, Mask]:
    """The hot spot in °C, and where it is being measured. `excess` is what the fit and the room do not explain."""
    measurable = power.loaded & known(excess)
    working_w = only(measurable, window.derive(_typical_draw))
    # A pause affects two windows at most. Bursts that last longer count as new work.
    state["bursty_windows"] = bursty_windows = (state["bursty_windows"] + 1) * (
        power.loaded & (window.busy_share < STEADY_BUSY_SHARE)
    )
    is_new = job.memory_moved | (bursty_windows >= WINDOWS) | (np.abs(working_w / state["hot_spot_w"] - 1) > NEW_LOAD)
    is_steady = measurable & ~(window.busy_share < STEADY_BUSY_SHARE)
    windows = np.where(is_new, 0, state["hot_spot_windows"]) + is_steady
    windows = _resume_main_work(window, job, only(is_steady, working_w), windows, state)
    settling = measurable & (windows <= WINDOWS)

    # Until the fit is sure of this load, heat within its uncertainty is left for the fit to learn.
    own = only(measurable, np.where(uncertainty < 2, excess, np.maximum(excess - 2 * uncertainty, 0)))
    is_suspect = state["suspicion"] >= WINDOWS
    # When a whole node has been running hot, its GPUs are no reference for each other.
    of_ranks = of_peers(window.same_job, only(~is_suspect, own), 0.25)
    shared = otherwise(of_ranks, np.where(is_suspect, state["hot_spot"] * load, own))
    rise = np.maximum(window.mean["temperature_c"] - ROOM_C, 0)
    seen = np.minimum(shared, HOTTEST * rise) + np.clip(own - shared, -OWN_ALLOWANCE_C, OWN_ALLOWANCE_C) * ~is_suspect
    seen = np.maximum(seen, COOLEST * rise)

    state["hot_spot"] = hot_spot = otherwise(only(settling, seen / load), state["hot_spot"])
    state["hot_spot_w"] = np.where(settling, working_w, state["hot_spot_w"])
    state["hot_spot_windows"] = windows
    return otherwise(hot_spot * load * (window.mean["utilization_pct"] != 0), 0), settling


def _typical_draw(samples: Samples) -> Floats:
    return otherwise(quantile(samples.when_busy["power_w"], 0.5), samples.mean["power_w"])


def _resume_main_work(window: Window, job: JobBaseline, steady_w: Floats, windows: Floats, state: GpuState) -> Floats:
    """The windows that the present work has lasted. Measured afresh, it would hide a fault that came in between."""
    used = window.mean["memory_used_bytes"]
    main_windows = state["main_windows"] * ~(job.is_new | window.after_gap)
    is_alike = (np.abs(steady_w / state["main_w"] - 1) <= NEW_LOAD) & (
        np.abs(used / state["main_bytes"] - 1) <= SAME_MEMORY
    )
    is_back = is_alike & (windows <= WINDOWS) & (main_windows > 0)
    windows = np.where(is_back, main_windows, windows)
    is_main = known(steady_w) & (windows > np.maximum(main_windows, WINDOWS))
    for present, main in (("hot_spot", "main_hot_spot"), ("hot_spot_w", "main_w")):
        state[present] = np.where(is_back, state[main], state[present])
        state[main] = np.where(is_main, state[present], state[main])
    state["main_bytes"] = np.where(is_main, used, state["main_bytes"])
    state["main_windows"] = np.where(is_main, windows, main_windows)
    return windows


def note_suspicion(score: Floats, state: GpuState) -> None:
    """Counts hot windows, so that a fault is not mistaken for the hot spot of the GPU's next job."""
    state["suspicion"] = np.clip(state["suspicion"] + (score > 0.75) - (score < 0.5), 0, 2 * WINDOWS)
