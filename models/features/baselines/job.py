"""What the job on each GPU has done so far. Where jobs are not reported, holding memory counts as having one."""

import zlib
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, ewma, only, otherwise
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines.power import PowerBaseline
from gpuvigil.schemas.units import GIB

# Less than this is the driver's own, or a desktop's.
HOLDS_BYTES = 1 * GIB
ACTIVE_PCT = 2.0
WORKING_PCT = 20.0

COLUMNS = {
    "name": Column(0),
    "memory": Column(),
    "began_at": Column(),
    "busy_s": Column(0),
    "partly_busy_s": Column(0),
    "working_w": Column(),
}


class JobBaseline(NamedTuple):
    present: Mask
    is_named: Mask
    is_new: Mask
    began_at: Floats  # when it first held memory
    memory_moved: Mask  # a new job, or a new phase of one
    busy_s: Floats  # time fully busy
    partly_busy_s: Floats  # time active, but not fully busy
    working_w: Floats  # its power while it computes


def update(window: Window, power: PowerBaseline, state: GpuState) -> JobBaseline:
    name = window.derive(_name_as_a_number)
    used = window.mean["memory_used_bytes"]
    held = otherwise(used, state["memory"])
    present = (name != 0) | (held >= HOLDS_BYTES)
    # With no names to go by, memory that was given back is a job that ended, and so may a gap be.
    ended = (name == 0) & ((window.lowest["memory_used_bytes"] < 0.5 * state["memory"]) | window.after_gap)
    is_new = (name != state["name"]) | ended
    memory_moved = is_new | window.after_gap | (np.abs(used / state["memory"] - 1) > 0.1)
    state["name"], state["memory"] = name, held

    state["began_at"] = began_at = only(present, otherwise(only(~is_new, state["began_at"]), window.start))

    works = power.steady & power.loaded
    is_partly_busy = ~power.steady & (window.mean["utilization_pct"] >= ACTIVE_PCT)
    state["busy_s"] = busy_s = state["busy_s"] * ~is_new + works * window.seconds
    state["partly_busy_s"] = partly_busy_s = state["partly_busy_s"] * ~is_new + is_partly_busy * window.seconds
    working_w = only(~is_new, state["working_w"])
    # A rank that waits for the others is busy too, but draws little and moves no memory.
    computes = (window.mean["utilization_pct"] >= WORKING_PCT) & ~(window.mean["memory_utilization_pct"] == 0)
    draw = only(computes & ~(window.mean["power_w"] < 0.6 * working_w), window.mean["power_w"])
    state["working_w"] = working_w = ewma(working_w, draw, 0.2)
    return JobBaseline(present, name != 0, is_new, began_at, memory_moved, busy_s, partly_busy_s, working_w)


def _name_as_a_number(samples: Samples) -> Floats:
    return samples.per_gpu(lambda gpu: zlib.crc32("\0".join(gpu.jobs).encode()) if gpu.jobs else 0)
