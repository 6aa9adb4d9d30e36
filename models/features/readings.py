"""The readings that `anomaly` compares, and how closely sound ranks of one job agree on each.

Nothing here describes a fault. These are the least scatters: each GPU learns how much more its own work scatters.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

MB, GB = 1e6, 1e9


class Reading(NamedTuple):
    name: str
    metric: str
    words: str
    unit: str
    group: str  # the readings that one set of trees sees together
    floor: float  # the least scatter, in the metric's unit
    share: float  # and as a share of the level
    per_unit: float = 1
    gap_to: str | None = None  # a metric that is taken from it before its level is compared
    # However long it has done so, a GPU may read only this many least scatters below or above its ranks.
    below: float = math.inf
    above: float = math.inf
    # The hardware sets it, so under unchanged load a GPU with no ranks is held to its own past.
    is_physical: bool = False
    can_swing: bool = False  # its swings are compared too
    is_restless: bool = False  # it changes whenever the load does, unless its sensor is stuck
    is_site: bool = False


READINGS = (
    Reading("utilization", "utilization_pct", "utilisation", "%", "load", 3, 0.06, can_swing=True),
    Reading("power", "power_w", "power", "W", "load", 2, 0.04, below=3, can_swing=True, is_restless=True),
    Reading("core_clock", "sm_clock_mhz", "core clock", "MHz", "clocks", 10, 0.03, can_swing=True),
    Reading("memory_clock", "memory_clock_mhz", "memory clock", "MHz", "clocks", 5, 0.015, below=2, is_physical=True),
    Reading("temperature", "temperature_c", "temperature", "°C", "heat", 2, 0.02, can_swing=True, is_restless=True),
    Reading("fan", "fan_pct", "fan speed", "%", "cooling", 4, 0.05, can_swing=True),
    Reading(
        "memory_temperature",
        "memory_temperature_c",
        "memory temperature",
        "°C",
        "memory_heat",
        1.2,
        0,
        gap_to="temperature_c",
        above=4,
        is_physical=True,
        can_swing=True,
        is_restless=True,
    ),
    Reading("sm_activity", "sm_active_pct", "SM activity", "%", "cores", 1, 0.05, below=4, can_swing=True),
    Reading("sm_occupancy", "sm_occupancy_pct", "SM occupancy", "%", "cores", 1, 0.06, below=4),
    Reading(
        "tensor_activity", "tensor_active_pct", "tensor core activity", "%", "cores", 1, 0.06, below=4, can_swing=True
    ),
    Reading("memory_activity", "memory_utilization_pct", "memory activity", "%", "traffic", 2, 0.07),
    Reading("dram_activity", "dram_active_pct", "DRAM activity", "%", "traffic", 1, 0.06),
    Reading(
        "nvlink", "nvlink_bytes_per_s", "NVLink traffic", "GB/s", "links", 100 * MB, 0.08, GB, below=4, can_swing=True
    ),
    Reading("pcie_tx", "pcie_tx_bytes_per_s", "outgoing PCIe traffic", "GB/s", "links", 200 * MB, 0.15, GB),
    Reading("pcie_rx", "pcie_rx_bytes_per_s", "incoming PCIe traffic", "GB/s", "links", 200 * MB, 0.15, GB),
)

# Power is left out, since `straggler` and `load_imbalance` compare the nodes' loads.
ACROSS_NODES = tuple(each for each in READINGS if min(each.below, each.above) < math.inf and each.group != "load")


def all_readings(site_metrics: Iterable[str] = ()) -> tuple[Reading, ...]:
    """Nothing is known of a site's metric, not even its scale, so its least scatter is a share of its level."""
    return READINGS + tuple(
        Reading(f"site.{name}", name, name, "", f"site.{name}", 1e-9, 0.02, can_swing=True, is_site=True)
        for name in site_metrics
    )
