"""Logs of `nvidia-smi --query-gpu=... --format=csv`."""

from typing import NamedTuple

from gpuvigil.collectors.recordings.cells import read_quantity
from gpuvigil.collectors.recordings.rows import MEMORY_FREE, BadLineError, ReadOptions, Row
from gpuvigil.collectors.recordings.table import Header, TableReader, plain_name
from gpuvigil.schemas.metrics import GIB, MIB, ClockEvent

_BYTES = {"": MIB, "mib": MIB, "mb": MIB, "gib": GIB, "gb": GIB, "kib": 1024, "b": 1}
_WATTS = {"": 1, "w": 1, "mw": 1e-3}
_MEGAHERTZ = {"": 1, "mhz": 1, "ghz": 1000}
_PERCENT = {"": 1, "%": 1}
_CELSIUS = {"": 1, "c": 1, "°c": 1}
_COUNT = {"": 1}


class Column(NamedTuple):
    metric: str
    units: dict[str, float] | dict[str, int]
    whole: bool = True


def _spellings(column: Column, *names: str) -> dict[str, Column]:
    return dict.fromkeys(map(plain_name, names), column)


def _reason(name: str, bit: int) -> dict[str, Column]:
    column = Column("clock_event_reasons", {"": int(bit)})
    return _spellings(column, f"clocks_event_reasons.{name}", f"clocks_throttle_reasons.{name}")


# Of two columns for one metric, the one named first here wins.
_COLUMNS: dict[str, Column] = {
    **_spellings(Column("utilization_pct", _PERCENT), "utilization.gpu"),
    **_spellings(Column("memory_utilization_pct", _PERCENT), "utilization.memory"),
    **_spellings(Column("memory_used_bytes", _BYTES), "memory.used"),
    **_spellings(Column("memory_total_bytes", _BYTES), "memory.total"),
    **_spellings(Column(MEMORY_FREE, _BYTES), "memory.free"),
    **_spellings(Column("temperature_c", _CELSIUS), "temperature.gpu"),
    **_spellings(Column("memory_temperature_c", _CELSIUS), "temperature.memory"),
    **_spellings(Column("temperature_margin_c", _CELSIUS), "temperature.gpu.tlimit"),
    **_spellings(Column("power_w", _WATTS, whole=False), "power.draw", "power.draw.average", "power.draw.instant"),
    **_spellings(Column("power_limit_w", _WATTS, whole=False), "enforced.power.limit", "power.limit"),
    **_spellings(Column("default_power_limit_w", _WATTS, whole=False), "power.default_limit"),
    **_spellings(
        Column("sm_clock_mhz", _MEGAHERTZ), "clocks.current.sm", "clocks.sm", "clocks.current.graphics", "clocks.gr"
    ),
    **_spellings(Column("max_sm_clock_mhz", _MEGAHERTZ), "clocks.max.sm"),
    **_spellings(Column("memory_clock_mhz", _MEGAHERTZ), "clocks.current.memory", "clocks.mem"),
    **_spellings(Column("fan_pct", _PERCENT), "fan.speed"),
    **_spellings(
        Column("ecc_corrected_total", _COUNT),
        "ecc.errors.corrected.volatile.total",
        "ecc.errors.corrected.aggregate.total",
    ),
    **_spellings(
        Column("ecc_uncorrected_total", _COUNT),
        "ecc.errors.uncorrected.volatile.total",
        "ecc.errors.uncorrected.aggregate.total",
    ),
    **_spellings(Column("remapped_rows_corrected_total", _COUNT), "remapped_rows.correctable"),
    **_spellings(Column("remapped_rows_uncorrected_total", _COUNT), "remapped_rows.uncorrectable"),
    **_spellings(Column("remap_pending", _COUNT), "remapped_rows.pending"),
    **_spellings(Column("remap_failed", _COUNT), "remapped_rows.failure"),
    **_spellings(Column("pcie_link_generation", _COUNT), "pcie.link.gen.current", "pcie.link.gen.gpucurrent"),
    **_spellings(Column("pcie_link_width", _COUNT), "pcie.link.width.current"),
    **_reason("active", 1),
    **_reason("sw_power_cap", ClockEvent.POWER_CAP),
    **_reason("hw_slowdown", ClockEvent.HARDWARE_SLOWDOWN),
    **_reason("sw_thermal_slowdown", ClockEvent.SOFTWARE_THERMAL),
    **_reason("hw_thermal_slowdown", ClockEvent.HARDWARE_THERMAL),
    **_reason("hw_power_brake_slowdown", ClockEvent.POWER_BRAKE),
}


class SmiCsv(TableReader):
    LABELS = {
        "uuid": ("uuid", "gpuuuid"),
        "pci": ("pcibusid", "gpubusid"),
        "model": ("name", "gpuname"),
        "driver_version": ("driverversion",),
        "job": ("job", "jobid"),
    }

    @staticmethod
    def recognises(header: Header) -> bool:
        return header.find(_COLUMNS) is not None

    def __init__(self, header: Header, options: ReadOptions, default_node: str) -> None:
        super().__init__(header, options, default_node)
        self._columns = [
            (header.names.index(name), column) for name, column in _COLUMNS.items() if name in header.names
        ]

    def read(self, line: str) -> Row | None:
        cells = self._cells(line)
        if not cells:
            return None
        values: dict[str, float] = {}
        for place, (metric, units, whole) in self._columns:
            if quantity := read_quantity(cells[place], whole=whole, decimal_comma=self._decimal_comma):
                number, unit = quantity[0], quantity[1] or self.header.units[place]
                if unit not in units:
                    raise BadLineError(f"{unit[:20]!r} is no unit of {metric}")
                if metric == "clock_event_reasons":
                    values[metric] = int(values.get(metric, 0)) | int(min(number, 2**32)) * int(units[unit])
                else:
                    values.setdefault(metric, number * units[unit])
        row = self._row(cells, values)
        if "GPU is lost" in line:
            row.labels["status"] = "lost"
        return row
