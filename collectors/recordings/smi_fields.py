"""nvidia-smi's values and their units, by the names of `--query-gpu`. Its other outputs are mapped onto these."""

from collections.abc import Callable, Mapping
from operator import add
from typing import NamedTuple

from gpuvigil.collectors.recordings.cells import BadLineError, normalize_name, read_quantity
from gpuvigil.collectors.rows import MEMORY_FREE
from gpuvigil.schemas.metrics import GIB, METRICS, MIB, ClockEvent

Units = Mapping[str, float]

_BYTES = {"": MIB, "mib": MIB, "mb": MIB, "gib": GIB, "gb": GIB, "kib": 1024, "b": 1, "bytes": 1}
_WATTS = {"": 1, "w": 1, "watt": 1, "watts": 1, "mw": 1e-3}
_MEGAHERTZ = {"": 1, "mhz": 1, "ghz": 1000}
_PERCENT = {"": 1, "%": 1, "percent": 1, "pct": 1, "ratio": 100}
_CELSIUS = {"": 1, "c": 1, "°c": 1, "degc": 1, "celsius": 1}
_TRAFFIC = {"": MIB, "kb/s": 1024, "mb/s": MIB}
_COUNT = {"": 1, "x": 1}

_RECOVERIES = {"none": 0, "reset": 1, "gpureset": 1, "reboot": 2, "nodereboot": 2, "drainp2p": 3, "drainandreset": 4}
_LOST, _NEEDS_RESET = "gpu is lost", "gpu requires reset"
_FABRIC_STATES = {"completed": 1, "inprogress": 0, "notstarted": 0, "healthy": 1, "unhealthy": 0}


def _keep_first(first: float, _: float) -> float:
    return first


def _bitwise_or(first: float, second: float) -> float:
    return int(min(first, 2**32)) | int(min(second, 2**32))


def _succeeded(word: str) -> float | None:
    return None if word in ("", "na", "notsupported") else float(word == "success")


class Field(NamedTuple):
    metric: str
    units: Units = _COUNT
    whole: bool = True
    # How to combine two fields that give the same metric.
    combine: Callable[[float, float], float] = _keep_first
    words: Callable[[str], float | None] | None = None
    # A site's own metric is taken as it is written, whatever unit follows the number.
    any_unit: bool = False

    def read(self, cell: str, unit: str = "", *, decimal_comma: bool = False) -> float | None:
        if self.words:
            return None if cell.startswith("[") else self.words(normalize_name(cell))
        if not (quantity := read_quantity(cell, whole=self.whole, decimal_comma=decimal_comma)):
            return None
        if self.any_unit:
            return quantity[0]
        unit = quantity[1] or unit
        if unit not in self.units:
            raise BadLineError(f"{unit[:20]!r} is no unit of {self.metric}")
        return quantity[0] * self.units[unit]

    def read_into(self, values: dict[str, float], cell: str, unit: str = "", *, decimal_comma: bool = False) -> None:
        value = self.joined(values.get(self.metric), self.read(cell, unit, decimal_comma=decimal_comma))
        if value is not None:
            values[self.metric] = value

    def joined(self, earlier: float | None, value: float | None) -> float | None:
        return value if earlier is None else earlier if value is None else self.combine(earlier, value)


def _spellings(field: Field, *names: str) -> dict[str, Field]:
    return dict.fromkeys(map(normalize_name, names), field)


def _reason(name: str, bit: int) -> dict[str, Field]:
    field = Field("clock_event_reasons", {"": int(bit)}, combine=_bitwise_or)
    return _spellings(field, f"clocks_event_reasons.{name}", f"clocks_throttle_reasons.{name}")


def _ecc(kind: str) -> dict[str, Field]:
    totals = (f"ecc.errors.{kind}.{span}.total" for span in ("volatile", "aggregate"))
    parts = Field(f"ecc_{kind}_total", combine=add)
    return _spellings(parts._replace(combine=_keep_first), *totals) | _spellings(parts, f"part of ecc {kind}")


# Of two fields for one metric, the one named first here wins.
_QUERIED = {
    **_spellings(Field("utilization_pct", _PERCENT, whole=False), "utilization.gpu"),
    **_spellings(Field("memory_utilization_pct", _PERCENT, whole=False), "utilization.memory"),
    **_spellings(Field("memory_used_bytes", _BYTES), "memory.used"),
    **_spellings(Field("memory_total_bytes", _BYTES), "memory.total"),
    **_spellings(Field(MEMORY_FREE, _BYTES), "memory.free"),
    **_spellings(Field("temperature_c", _CELSIUS, whole=False), "temperature.gpu"),
    **_spellings(Field("memory_temperature_c", _CELSIUS, whole=False), "temperature.memory"),
    **_spellings(Field("temperature_margin_c", _CELSIUS), "temperature.gpu.tlimit"),
    **_spellings(Field("power_w", _WATTS, whole=False), "power.draw", "power.draw.average", "power.draw.instant"),
    **_spellings(Field("power_limit_w", _WATTS, whole=False), "enforced.power.limit", "power.limit"),
    **_spellings(Field("default_power_limit_w", _WATTS, whole=False), "power.default_limit"),
    **_spellings(
        Field("sm_clock_mhz", _MEGAHERTZ), "clocks.current.sm", "clocks.sm", "clocks.current.graphics", "clocks.gr"
    ),
    **_spellings(Field("max_sm_clock_mhz", _MEGAHERTZ), "clocks.max.sm"),
    **_spellings(Field("memory_clock_mhz", _MEGAHERTZ), "clocks.current.memory", "clocks.mem"),
    **_spellings(Field("fan_pct", _PERCENT), "fan.speed"),
    **_ecc("corrected"),
    **_ecc("uncorrected"),
    **_spellings(Field("remapped_rows_corrected_total"), "remapped_rows.correctable"),
    **_spellings(Field("remapped_rows_uncorrected_total"), "remapped_rows.uncorrectable"),
    **_spellings(Field("remap_pending"), "remapped_rows.pending"),
    **_spellings(Field("remap_failed"), "remapped_rows.failure"),
    **_spellings(Field("pcie_link_generation"), "pcie.link.gen.current", "pcie.link.gen.gpucurrent"),
    **_spellings(Field("pcie_link_width"), "pcie.link.width.current"),
    **_spellings(Field("pcie_tx_bytes_per_s", _TRAFFIC), "pcie.tx"),
    **_spellings(Field("pcie_rx_bytes_per_s", _TRAFFIC), "pcie.rx"),
    **_spellings(Field("recovery_action", words=_RECOVERIES.get), "gpu_recovery_action"),
    **_spellings(Field("fabric_ready", combine=min, words=_FABRIC_STATES.get), "fabric.state", "fabric.health.summary"),
    **_spellings(Field("fabric_ready", combine=min, words=_succeeded), "fabric.status"),
    **_reason("active", 1),
    **_reason("gpu_idle", ClockEvent.IDLE),
    **_reason("applications_clocks_setting", ClockEvent.APPLICATION_CLOCKS),
    **_reason("sw_power_cap", ClockEvent.POWER_CAP),
    **_reason("hw_slowdown", ClockEvent.HARDWARE_SLOWDOWN),
    **_reason("sync_boost", ClockEvent.SYNC_BOOST),
    **_reason("sw_thermal_slowdown", ClockEvent.SOFTWARE_THERMAL),
    **_reason("hw_thermal_slowdown", ClockEvent.HARDWARE_THERMAL),
    **_reason("hw_power_brake_slowdown", ClockEvent.POWER_BRAKE),
}

_UNITS_BY_SUFFIX: dict[str, Units] = {
    "bytes": _BYTES | {"": 1},
    "w": _WATTS,
    "mhz": _MEGAHERTZ,
    "pct": _PERCENT,
    "c": _CELSIUS,
}
# A column may also have gpuvigil's own name for any metric.
FIELDS = _QUERIED | {
    normalize_name(name): Field(name, _UNITS_BY_SUFFIX.get(name.rpartition("_")[2], _COUNT), whole=False)
    for name in METRICS
}

LABELS = {
    "uuid": ("uuid", "gpuuuid"),
    "pci": ("pcibusid", "gpubusid", "busid"),
    "model": ("name", "gpuname", "model"),
    "driver_version": ("driverversion",),
    "job": ("job", "jobid", "slurmjobid", "pod"),
}


def field_named(name: str) -> Field:
    return FIELDS[normalize_name(name)]


def mentions_gpu_error(text: str) -> bool:
    return "[" in text and (_LOST in text.lower() or _NEEDS_RESET in text.lower())


def read_gpu_error(text: str, labels: dict[str, str], values: dict[str, float]) -> None:
    """Reads the error text that nvidia-smi prints in place of a faulty GPU's values."""
    lower = text.lower()
    if _LOST in lower:
        labels["status"] = "lost"
    elif _NEEDS_RESET in lower:
        values.setdefault("recovery_action", _RECOVERIES["reset"])
