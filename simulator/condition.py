"""How each GPU differs from a healthy one during one step. `Physics` turns that into readings."""

import numpy as np


class Condition:
    def __init__(self, shape: tuple[int, int]) -> None:
        # Factors, where 1 is normal.
        self.resistance, self.clock_cap, self.limit, self.duty, self.demand, self.pcie_width = np.ones((6, *shape))
        # More factors: of the GPU's clock, of its host's speed, and of the time that collectives take.
        self.speed, self.host_speed, self.congestion = np.ones((3, *shape))
        self.warmer_air_c, self.other_driver = np.zeros((2, *shape))
        # In order: two shares of the power limit, percentage points of fan speed, and a share of free memory.
        self.power_noise, self.power_swing, self.fan_swing, self.leaked = np.zeros((4, *shape))
        # Errors a second.
        self.corrected_errors, self.pcie_replays, self.nvlink_errors = np.zeros((3, *shape))
        self.reasons, self.nvlinks_down, self.remap_failed = np.zeros((3, *shape))
        self.hung, self.frozen, self.glitched, self.off, self.resets, self.port_down = np.zeros((6, *shape), dtype=bool)
        self.dead_rank = np.zeros(shape, dtype=bool)  # in a hung job, a rank that does not even spin
        self.status = np.full(shape, "", dtype="U7")
        self.xids: list[tuple[int, int, int]] = []
        self.swaps: list[tuple[int, int]] = []
