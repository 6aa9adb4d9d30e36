"""The NVML calls that need no state between reads. Each entry lists its alternatives, newest first."""

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from gpuvigil.collectors.nvml.calls import Caller, Handle, Values, field_values

Read = Callable[[Handle], Values]

_THRESHOLDS = (
    "shutdown_temperature_c",
    "slowdown_temperature_c",
    "max_memory_temperature_c",
    "max_operating_temperature_c",
)
_REMAPPING = ("remapped_rows_corrected_total", "remapped_rows_uncorrected_total", "remap_pending", "remap_failed")
_FABRIC_DONE, _FABRIC_UNHEALTHY = 3, 2
_VGPU_GUEST = 2


def _one(name: str, call: Callable[..., int], *arguments: int, scale: float = 1) -> Read:
    return lambda handle: {name: call(handle, *arguments) / scale}


def _fields(**ids: int) -> Read:
    def read(handle: Handle) -> Values:
        values = zip(ids, field_values(handle, [*ids.values()]), strict=True)
        return {name: value for name, value in values if value is not None}

    return read


def _utilization(handle: Handle) -> Values:
    rates = nvml.nvmlDeviceGetUtilizationRates(handle)
    return {"utilization_pct": rates.gpu, "memory_utilization_pct": rates.memory}


def _memory(version: int | None) -> Read:
    def read(handle: Handle) -> Values:
        memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=version)
        # What the driver reserves can never be allocated, so it is left out of the total.
        return {"memory_used_bytes": memory.used, "memory_total_bytes": memory.used + memory.free}

    return read


def _remapping(handle: Handle) -> Values:
    return dict(zip(_REMAPPING, nvml.nvmlDeviceGetRemappedRows(handle), strict=True))


def _retired_pages(handle: Handle) -> Values:
    causes = range(nvml.NVML_PAGE_RETIREMENT_CAUSE_COUNT)
    return {"retired_pages": sum(len(nvml.nvmlDeviceGetRetiredPages(handle, cause)) for cause in causes)}


def _sram_threshold(handle: Handle) -> Values:
    status = nvml.c_nvmlEccSramErrorStatus_v1_t()
    nvml.nvmlDeviceGetSramEccErrorStatus(handle, ctypes.byref(status))
    return {"sram_threshold_exceeded": float(bool(status.bThresholdExceeded))}


def _fabric(structure: str, call: Callable[[Handle, Any], int]) -> Read:
    def read(handle: Handle) -> Values:
        info = getattr(nvml, structure)()
        call(handle, ctypes.byref(info))
        is_healthy = info.status == nvml.NVML_SUCCESS and getattr(info, "healthSummary", 0) != _FABRIC_UNHEALTHY
        return {"fabric_ready": float(info.state == _FABRIC_DONE and is_healthy)} if info.state else {}

    return read


def pcie_traffic(handle: Handle) -> Values:
    """Each call blocks for 20 ms."""
    names = ("pcie_tx_bytes_per_s", "pcie_rx_bytes_per_s")
    return {name: 1024 * nvml.nvmlDeviceGetPcieThroughput(handle, direction) for direction, name in enumerate(names)}


MEMORY = (_memory(nvml.nvmlMemory_v2), _memory(None))

FAST_READS: tuple[tuple[Read, ...], ...] = (
    (_utilization,),
    MEMORY,
    (
        _one("temperature_c", nvml.nvmlDeviceGetTemperatureV, nvml.NVML_TEMPERATURE_GPU),
        _one("temperature_c", nvml.nvmlDeviceGetTemperature, nvml.NVML_TEMPERATURE_GPU),
    ),
    (
        _one("clock_event_reasons", nvml.nvmlDeviceGetCurrentClocksEventReasons),
        _one("clock_event_reasons", nvml.nvmlDeviceGetCurrentClocksThrottleReasons),
    ),
    (_fields(memory_temperature_c=82),),
    (_one("temperature_margin_c", nvml.nvmlDeviceGetMarginTemperature),),
    (_one("power_w", nvml.nvmlDeviceGetPowerUsage, scale=1000),),
    (_one("energy_j", nvml.nvmlDeviceGetTotalEnergyConsumption, scale=1000),),
    (_one("sm_clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM),),
    (_one("fan_pct", nvml.nvmlDeviceGetFanSpeed),),
    # An idle link slows down, so these must be read at the same time as the utilisation.
    (_one("pcie_link_generation", nvml.nvmlDeviceGetCurrPcieLinkGeneration),),
    (_one("pcie_link_width", nvml.nvmlDeviceGetCurrPcieLinkWidth),),
)

SLOW_READS: tuple[tuple[Read, ...], ...] = (
    *((_one(name, nvml.nvmlDeviceGetTemperatureThreshold, which),) for which, name in enumerate(_THRESHOLDS)),
    (_fields(slowdown_margin_c=194),),
    (_fields(recovery_action=230),),
    (_one("power_limit_w", nvml.nvmlDeviceGetEnforcedPowerLimit, scale=1000),),
    (_one("default_power_limit_w", nvml.nvmlDeviceGetPowerManagementDefaultLimit, scale=1000),),
    (_one("max_sm_clock_mhz", nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM),),
    (_one("memory_clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM),),
    (_one("pcie_replays_total", nvml.nvmlDeviceGetPcieReplayCounter),),
    (_one("ecc_corrected_total", nvml.nvmlDeviceGetTotalEccErrors, 0, nvml.NVML_VOLATILE_ECC),),
    (_one("ecc_uncorrected_total", nvml.nvmlDeviceGetTotalEccErrors, 1, nvml.NVML_VOLATILE_ECC),),
    (_remapping,),
    (
        _fabric("c_nvmlGpuFabricInfo_v3_t", nvml.nvmlDeviceGetGpuFabricInfoV),
        _fabric("c_nvmlGpuFabricInfo_t", nvml.nvmlDeviceGetGpuFabricInfo),
    ),
)

# The GPU's lasting record of its memory errors, which is slow to read and seldom changes.
RARE_READS: tuple[tuple[Read, ...], ...] = (
    (_one("ecc_corrected_lifetime_total", nvml.nvmlDeviceGetTotalEccErrors, 0, nvml.NVML_AGGREGATE_ECC),),
    (_one("ecc_uncorrected_lifetime_total", nvml.nvmlDeviceGetTotalEccErrors, 1, nvml.NVML_AGGREGATE_ECC),),
    (_retired_pages,),
    (_one("retirement_pending", nvml.nvmlDeviceGetRetiredPagesPendingStatus),),
    (_sram_threshold,),
)

_IDENTITY: dict[str, Callable[[Handle], str | bool | None]] = {
    "uuid": nvml.nvmlDeviceGetUUID,
    "pci": lambda handle: nvml.nvmlDeviceGetPciInfo(handle).busId,
    "model": nvml.nvmlDeviceGetName,
    "serial": nvml.nvmlDeviceGetSerial,
    "vbios": nvml.nvmlDeviceGetVbiosVersion,
    "ecc": lambda handle: bool(nvml.nvmlDeviceGetEccMode(handle)[0]),
    "vgpu": lambda handle: nvml.nvmlDeviceGetVirtualizationMode(handle) == _VGPU_GUEST or None,
}


def read_identity(caller: Caller) -> dict[str, str | bool]:
    return {name: value for name, read in _IDENTITY.items() if (value := caller.first_of(read)) not in (None, "")}


def read_all(caller: Caller, entries: tuple[tuple[Read, ...], ...]) -> Values:
    values: Values = {}
    for alternatives in entries:
        values |= caller.first_of(*alternatives) or {}
    return values
