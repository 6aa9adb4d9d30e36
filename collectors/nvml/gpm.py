"""Activity counters of Hopper and later, as averages between two samples."""

import math
import time
from contextlib import suppress
from typing import Any

import pynvml as nvml

from gpuvigil.collectors.nvml.calls import Handle, Values

MIB = 2**20
MIN_INTERVAL_S = 0.11

_METRICS = {
    2: ("sm_active_pct", 1),
    3: ("sm_occupancy_pct", 1),
    5: ("tensor_active_pct", 1),
    10: ("dram_active_pct", 1),
    20: ("pcie_tx_bytes_per_s", MIB),
    21: ("pcie_rx_bytes_per_s", MIB),
}


class Gpm:
    """GPU Performance Monitoring (GPM) for a whole GPU, or for one of its MIG instances."""

    def __init__(self, instance: int | None = None) -> None:
        self._instance = instance
        self._samples: list[Any] = []
        self._sampled_at: float | None = None
        self._values: Values = {}

    def read(self, handle: Handle) -> Values:
        if self._sampled_at and time.monotonic() - self._sampled_at < MIN_INTERVAL_S:
            return self._values
        if not self._samples and not nvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        while len(self._samples) < 2:
            self._samples.append(nvml.nvmlGpmSampleAlloc())
        has_earlier, self._sampled_at = self._sampled_at is not None, None
        self._samples.reverse()
        if self._instance is None:
            nvml.nvmlGpmSampleGet(handle, self._samples[1])
        else:
            nvml.nvmlGpmMigSampleGet(handle, self._instance, self._samples[1])
        self._sampled_at = time.monotonic()
        self._values = self._averages() if has_earlier else {}
        return self._values

    def close(self) -> None:
        while self._samples:
            with suppress(nvml.NVMLError):
                nvml.nvmlGpmSampleFree(self._samples.pop())

    def _averages(self) -> Values:
        request = nvml.c_nvmlGpmMetricsGet_t(version=nvml.NVML_GPM_METRICS_GET_VERSION, numMetrics=len(_METRICS))
        request.sample1, request.sample2 = self._samples
        entries = request.metrics[: len(_METRICS)]
        for entry, metric in zip(entries, _METRICS, strict=True):
            entry.metricId = metric
        nvml.nvmlGpmMetricsGet(request)
        return {
            name: round(entry.value * scale, 1)
            for entry, (name, scale) in zip(entries, _METRICS.values(), strict=True)
            if entry.nvmlReturn == nvml.NVML_SUCCESS and math.isfinite(entry.value)
        }
