"""The fleet that every benchmark runs on: the simulator's, with its metrics made up to 40."""

from collections.abc import Iterator
from datetime import datetime

import numpy as np

from gpuvigil.schemas.telemetry import Readings, Telemetry
from gpuvigil.simulator.faults import random_faults
from gpuvigil.simulator.fleet import START, Fleet

METRICS = 40
GANG_NODES = 8

# Each follows the power drawn, with noise of its own, so that it neither repeats nor compresses better than real ones.
_PER_WATT = {
    "sm_active_pct": (0.12, 2),
    "sm_occupancy_pct": (0.05, 2),
    "tensor_active_pct": (0.08, 2),
    "dram_active_pct": (0.06, 2),
    "pcie_tx_bytes_per_s": (2e5, 0),
    "pcie_rx_bytes_per_s": (9e5, 0),
    "nvlink_bytes_per_s": (4e7, 0),
}
_STEADY = {
    "shutdown_temperature_c": 95,
    "max_memory_temperature_c": 95,
    "max_sm_clock_mhz": 1980,
    "memory_clock_mhz": 2619,
    "remapped_rows_corrected_total": 0,
    "remapped_rows_uncorrected_total": 0,
    "remap_pending": 0,
    "nvlink_replays_total": 0,
    "nvlink_recoveries_total": 0,
    "fabric_ready": 1,
    "recovery_action": 0,
    "slowdown_margin_c": -2,
    "ecc_uncorrected_total": 0,
}


def records(
    gpus: int, seconds: int, start: datetime = START, cluster: str = "bench", step_s: int = 1
) -> Iterator[Telemetry]:
    """With a few faults. Half of the nodes train in jobs that span eight, and report their steps."""
    faults = random_faults(gpus, seconds, seed=0)
    sound = sorted(set(range(gpus // 8)) - {fault.node for fault in faults})
    gangs = [sound[first : first + GANG_NODES] for first in range(0, len(sound) // 2, GANG_NODES)]
    rng = np.random.default_rng(0)
    for record in Fleet(gpus, 0, faults, step_s, start=start, cluster=cluster, gangs=gangs).records(seconds):
        if "power_w" in record.metrics:
            _fill_up(record.metrics, rng)
        yield record


def _fill_up(metrics: Readings, rng: np.random.Generator) -> None:
    power = np.nan_to_num(np.array(metrics["power_w"], dtype=float))
    noise = rng.normal(1, 0.03, (len(_PER_WATT), len(power)))
    for (name, (scale, digits)), wobble in zip(_PER_WATT.items(), noise, strict=True):
        metrics[name] = (scale * power * wobble).round(digits).tolist()
    metrics["memory_temperature_c"] = [core and core + 4 for core in metrics["temperature_c"]]
    for name, value in _STEADY.items():
        if len(metrics) < METRICS:
            metrics.setdefault(name, [float(value)] * len(power))
