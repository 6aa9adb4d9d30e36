"""What each GPU's readings should be under its present load, from its own past and from its peers."""

from collections.abc import Callable
from typing import NamedTuple

from gpuvigil.models.core.gpu_state import GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines import clock, job, level, power, thermal

COLUMNS = {
    "power": power.COLUMNS,
    "job": job.COLUMNS,
    "thermal": thermal.COLUMNS,
    "level": level.COLUMNS,
    "clock": clock.COLUMNS,
}


class Baselines(NamedTuple):
    power: power.PowerBaseline
    job: job.JobBaseline
    thermal: thermal.ThermalBaseline
    level: level.Level
    clock: clock.ClockBaseline


def update_baselines(window: Window, state_of: Callable[[str], GpuState]) -> Baselines:
    """Each baseline compares the window with what it knew before, then learns from it if it looks healthy."""
    load = power.update(window, state_of("power"))
    work = job.update(window, load, state_of("job"))
    settled = level.update(window, load, work, state_of("level"))
    return Baselines(
        power=load,
        job=work,
        thermal=thermal.update(window, load, work, settled.fall, state_of("thermal")),
        level=settled,
        clock=clock.update(window, load, state_of("clock")),
    )
