"""DCGM's names and units: the classic ones, those of DCGM 4.6, and those of dcgm-exporter 4.9."""

from typing import NamedTuple

from gpuvigil.collectors.dcgm import derived
from gpuvigil.collectors.dcgm.xids import XID_TOTAL
from gpuvigil.collectors.rows import MEMORY_FREE, XID_COUNT, XID_GAUGE
from gpuvigil.schemas.metrics import METRICS, Shape
from gpuvigil.schemas.units import MIB

RATIO = 100


class Field(NamedTuple):
    metric: str
    scale: float


def _field(metric: str, **scales: float) -> dict[str, Field]:
    return {_full_name(name): Field(metric, scale) for name, scale in scales.items()}


def _full_name(name: str) -> str:
    prefix = "DCGM_" if name.startswith("EXP_") else "DCGM_FI_" if name.startswith("PROF_") else "DCGM_FI_DEV_"
    return prefix + name


# A field's first name is the one that most versions of the exporter accept.
FIELDS = {
    **_field("utilization_pct", GPU_UTIL=1, GPU_UTIL_RATIO=RATIO),
    **_field("memory_utilization_pct", MEM_COPY_UTIL=1, MEMORY_UTIL_RATIO=RATIO),
    **_field("sm_active_pct", PROF_SM_ACTIVE=RATIO, PROF_SM_UTIL_RATIO=RATIO),
    **_field("sm_occupancy_pct", PROF_SM_OCCUPANCY=RATIO, PROF_SM_OCCUPANCY_RATIO=RATIO),
    **_field("tensor_active_pct", PROF_PIPE_TENSOR_ACTIVE=RATIO, PROF_TENSOR_UTIL_RATIO=RATIO),
    **_field("dram_active_pct", PROF_DRAM_ACTIVE=RATIO, PROF_DRAM_UTIL_RATIO=RATIO),
    **_field("memory_used_bytes", FB_USED=MIB, FB_USED_BYTES=1),
    **_field(MEMORY_FREE, FB_FREE=MIB, FB_FREE_BYTES=1),
    **_field("memory_total_bytes", FB_TOTAL=MIB, FB_CAPACITY_BYTES=1),
    **_field("temperature_c", GPU_TEMP=1, GPU_TEMP_CELSIUS=1),
    **_field("memory_temperature_c", MEMORY_TEMP=1, MEMORY_TEMP_CELSIUS=1),
    **_field("max_operating_temperature_c", GPU_MAX_OP_TEMP=1, GPU_MAX_OP_TEMP_CELSIUS=1),
    **_field("max_memory_temperature_c", MEM_MAX_OP_TEMP=1, MEMORY_MAX_OP_TEMP_CELSIUS=1),
    **_field("slowdown_temperature_c", SLOWDOWN_TEMP=1, GPU_TEMP_SLOWDOWN_CELSIUS=1),
    **_field("shutdown_temperature_c", SHUTDOWN_TEMP=1, GPU_TEMP_SHUTDOWN_CELSIUS=1),
    # Despite its older name, this is the headroom and not a limit.
    **_field("temperature_margin_c", GPU_TEMP_LIMIT=1, GPU_TEMP_MARGIN_CELSIUS=1),
    **_field("power_w", POWER_USAGE=1, BOARD_POWER_WATTS=1),
    **_field("power_limit_w", ENFORCED_POWER_LIMIT=1, BOARD_POWER_LIMIT_ENFORCED_WATTS=1),
    **_field("power_limit_w", POWER_MGMT_LIMIT=1, BOARD_POWER_LIMIT_REQUESTED_WATTS=1),
    **_field("default_power_limit_w", POWER_MGMT_LIMIT_DEF=1, BOARD_POWER_LIMIT_DEFAULT_WATTS=1),
    **_field("energy_j", TOTAL_ENERGY_CONSUMPTION=1e-3, GPU_ENERGY_JOULES_TOTAL=1),
    **_field("sm_clock_mhz", SM_CLOCK=1, SM_CLOCK_HERTZ=1e-6),
    **_field("max_sm_clock_mhz", MAX_SM_CLOCK=1, SM_MAX_CLOCK_HERTZ=1e-6),
    **_field("memory_clock_mhz", MEM_CLOCK=1, MEMORY_CLOCK_HERTZ=1e-6),
    # Some exporters of DCGM 4 refuse the older name.
    **_field("clock_event_reasons", CLOCKS_EVENT_REASONS=1, CLOCK_THROTTLE_REASONS=1),
    **_field("fan_pct", FAN_SPEED=1, FAN_SPEED_RATIO=RATIO),
    **_field("ecc_corrected_total", ECC_SBE_VOL_TOTAL=1),
    **_field("ecc_uncorrected_total", ECC_DBE_VOL_TOTAL=1),
    **_field("ecc_corrected_lifetime_total", ECC_SBE_AGG_TOTAL=1),
    **_field("ecc_uncorrected_lifetime_total", ECC_DBE_AGG_TOTAL=1),
    **_field("sram_threshold_exceeded", THRESHOLD_SRM=1, SRAM_EXCEEDED=1),
    **_field(derived.RETIRED_SBE, RETIRED_SBE=1, PAGE_RETIRED_SBE_TOTAL=1),
    **_field(derived.RETIRED_DBE, RETIRED_DBE=1, PAGE_RETIRED_DBE_TOTAL=1),
    **_field(derived.PAGES_PENDING, RETIRED_PENDING=1, PAGE_RETIRED_PENDING=1),
    **_field("remapped_rows_corrected_total", CORRECTABLE_REMAPPED_ROWS=1, ROW_REMAP_CORRECTABLE_TOTAL=1),
    **_field("remapped_rows_uncorrected_total", UNCORRECTABLE_REMAPPED_ROWS=1, ROW_REMAP_UNCORRECTABLE_TOTAL=1),
    **_field("remap_pending", ROW_REMAP_PENDING=1),
    **_field("remap_failed", ROW_REMAP_FAILURE=1, ROW_REMAP_FAILED=1),
    **_field("pcie_link_generation", PCIE_LINK_GEN=1),
    **_field("pcie_link_width", PCIE_LINK_WIDTH=1),
    **_field("pcie_replays_total", PCIE_REPLAY_COUNTER=1, PCIE_REPLAY_TOTAL=1),
    **_field("pcie_tx_bytes_per_s", PROF_PCIE_TX_BYTES=1),
    **_field("pcie_rx_bytes_per_s", PROF_PCIE_RX_BYTES=1),
    **_field(derived.CRC_FLIT, NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL=1, NVLINK_CRC_FLIT_ERROR_TOTAL=1),
    **_field(derived.CRC_DATA, NVLINK_CRC_DATA_ERROR_COUNT_TOTAL=1, NVLINK_CRC_DATA_ERROR_TOTAL=1),
    **_field(derived.CRC_HOPPER, NVLINK_ERROR_DL_CRC=1, NVLINK_CRC_ERROR_TOTAL=1),
    **_field(derived.CRC_BLACKWELL, NVLINK_COUNT_RX_ERRORS=1, NVLINK_RX_ERROR_TOTAL=1),
    **_field(derived.REPLAYS, NVLINK_REPLAY_ERROR_COUNT_TOTAL=1, NVLINK_REPLAY_ERROR_TOTAL=1),
    **_field(derived.REPLAYS_HOPPER, NVLINK_ERROR_DL_REPLAY=1, NVLINK_REPLAY_TOTAL=1),
    **_field(derived.RECOVERIES, NVLINK_RECOVERY_ERROR_COUNT_TOTAL=1, NVLINK_RECOVERY_ERROR_TOTAL=1),
    **_field(derived.RECOVERIES_HOPPER, NVLINK_ERROR_DL_RECOVERY=1, NVLINK_RECOVERY_TOTAL=1),
    **_field(derived.RECOVERIES_BLACKWELL, NVLINK_COUNT_LINK_RECOVERY_EVENTS=1, NVLINK_RECOVERY_EVENT_TOTAL=1),
    # The classic one is typed a counter, but is a rate, in thousands of KiB a second.
    **_field("nvlink_bytes_per_s", NVLINK_BANDWIDTH_TOTAL=1024 * 1000, NVLINK_THROUGHPUT_TOTAL=1024 * 1000),
    **_field("nvlink_bytes_per_s", NVLINK_THROUGHPUT_BYTES_PER_SECOND=1),
    **_field(derived.FABRIC_STATUS, FABRIC_MANAGER_STATUS=1),
    **_field(derived.FABRIC_HEALTH, FABRIC_HEALTH_SUMMARY=1),
    **_field("recovery_action", GET_GPU_RECOVERY_ACTION=1, GPU_RECOVERY_ACTION=1),
    **_field(XID_GAUGE, XID_ERRORS=1, XID_ERROR=1),
    **_field(XID_COUNT, EXP_XID_ERRORS_COUNT=1),
    **_field(XID_TOTAL, EXP_XID_ERRORS_TOTAL=1),
}

# Under MIG these describe one instance. The other metrics repeat the whole GPU's value for each instance.
PER_INSTANCE_METRICS = {
    "memory_used_bytes",
    MEMORY_FREE,
    "memory_total_bytes",
    "sm_active_pct",
    "sm_occupancy_pct",
    "tensor_active_pct",
    "dram_active_pct",
}


def counters_lines(metric: str) -> list[str]:
    """The lines of dcgm-exporter's counters file that supply this metric, for each of its parts and GPU generations."""
    if metric not in METRICS:
        return []
    first_names: dict[str, str] = {}
    for name, field in FIELDS.items():
        if derived.DERIVED_METRIC.get(field.metric, field.metric) == metric:
            first_names.setdefault(field.metric, name)
    kind = "counter" if METRICS[metric].shape is Shape.COUNTER else "gauge"
    # The file is CSV, so the help must hold no comma.
    return [f"{name}, {kind}, Gives {metric} to gpuvigil." for name in first_names.values()]
