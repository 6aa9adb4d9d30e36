"""The per-GPU metrics that gpuvigil knows. Each name carries its unit."""

from enum import Enum, IntFlag, auto
from typing import NamedTuple

MIB = 2**20
GIB = 2**30

# The first and last of DCGM's 32-bit markers for "no value". They lie within the range of real counters.
FIRST_BLANK, LAST_BLANK = 0x7FFFFFF0, 0x7FFFFFFF

# The Xids that collectors treat specially.
FELL_OFF_THE_BUS, RECOVERY_ASKED = 79, 154


class Shape(Enum):
    SERIES = auto()  # every sample counts
    LEVEL = auto()  # changes rarely, or is an average already: the latest value counts
    COUNTER = auto()  # only its growth counts


class Metric(NamedTuple):
    """A reading outside `low` to `high` is a sentinel or a glitch, and is treated as missing."""

    shape: Shape
    low: float
    high: float
    meaning: str


def _percent(meaning: str, high: float = 100) -> Metric:
    return Metric(Shape.SERIES, 0, high, meaning)


def _celsius(shape: Shape, meaning: str) -> Metric:
    # Boards without the sensor report 0.
    return Metric(shape, 1, 150, meaning)


def _activity(meaning: str) -> Metric:
    return Metric(Shape.LEVEL, 0, 100, meaning)


def _traffic(meaning: str) -> Metric:
    return Metric(Shape.LEVEL, 0, 2**46, meaning)


def _counter(meaning: str) -> Metric:
    return Metric(Shape.COUNTER, 0, 2**46, meaning)


METRICS = {
    "utilization_pct": _percent("Share of time in which any kernel ran"),
    "memory_utilization_pct": _percent("Share of time in which memory was read or written"),
    "sm_active_pct": _activity("Share of time in which an SM had work, over all SMs"),
    "sm_occupancy_pct": _activity("Warps resident, as a share of the most possible"),
    "tensor_active_pct": _activity("Share of time in which the tensor cores worked"),
    "dram_active_pct": _activity("Share of the memory bandwidth in use"),
    "memory_used_bytes": Metric(Shape.SERIES, 0, 2**42, "Memory allocated"),
    "memory_total_bytes": Metric(Shape.LEVEL, 1, 2**42, "Memory that can be allocated"),
    "temperature_c": _celsius(Shape.SERIES, "Core temperature"),
    "memory_temperature_c": _celsius(Shape.SERIES, "Memory temperature"),
    "temperature_margin_c": Metric(Shape.SERIES, -50, 150, "Headroom to the operating limit (Ada and later)"),
    "slowdown_margin_c": Metric(Shape.LEVEL, -50, 50, "The headroom at which hardware slows the clock"),
    "max_operating_temperature_c": _celsius(Shape.LEVEL, "The core's operating limit"),
    "slowdown_temperature_c": _celsius(Shape.LEVEL, "Where hardware slows the clock"),
    "shutdown_temperature_c": _celsius(Shape.LEVEL, "Where the GPU shuts down"),
    "max_memory_temperature_c": _celsius(Shape.LEVEL, "The memory's operating limit"),
    "power_w": Metric(Shape.SERIES, 0.1, 5000, "Power drawn"),
    "power_limit_w": Metric(Shape.LEVEL, 1, 5000, "The power limit in force"),
    "default_power_limit_w": Metric(Shape.LEVEL, 1, 5000, "The board's default power limit"),
    "energy_j": _counter("Energy used since the driver loaded"),
    "sm_clock_mhz": Metric(Shape.SERIES, 1, 10_000, "Core clock"),
    "max_sm_clock_mhz": Metric(Shape.LEVEL, 1, 10_000, "Highest core clock"),
    "memory_clock_mhz": Metric(Shape.LEVEL, 1, 50_000, "Memory clock"),
    "clock_event_reasons": Metric(Shape.SERIES, 0, 2**24, "NVML's bit mask of why the clock is held down"),
    "fan_pct": _percent("Fan speed", high=200),
    "ecc_corrected_total": _counter("Corrected memory errors since the driver loaded"),
    "ecc_uncorrected_total": _counter("Uncorrectable memory errors since the driver loaded"),
    "ecc_corrected_lifetime_total": _counter("Corrected memory errors in the GPU's life"),
    "ecc_uncorrected_lifetime_total": _counter("Uncorrectable memory errors in the GPU's life"),
    "remapped_rows_corrected_total": _counter("Memory rows remapped after corrected errors"),
    "remapped_rows_uncorrected_total": _counter("Memory rows remapped after uncorrectable errors"),
    "remap_pending": Metric(Shape.LEVEL, 0, 1, "1 while a row remap waits for a GPU reset"),
    "remap_failed": Metric(Shape.LEVEL, 0, 1, "1 once a row remap has failed"),
    "retired_pages": Metric(Shape.LEVEL, 0, 2**16, "Memory pages retired for any cause (before Ampere)"),
    "retirement_pending": Metric(Shape.LEVEL, 0, 1, "1 while a page's retirement waits for a GPU reset"),
    "sram_threshold_exceeded": Metric(Shape.LEVEL, 0, 1, "1 once SRAM errors have passed NVIDIA's limit for a return"),
    "pcie_link_generation": Metric(Shape.LEVEL, 1, 16, "The PCIe link's present generation"),
    "pcie_link_width": Metric(Shape.LEVEL, 1, 64, "The PCIe link's present lanes"),
    "pcie_replays_total": _counter("PCIe packets sent again"),
    "pcie_tx_bytes_per_s": _traffic("PCIe traffic from the GPU"),
    "pcie_rx_bytes_per_s": _traffic("PCIe traffic to the GPU"),
    "nvlink_links_up": Metric(Shape.LEVEL, 0, 256, "NVLinks that are up"),
    "nvlink_crc_errors_total": _counter("NVLink packets that arrived damaged, over all links"),
    "nvlink_replays_total": _counter("NVLink packets sent again, over all links"),
    "nvlink_recoveries_total": _counter("NVLink recoveries, over all links"),
    "nvlink_bytes_per_s": _traffic("NVLink traffic, in both directions"),
    "fabric_ready": Metric(Shape.LEVEL, 0, 1, "1 if the GPU has joined its NVSwitch fabric and is healthy there"),
    "recovery_action": Metric(Shape.LEVEL, 0, 255, "NVML's code for the recovery that the driver asks for; 0 is none"),
}


def names_of(shape: Shape) -> tuple[str, ...]:
    return tuple(name for name, metric in METRICS.items() if metric.shape is shape)


def is_plausible(metric: str, value: float) -> bool:
    return METRICS[metric].low <= value <= METRICS[metric].high


def is_blank_marker(value: float) -> bool:
    """Whether DCGM means "no value"."""
    return FIRST_BLANK <= value <= LAST_BLANK or value >= 2**47


class ClockEvent(IntFlag):
    """The bits of `clock_event_reasons`."""

    IDLE = 0x1
    APPLICATION_CLOCKS = 0x2
    POWER_CAP = 0x4
    HARDWARE_SLOWDOWN = 0x8
    SYNC_BOOST = 0x10
    SOFTWARE_THERMAL = 0x20
    HARDWARE_THERMAL = 0x40
    POWER_BRAKE = 0x80
