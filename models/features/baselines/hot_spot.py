"""Two programs can heat the sensor differently at the same power, by a third of the rise on real A100s.

So the first windows of new work measure its hot spot, which is then held. Within a job, any step shows.
A job that goes back to its main work, as training does after an evaluation, gets that work's hot spot back.
From one job to the next a GPU may differ by what its job's other ranks differ by, and a little more.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, among, known, only, otherwise, quantile
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines.job import JobBaseline
from gpuvigil.models.features.baselines.power import STEADY_BUSY_SHARE, PowerBaseline

ROOM_C = 20.0
WINDOWS = 3
NEW_LOAD = 0.08
SAME_MEMORY = 0.02
# As shares of the rise above the room. A cool job is given less: what it gains it could lose again.
HOTTEST, COOLEST = 0.35, -0.08
OWN_ALLOWANCE_C = 3.5

REMEMBERS = {
    "hot_spot": Remember(0),  # in °C at full power
    "hot_spot_w": Remember(),
    "hot_spot_windows": Remember(0),
    "main_hot_spot": Remember(0),  # of the longest stretch of like work in this job
    "main_w": Remember(),
    "main_bytes": Remember(),
    "main_windows": Remember(0),
    "bursty_windows": Remember(0),
    "suspicion": Remember(0),
}


def fit_hot_spot(
    window: Window, power: PowerBaseline, job: JobBaseline, load: Floats, warmth: Floats, doubt: Floats, memory: Memory
) -> tuple[Floats, Mask]:
    """The hot spot in °C, and where it is being measured. `warmth` is what the fit and the room leave over."""
    measurable = power.loaded & known(warmth)
    working_w = only(measurable, window.derive(_typical_draw))
    # A pause spoils two windows at most. After that, the bursts are the work.
    memory["bursty_windows"] = bursty_windows = (memory["bursty_windows"] + 1) * (
        power.loaded & (window.busy_share < STEADY_BUSY_SHARE)
    )
    is_new = job.memory_moved | (bursty_windows >= WINDOWS) | (np.abs(working_w / memory["hot_spot_w"] - 1) > NEW_LOAD)
    is_steady = measurable & ~(window.busy_share < STEADY_BUSY_SHARE)
    windows = np.where(is_new, 0, memory["hot_spot_windows"]) + is_steady
    windows = _resume_main_work(window, job, only(is_steady, working_w), windows, memory)
    settling = measurable & (windows <= WINDOWS)

    # Until the fit is sure of this load, what lies within its doubt is its own to learn.
    own = only(measurable, np.where(doubt < 2, warmth, np.maximum(warmth - 2 * doubt, 0)))
    is_suspect = memory["suspicion"] >= WINDOWS
    # When a whole node has been running hot, its GPUs cannot vouch for each other.
    vouched = among(window.same_job, only(~is_suspect, own), 0.25)
    shared = otherwise(vouched, np.where(is_suspect, memory["hot_spot"] * load, own))
    rise = np.maximum(window.mean["temperature_c"] - ROOM_C, 0)
    seen = np.minimum(shared, HOTTEST * rise) + np.clip(own - shared, -OWN_ALLOWANCE_C, OWN_ALLOWANCE_C) * ~is_suspect
    seen = np.maximum(seen, COOLEST * rise)

    memory["hot_spot"] = hot_spot = otherwise(only(settling, seen / load), memory["hot_spot"])
    memory["hot_spot_w"] = np.where(settling, working_w, memory["hot_spot_w"])
    memory["hot_spot_windows"] = windows
    return otherwise(hot_spot * load * (window.mean["utilization_pct"] != 0), 0), settling


def _typical_draw(samples: Samples) -> Floats:
    return otherwise(quantile(samples.when_busy["power_w"], 0.5), samples.mean["power_w"])


def _resume_main_work(window: Window, job: JobBaseline, steady_w: Floats, windows: Floats, memory: Memory) -> Floats:
    """The windows that the present work has lasted. Measured afresh, it would hide a fault that came in between."""
    used = window.mean["memory_used_bytes"]
    main_windows = memory["main_windows"] * ~(job.is_new | window.after_gap)
    is_alike = (np.abs(steady_w / memory["main_w"] - 1) <= NEW_LOAD) & (
        np.abs(used / memory["main_bytes"] - 1) <= SAME_MEMORY
    )
    is_back = is_alike & (windows <= WINDOWS) & (main_windows > 0)
    windows = np.where(is_back, main_windows, windows)
    is_main = known(steady_w) & (windows > np.maximum(main_windows, WINDOWS))
    for present, main in (("hot_spot", "main_hot_spot"), ("hot_spot_w", "main_w")):
        memory[present] = np.where(is_back, memory[main], memory[present])
        memory[main] = np.where(is_main, memory[present], memory[main])
    memory["main_bytes"] = np.where(is_main, used, memory["main_bytes"])
    memory["main_windows"] = np.where(is_main, windows, main_windows)
    return windows


def note_suspicion(score: Floats, memory: Memory) -> None:
    """A GPU that has been running hot may not pass that off as the hot spot of its next job."""
    memory["suspicion"] = np.clip(memory["suspicion"] + (score > 0.75) - (score < 0.5), 0, 2 * WINDOWS)
