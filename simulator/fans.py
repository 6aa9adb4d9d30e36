"""The fans on a board. Those of a desktop card stop when it is cool, and start again at a higher temperature."""

import numpy as np

from gpuvigil.schemas.units import MINUTE_S
from gpuvigil.simulator.hardware import Floats, Hardware

# How much worse a heat sink cools in still air.
PASSIVE_RESISTANCE = 3.0


class Fans:
    def __init__(self, hardware: Hardware, rng: np.random.Generator) -> None:
        self._hardware = hardware
        self._start_c = rng.uniform(52, 60, hardware.shape)
        self._stop_c = self._start_c - rng.uniform(8, 15, hardware.shape)
        self._run_on_s = rng.uniform(1, 4, hardware.shape) * MINUTE_S
        self._runs_until_s = np.zeros(hardware.shape)
        self._stopped = hardware.is_desktop.copy()

    def sink_rise_c(self, cooled_c: Floats, inlet: Floats) -> Floats:
        """The rise above the inlet that the heat sink tends to, given the rise with running fans."""
        if not self._stopped.any():
            return cooled_c
        # In a long step the fan starts on the way, so the card gets little hotter than its starting point.
        at_start_c = cooled_c + (self._start_c + 2 - inlet - cooled_c) / self._hardware.sink_share
        passive_c = np.maximum(cooled_c, np.minimum(PASSIVE_RESISTANCE * cooled_c, at_start_c))
        return np.where(self._stopped, passive_c, cooled_c)

    def step(self, now_s: float, temperature: Floats, sink_c: Floats, swing: Floats) -> Floats:
        """The speed in percent, or NaN for a board without a fan."""
        is_warm = temperature >= np.where(self._stopped, self._start_c, self._stop_c)
        self._runs_until_s = np.where(is_warm, now_s + self._run_on_s, self._runs_until_s)
        self._stopped = self._hardware.is_desktop & (self._runs_until_s <= now_s)
        speed = np.clip(30 + 1.1 * (sink_c - 40) + swing, np.where(self._hardware.is_desktop, 30, 10), 100)
        return np.where(self._hardware.has_fan, speed.round() * ~self._stopped, np.nan)
