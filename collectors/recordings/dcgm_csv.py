"""DCGM metrics in long form, one value a row, as exported from Prometheus."""

from gpuvigil.collectors.recordings.cells import read_quantity
from gpuvigil.collectors.recordings.rows import MEMORY_FREE, XID_GAUGE, ReadOptions, Row
from gpuvigil.collectors.recordings.table import Header, TableReader
from gpuvigil.schemas.metrics import MIB, is_blank_marker

_METRIC = ("metric", "metricname", "name")

_FIELDS: dict[str, tuple[str, float]] = {
    "GPU_UTIL": ("utilization_pct", 1),
    "MEM_COPY_UTIL": ("memory_utilization_pct", 1),
    "FB_USED": ("memory_used_bytes", MIB),
    "FB_FREE": (MEMORY_FREE, MIB),
    "FB_TOTAL": ("memory_total_bytes", MIB),
    "GPU_TEMP": ("temperature_c", 1),
    "MEMORY_TEMP": ("memory_temperature_c", 1),
    "GPU_MAX_OP_TEMP": ("max_operating_temperature_c", 1),
    "MEM_MAX_OP_TEMP": ("max_memory_temperature_c", 1),
    "SLOWDOWN_TEMP": ("slowdown_temperature_c", 1),
    "SHUTDOWN_TEMP": ("shutdown_temperature_c", 1),
    "POWER_USAGE": ("power_w", 1),
    "ENFORCED_POWER_LIMIT": ("power_limit_w", 1),
    "POWER_MGMT_LIMIT": ("power_limit_w", 1),
    "TOTAL_ENERGY_CONSUMPTION": ("energy_j", 1e-3),
    "SM_CLOCK": ("sm_clock_mhz", 1),
    "MEM_CLOCK": ("memory_clock_mhz", 1),
    "CLOCKS_EVENT_REASONS": ("clock_event_reasons", 1),
    "CLOCK_THROTTLE_REASONS": ("clock_event_reasons", 1),
    "FAN_SPEED": ("fan_pct", 1),
    "ECC_SBE_VOL_TOTAL": ("ecc_corrected_total", 1),
    "ECC_DBE_VOL_TOTAL": ("ecc_uncorrected_total", 1),
    "CORRECTABLE_REMAPPED_ROWS": ("remapped_rows_corrected_total", 1),
    "UNCORRECTABLE_REMAPPED_ROWS": ("remapped_rows_uncorrected_total", 1),
    "ROW_REMAP_PENDING": ("remap_pending", 1),
    "ROW_REMAP_FAILURE": ("remap_failed", 1),
    "PCIE_LINK_GEN": ("pcie_link_generation", 1),
    "PCIE_LINK_WIDTH": ("pcie_link_width", 1),
    "PCIE_REPLAY_COUNTER": ("pcie_replays_total", 1),
    "NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL": ("nvlink_crc_errors_total", 1),
    "NVLINK_RECOVERY_ERROR_COUNT_TOTAL": ("nvlink_recoveries_total", 1),
    "XID_ERRORS": (XID_GAUGE, 1),
}


class DcgmCsv(TableReader):
    # A `job` column here is Prometheus's scrape job, not the GPU's.
    LABELS = {
        "uuid": ("uuid",),
        "pci": ("pcibusid",),
        "model": ("modelname",),
        "driver_version": ("driverversion", "dcgmfidriverversion"),
        "job": ("hpcjob", "exportedpod", "pod"),
    }

    @staticmethod
    def recognises(header: Header) -> bool:
        return header.find(_METRIC) is not None and "value" in header.names

    def __init__(self, header: Header, options: ReadOptions, default_node: str) -> None:
        super().__init__(header, options, default_node)
        self._metric_column = header.find(_METRIC) or 0
        self._value_column = header.names.index("value")

    def read(self, line: str) -> Row | None:
        # Most rows of such an export are the host's metrics. A torn or foreign line has too few columns.
        if "DCGM_" not in line.upper() and line.count(self.header.delimiter) >= len(self.header.names) - 1:
            return None
        cells = self._cells(line)
        field = cells and _FIELDS.get(cells[self._metric_column].upper().removeprefix("DCGM_FI_DEV_"))
        if not cells or not field:
            return None
        metric, scale = field
        quantity = read_quantity(
            cells[self._value_column], whole=metric != "power_w", decimal_comma=self._decimal_comma
        )
        usable = quantity and not is_blank_marker(quantity[0])
        row = self._row(cells, {metric: quantity[0] * scale} if quantity and usable else {})
        # Where no workload overrides it, Prometheus fills `pod` with the exporter's own.
        if "dcgm-exporter" in row.labels.get("job", ""):
            del row.labels["job"]
        return row
