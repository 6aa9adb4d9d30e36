"""The boards that the simulator knows."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuvigil.schemas.units import MINUTE_S

Floats = NDArray[np.float64]


class Board(NamedTuple):
    limit_w: float
    idle_w: float
    context_w: float  # with a program loaded that computes nothing
    max_clock_mhz: float
    idle_clock_mhz: float
    memory_mib: float
    resistance: float  # °C per watt, from the core to the inlet
    max_operating_c: float
    slowdown_c: float
    pcie_generation: int
    nvlinks: int
    has_fan: bool = False


SERVER_BOARDS = {
    "NVIDIA H100 80GB HBM3": Board(700, 70, 115, 1980, 345, 81_079, 0.047, 87, 89, 5, 18),
    "NVIDIA A100-SXM4-80GB": Board(400, 60, 80, 1410, 210, 81_051, 0.085, 85, 89, 4, 12),
    "NVIDIA RTX A6000": Board(300, 22, 70, 1900, 210, 48_600, 0.15, 93, 95, 4, 4, has_fan=True),
}
MODEL_SHARES = (0.6, 0.25, 0.15)
DESKTOP_MODEL = "NVIDIA GeForce RTX 3090"
BOARDS = SERVER_BOARDS | {DESKTOP_MODEL: Board(350, 20, 105, 1905, 210, 24_576, 0.125, 93, 95, 4, 0, has_fan=True)}
DESKTOP_SHARE = 0.12
CYCLING_AIR_SHARE = 0.12
GPUS_PER_NODE = 8


class Hardware:
    """Every attribute is `(nodes, GPUS_PER_NODE)`. Chips and slots vary a little at random."""

    def __init__(
        self,
        nodes: int,
        with_fans: Collection[int],
        servers: Collection[int],
        leaders: Sequence[int],
        rng: np.random.Generator,
        site_rng: np.random.Generator,
    ) -> None:
        """`rng` draws the boards, and `site_rng` where they stand. The nodes in `servers` are never desktops."""
        self.shape = (nodes, GPUS_PER_NODE)
        self.models: list[str] = rng.choice(list(SERVER_BOARDS), nodes, p=MODEL_SHARES).tolist()
        for node in set(np.flatnonzero(site_rng.random(nodes) < DESKTOP_SHARE).tolist()).difference(servers):
            self.models[node] = DESKTOP_MODEL
        for node in with_fans:
            self.models[node] = next(name for name, board in BOARDS.items() if board.has_fan)
        # The nodes of one job have one model.
        self.models = [self.models[leader] for leader in leaders]
        boards = np.array([BOARDS[model] for model in self.models], dtype=float)
        spec = dict(zip(Board._fields, np.repeat(boards.T[..., None], GPUS_PER_NODE, -1), strict=True))
        self.limit_w: Floats = spec["limit_w"]
        self.idle_w: Floats = spec["idle_w"] * rng.normal(1, 0.03, self.shape)
        self.context_w: Floats = spec["context_w"] * rng.normal(1, 0.03, self.shape)
        self.max_clock_mhz: Floats = spec["max_clock_mhz"]
        self.idle_clock_mhz: Floats = spec["idle_clock_mhz"]
        self.memory_bytes: Floats = spec["memory_mib"] * 2**20
        self.max_operating_c: Floats = spec["max_operating_c"]
        self.slowdown_c: Floats = spec["slowdown_c"]
        self.pcie_generation: Floats = spec["pcie_generation"]
        self.nvlinks: Floats = spec["nvlinks"]
        self.has_fan = spec["has_fan"] > 0
        self.is_desktop = np.array([[model == DESKTOP_MODEL] * GPUS_PER_NODE for model in self.models])
        has_display = self.is_desktop & (np.arange(GPUS_PER_NODE) == 0)
        self.display_bytes: Floats = has_display * site_rng.uniform(150, 900, (nodes, 1)) * 2**20

        self.power_factor: Floats = np.clip(rng.normal(1, 0.02, self.shape), 0.95, 1.05)
        self.resistance: Floats = spec["resistance"] * rng.uniform(0.83, 1.17, self.shape)
        self.sink_lag_s: Floats = rng.uniform(25, 60, (nodes, 1)) * rng.normal(1, 0.05, self.shape)
        self.sink_share: Floats = rng.uniform(0.3, 0.5, (nodes, 1)) + 0.3 * self.has_fan
        # The GPUs at the back are cooled by air that those in front have warmed.
        is_downstream = np.arange(GPUS_PER_NODE) >= GPUS_PER_NODE // 2
        self.preheat_c: Floats = rng.uniform(0, 5, (nodes, 1)) * is_downstream
        self.inlet_c: Floats = rng.uniform(19, 25, (nodes, 1)) + rng.normal(0, 0.7, self.shape)
        self.pcie_width: Floats = np.where(rng.random((nodes, 1)) < 0.1, 8.0, 16.0) * np.ones(self.shape)
        self.daily_swing_c: Floats = rng.uniform(0.5, 4, (nodes, 1))
        # A cooling unit or a chassis fan that switches on and off moves the whole node, by this much from low to high.
        cycles = site_rng.random((nodes, 1)) < CYCLING_AIR_SHARE
        self.air_swing_c: Floats = cycles * site_rng.uniform(4, 10, (nodes, 1))
        self.air_period_s: Floats = site_rng.uniform(5, 12, (nodes, 1)) * MINUTE_S
        self.air_phase: Floats = site_rng.uniform(0, 2 * np.pi, (nodes, 1))
