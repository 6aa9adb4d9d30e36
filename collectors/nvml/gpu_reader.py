"""All that is read of one GPU: the quick calls every time, and the slow ones in their turn."""

import time
from typing import Any

import pynvml as nvml

from gpuvigil.collectors.nvml.calls import GONE, Caller, GpuLostError, Values
from gpuvigil.collectors.nvml.gpm import Gpm
from gpuvigil.collectors.nvml.nvlink import NvLinks
from gpuvigil.collectors.nvml.readings import EVERY_TIME, NOW_AND_THEN, pcie_traffic, read_all, read_identity
from gpuvigil.collectors.nvml.tenants import Tenants

# The slow calls run on every tenth read, and with a long interval on each.
SLOW_READS = 10
SLOW_S = 10.5


class GpuReader:
    """Raises `GpuLostError`, and from its constructor `NVMLError` if this process may not open the GPU."""

    def __init__(self, index: int) -> None:
        try:
            self.handle = nvml.nvmlDeviceGetHandleByIndex(index)
        except nvml.NVMLError as error:
            if error.value in (*GONE, nvml.NVML_ERROR_UNKNOWN):
                raise GpuLostError from error
            raise
        self._caller = Caller(self.handle)
        self.identity = read_identity(self._caller)
        self._links, self._activity, self._tenants = NvLinks(), Gpm(), Tenants(self._caller)
        # The GPUs take turns, since the driver serves one call at a time.
        self._reads = index
        self._slow_due_at = 0.0
        self._slow: Values = {}

    def read(self) -> dict[str, Any]:
        """Slow values are repeated until they are read again. Tenants are there only when just read."""
        caller = self._caller
        caller.met_unknown_error = False
        values = read_all(caller, EVERY_TIME)
        # A lost GPU often says only "unknown error", but so does one attribute of some sound ones.
        if caller.met_unknown_error and values.keys().isdisjoint(("utilization_pct", "temperature_c", "power_w")):
            raise GpuLostError
        self._reads += 1
        is_due = self._reads % SLOW_READS == 0 or time.monotonic() >= self._slow_due_at
        tenants = self._read_slowly() if is_due else {}
        return {"metrics": self._slow | values, **tenants}

    def close(self) -> None:
        self._activity.close()
        self._tenants.close()

    def _read_slowly(self) -> dict[str, Any]:
        caller = self._caller
        self._slow_due_at = time.monotonic() + SLOW_S
        processes, instances = self._tenants.read()
        slow = read_all(caller, NOW_AND_THEN) | (caller.first_of(self._activity.read) or {})
        if "pcie_tx_bytes_per_s" not in slow:
            slow |= caller.first_of(pcie_traffic) or {}
        if instances is None:
            # MIG takes the links down on purpose.
            slow |= caller.first_of(self._links.read) or {}
        for name in ("memory_used_bytes", "memory_total_bytes"):
            if instances and all(name in instance for instance in instances):
                slow[name] = sum(instance[name] for instance in instances)
        self._slow = slow
        return {"processes": processes, "instances": instances or []}
