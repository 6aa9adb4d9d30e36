"""Adds to a real run the metrics that its logger did not record.

No public recording that is sampled often enough has them. So they are simulated, from each GPU's own real power,
utilisation and temperature, with offsets between GPUs and noise of their own.
"""

import random

import numpy as np

from benchmarks.evaluation.laid_over import Series, series_of, with_readings
from benchmarks.evaluation.workloads import Run
from gpuvigil.schemas.site_metrics import SiteMetric

SITE_METRICS = {"core_voltage_mv": SiteMetric()}
IDLE_SHARE = 0.15
MEMORY_LAG_S = 20.0


def with_added_metrics(run: Run) -> Run:
    series = series_of(run.records)
    times = np.array([record.time.timestamp() for record in run.records])
    series = _added(series, times, np.random.default_rng(random.Random(run.name).getrandbits(32))) | series
    return run._replace(records=[with_readings(record, series, row) for row, record in enumerate(run.records)])


def _added(series: Series, times: np.ndarray, rng: np.random.Generator) -> Series:
    power, busy = series["power_w"], series["utilization_pct"] / 100
    load = np.clip((power / np.nanquantile(power, 0.9) - IDLE_SHARE) / (1 - IDLE_SHARE), 0, 1.2) * (busy > 0)

    def scattered(between_gpus: float, between_samples: float) -> np.ndarray:
        return rng.lognormal(0, between_gpus, power.shape[1]) * rng.lognormal(0, between_samples, power.shape)

    def percent(low: float, high: float, of: np.ndarray) -> np.ndarray:
        return np.minimum(rng.uniform(low, high) * of * scattered(0.02, 0.05), 100).round(1)

    memory_heat = rng.uniform(-3, 4) + rng.normal(0, 1.5, power.shape[1]) + rng.uniform(2, 8) * _lagged(load, times)
    # The first rank also loads data and writes logs.
    over_pcie = 10 ** rng.uniform(7.5, 9) * load * np.where(np.arange(power.shape[1]) == 0, 2, 1)
    added = {
        "memory_temperature_c": (series["temperature_c"] + memory_heat + rng.normal(0, 0.5, power.shape)).round(),
        "memory_utilization_pct": percent(30, 70, load).round(),
        "memory_clock_mhz": 2619 + 0 * power,
        "sm_active_pct": percent(70, 92, busy),
        "sm_occupancy_pct": percent(15, 50, busy),
        "tensor_active_pct": percent(20, 65, load),
        "dram_active_pct": percent(20, 55, load),
        "pcie_tx_bytes_per_s": (0.3 * over_pcie * scattered(0.1, 0.6)).round(),
        "pcie_rx_bytes_per_s": (over_pcie * scattered(0.1, 0.6)).round(),
        "core_voltage_mv": ((720 + 230 * load) * scattered(0.02, 0.005)).round(),
    }
    if power.shape[1] > 1:
        added["nvlink_bytes_per_s"] = (10 ** rng.uniform(9.7, 11) * load * scattered(0.02, 0.2)).round()
    return added


def _lagged(values: np.ndarray, times: np.ndarray) -> np.ndarray:
    lagged = np.nan_to_num(values)
    for row, kept in enumerate(np.exp(-np.diff(times) / MEMORY_LAG_S), 1):
        lagged[row] += kept * (lagged[row - 1] - lagged[row])
    return lagged
