"""What the job on each GPU has done so far. Where jobs are not reported, holding memory stands for one."""

import zlib
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, blend, only, otherwise
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines.power import PowerBaseline
from gpuvigil.schemas.metrics import GIB

# Less than this is the driver's own, or a desktop's.
HOLDS_BYTES = 1 * GIB
ACTIVE_PCT = 2.0

REMEMBERS = {
    "name": Remember(0),
    "memory": Remember(),
    "worked_s": Remember(0),
    "dabbled_s": Remember(0),
    "working_w": Remember(),
}


class JobBaseline(NamedTuple):
    present: Mask
    is_new: Mask
    memory_moved: Mask  # a new job, or a new phase of one
    worked_s: Floats  # time flat out
    dabbled_s: Floats  # time active, but not flat out
    working_w: Floats  # its power when flat out


def expect(window: Window, power: PowerBaseline, memory: Memory) -> JobBaseline:
    name = window.derive(_name_as_a_number)
    used = window.mean["memory_used_bytes"]
    held = otherwise(used, memory["memory"])
    present = (name != 0) | (held >= HOLDS_BYTES)
    # With no names to go by, memory that was given back is a job that ended, and so may a gap be.
    ended = (name == 0) & ((window.lowest["memory_used_bytes"] < 0.5 * memory["memory"]) | window.after_gap)
    is_new = (name != memory["name"]) | ended
    memory_moved = is_new | window.after_gap | (np.abs(used / memory["memory"] - 1) > 0.1)
    memory["name"], memory["memory"] = name, held

    works = power.steady & power.loaded
    dabbles = ~power.steady & (window.mean["utilization_pct"] >= ACTIVE_PCT)
    memory["worked_s"] = worked_s = memory["worked_s"] * ~is_new + works * window.seconds
    memory["dabbled_s"] = dabbled_s = memory["dabbled_s"] * ~is_new + dabbles * window.seconds
    working_w = only(~is_new, memory["working_w"])
    draw = only(works & ~(window.mean["power_w"] < 0.6 * working_w), window.mean["power_w"])
    memory["working_w"] = working_w = blend(working_w, draw, 0.2)
    return JobBaseline(present, is_new, memory_moved, worked_s, dabbled_s, working_w)


def _name_as_a_number(samples: Samples) -> Floats:
    return samples.per_gpu(lambda gpu: zlib.crc32("\0".join(gpu.jobs).encode()) if gpu.jobs else 0)
