"""The NVML calls for one GPU. All are read-only, and one that fails costs only its own metrics."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pynvml as nvml

Handle = Any
Values = dict[str, float]

_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_FIELDS = {82: "memory_temperature_c", 194: "slowdown_margin_c"}
_THRESHOLDS = (
    "shutdown_temperature_c",
    "slowdown_temperature_c",
    "max_memory_temperature_c",
    "max_operating_temperature_c",
)
_REMAPPING = ("remapped_rows_corrected_total", "remapped_rows_uncorrected_total", "remap_pending", "remap_failed")
_GONE = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_GPU_NOT_FOUND)


class GpuLostError(Exception):
    pass


def _newest(*calls: Callable[[], Any]) -> Any:
    """The answer of the first call that this driver has."""
    for call in calls[:-1]:
        try:
            return call()
        except nvml.NVMLError as error:
            if error.value in _GONE:
                raise
    return calls[-1]()


def _one(name: str, call: Callable[..., int], *arguments: int, scale: float = 1) -> Callable[[Handle], Values]:
    return lambda handle: {name: call(handle, *arguments) / scale}


def _utilization(handle: Handle) -> Values:
    rates = nvml.nvmlDeviceGetUtilizationRates(handle)
    return {"utilization_pct": rates.gpu, "memory_utilization_pct": rates.memory}


def _memory(handle: Handle) -> Values:
    read = partial(nvml.nvmlDeviceGetMemoryInfo, handle)
    memory = _newest(partial(read, version=nvml.nvmlMemory_v2), read)
    # What the driver reserves can never be allocated, so it is left out of the total.
    return {"memory_used_bytes": memory.used, "memory_total_bytes": memory.used + memory.free}


def _temperature(handle: Handle) -> Values:
    calls = (nvml.nvmlDeviceGetTemperatureV, nvml.nvmlDeviceGetTemperature)
    return {"temperature_c": _newest(*(partial(call, handle, nvml.NVML_TEMPERATURE_GPU) for call in calls))}


def _clock_event_reasons(handle: Handle) -> Values:
    calls = (nvml.nvmlDeviceGetCurrentClocksEventReasons, nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    return {"clock_event_reasons": _newest(*(partial(call, handle) for call in calls))}


def _remapping(handle: Handle) -> Values:
    return dict(zip(_REMAPPING, nvml.nvmlDeviceGetRemappedRows(handle), strict=True))


def _fields(handle: Handle) -> Values:
    # The call succeeds even when entries fail, and a failed entry reads as 0.
    entries = nvml.nvmlDeviceGetFieldValues(handle, list(_FIELDS))
    return {
        name: getattr(entry.value, _VALUE_MEMBERS[entry.valueType])
        for name, entry in zip(_FIELDS.values(), entries, strict=True)
        if entry.nvmlReturn == nvml.NVML_SUCCESS and entry.valueType < len(_VALUE_MEMBERS)
    }


def _readers() -> Iterator[Callable[[Handle], Values]]:
    yield from (_utilization, _memory, _temperature, _clock_event_reasons, _remapping, _fields)
    yield _one("temperature_margin_c", nvml.nvmlDeviceGetMarginTemperature)
    for threshold, name in enumerate(_THRESHOLDS):
        yield _one(name, nvml.nvmlDeviceGetTemperatureThreshold, threshold)
    yield _one("power_w", nvml.nvmlDeviceGetPowerUsage, scale=1000)
    yield _one("power_limit_w", nvml.nvmlDeviceGetEnforcedPowerLimit, scale=1000)
    yield _one("default_power_limit_w", nvml.nvmlDeviceGetPowerManagementDefaultLimit, scale=1000)
    yield _one("energy_j", nvml.nvmlDeviceGetTotalEnergyConsumption, scale=1000)
    yield _one("sm_clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_SM)
    yield _one("max_sm_clock_mhz", nvml.nvmlDeviceGetMaxClockInfo, nvml.NVML_CLOCK_SM)
    yield _one("memory_clock_mhz", nvml.nvmlDeviceGetClockInfo, nvml.NVML_CLOCK_MEM)
    yield _one("fan_pct", nvml.nvmlDeviceGetFanSpeed)
    yield _one("pcie_link_generation", nvml.nvmlDeviceGetCurrPcieLinkGeneration)
    yield _one("pcie_link_width", nvml.nvmlDeviceGetCurrPcieLinkWidth)
    yield _one("pcie_replays_total", nvml.nvmlDeviceGetPcieReplayCounter)
    for errors, name in enumerate(("ecc_corrected_total", "ecc_uncorrected_total")):
        yield _one(name, nvml.nvmlDeviceGetTotalEccErrors, errors, nvml.NVML_VOLATILE_ECC)


_READERS = tuple(_readers())


def open_gpu(index: int) -> Handle:
    try:
        return nvml.nvmlDeviceGetHandleByIndex(index)
    except nvml.NVMLError as error:
        if error.value in (*_GONE, nvml.NVML_ERROR_UNKNOWN):
            raise GpuLostError from error
        raise


def read_identity(handle: Handle) -> dict[str, str]:
    calls: dict[str, Callable[[], str]] = {
        "uuid": lambda: nvml.nvmlDeviceGetUUID(handle),
        "pci": lambda: nvml.nvmlDeviceGetPciInfo(handle).busId,
        "model": lambda: nvml.nvmlDeviceGetName(handle),
    }
    identity = {}
    for name, call in calls.items():
        try:
            identity[name] = call()
        except (nvml.NVMLError, UnicodeError):
            continue
    return identity


def read_metrics(handle: Handle) -> Values:
    values: Values = {}
    unknown_errors = False
    for read in _READERS:
        try:
            values |= read(handle)
        except nvml.NVMLError as error:
            if error.value in _GONE:
                raise GpuLostError from error
            unknown_errors |= error.value == nvml.NVML_ERROR_UNKNOWN
    # A lost GPU often says only "unknown error", but so does one attribute of some sound ones.
    if unknown_errors and values.keys().isdisjoint(("utilization_pct", "temperature_c", "power_w")):
        raise GpuLostError
    return values
