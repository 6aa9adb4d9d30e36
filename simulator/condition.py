"""How each GPU departs from a sound one, for one step. The physics works out what that does to its readings."""

import numpy as np


class Condition:
    def __init__(self, shape: tuple[int, int]) -> None:
        # Multiples of what is normal.
        self.resistance, self.clock_cap, self.limit, self.duty, self.demand, self.pcie_width = np.ones((6, *shape))
        # Likewise: the clock that it would have had, its host's pace, and the time that collectives take.
        self.speed, self.pace, self.congestion = np.ones((3, *shape))
        self.warmer_air_c, self.other_driver = np.zeros((2, *shape))
        # Shares of the power limit, points of fan speed, and the share of free memory.
        self.power_noise, self.power_swing, self.fan_swing, self.leaked = np.zeros((4, *shape))
        # Errors a second.
        self.corrected_errors, self.pcie_replays, self.nvlink_errors = np.zeros((3, *shape))
        self.reasons, self.nvlinks_down, self.remap_failed = np.zeros((3, *shape))
        self.hung, self.frozen, self.glitched, self.off, self.resets, self.port_down = np.zeros((6, *shape), dtype=bool)
        self.status = np.full(shape, "", dtype="U7")
        self.xids: list[tuple[int, int, int]] = []
        self.swaps: list[tuple[int, int]] = []
