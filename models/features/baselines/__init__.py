"""What each GPU's readings should be under its present load, from its own past and from its peers."""

from collections.abc import Callable
from typing import NamedTuple

from gpuvigil.models.core.gpu_state import Memory
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines import clock, job, power, thermal

REMEMBERS = {"power": power.REMEMBERS, "job": job.REMEMBERS, "thermal": thermal.REMEMBERS, "clock": clock.REMEMBERS}


class Expected(NamedTuple):
    power: power.PowerBaseline
    job: job.JobBaseline
    thermal: thermal.ThermalBaseline
    clock: clock.ClockBaseline


def expect(window: Window, memory_of: Callable[[str], Memory]) -> Expected:
    """Each baseline judges the window by what it knew before, then learns from it if it looks sound."""
    load = power.expect(window, memory_of("power"))
    work = job.expect(window, load, memory_of("job"))
    return Expected(
        power=load,
        job=work,
        thermal=thermal.expect(window, load, work, memory_of("thermal")),
        clock=clock.expect(window, load, memory_of("clock")),
    )
