"""Error counters and links. Some healthy GPUs start with nonzero counts, and keep a low error rate."""

import numpy as np

from gpuvigil.schemas.surroundings import Port
from gpuvigil.schemas.units import HOUR_S
from gpuvigil.simulator.condition import Condition
from gpuvigil.simulator.hardware import Floats, Hardware

_NAMES = ("ecc_corrected_total", "pcie_replays_total", "nvlink_crc_errors_total")


class Counters:
    def __init__(self, hardware: Hardware, rng: np.random.Generator, step_s: float) -> None:
        self._hardware, self._rng, self._step_s = hardware, rng, step_s
        shape = (len(_NAMES), *hardware.shape)
        is_noisy = rng.random(shape) < 0.1
        self._background_rate = is_noisy * rng.uniform(0, 10 / HOUR_S, shape)
        self._totals = is_noisy * rng.integers(0, 5000, shape).astype(float)
        # A desktop card has neither ECC nor NVLink. Adding NaN leaves those readings out.
        self._servers_only = np.where(hardware.is_desktop, np.nan, 0)
        self._totals[[_NAMES.index("ecc_corrected_total"), _NAMES.index("nvlink_crc_errors_total")]] += (
            self._servers_only
        )
        self._ports = [Port(name="mlx5_0/1", up=True, rate_gbps=400, link_downed_total=1)] * hardware.shape[0]

    def step(self, utilization: Floats, condition: Condition) -> dict[str, Floats]:
        hardware = self._hardware
        rates = self._background_rate + np.stack(
            [condition.corrected_errors, condition.pcie_replays, condition.nvlink_errors]
        )
        self._totals = (self._totals + self._rng.poisson(rates * self._step_s)) * ~condition.resets
        return dict(zip(_NAMES, self._totals, strict=True)) | {
            "ecc_uncorrected_total": self._servers_only,
            "remap_failed": condition.remap_failed + self._servers_only,
            # A workstation board drops its link to generation 1 when it is idle.
            "pcie_link_generation": np.where(hardware.has_fan & (utilization == 0), 1, hardware.pcie_generation),
            "pcie_link_width": hardware.pcie_width * condition.pcie_width,
            "nvlink_links_up": hardware.nvlinks - condition.nvlinks_down + self._servers_only,
        }

    def ports(self, node: int, condition: Condition) -> list[Port] | None:
        if self._hardware.is_desktop[node, 0]:
            return None
        port, up = self._ports[node], not condition.port_down[node, 0]
        if up != port.up:
            downed = (port.link_downed_total or 0) + (not up)
            self._ports[node] = port.model_copy(update={"up": up, "link_downed_total": downed})
        return [self._ports[node]]
