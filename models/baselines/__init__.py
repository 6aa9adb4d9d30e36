"""What each GPU's readings should be under its present load, from its own past and from its peers."""

from collections.abc import Callable
from typing import NamedTuple

from gpuvigil.models.baselines import clock, power, thermal
from gpuvigil.models.memory import Memory
from gpuvigil.models.window import Window

REMEMBERS = {"power": power.REMEMBERS, "thermal": thermal.REMEMBERS, "clock": clock.REMEMBERS}


class Expected(NamedTuple):
    power: power.PowerBaseline
    thermal: thermal.ThermalBaseline
    clock: clock.ClockBaseline


def expect(window: Window, memory_of: Callable[[str], Memory]) -> Expected:
    """Each baseline judges the window by what it knew before, then learns from it if it looks sound."""
    load = power.expect(window, memory_of("power"))
    return Expected(
        power=load,
        thermal=thermal.expect(window, load, memory_of("thermal")),
        clock=clock.expect(window, load, memory_of("clock")),
    )
