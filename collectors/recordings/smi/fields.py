"""nvidia-smi's values and their units, by the names of `--query-gpu`. Its other outputs are mapped onto these."""

import re
from collections.abc import Callable, Mapping
from operator import add
from typing import NamedTuple

from gpuvigil.collectors.dcgm import fields as dcgm
from gpuvigil.collectors.recordings.cells import BadLineError, normalize_name, read_quantity
from gpuvigil.collectors.rows import MEMORY_FREE
from gpuvigil.schemas.metrics import METRICS, ClockEvent, is_blank_marker
from gpuvigil.schemas.units import GIB, MIB

Units = Mapping[str, float]

_BYTES = {"": MIB, "mib": MIB, "mb": MIB, "gib": GIB, "gb": GIB, "kib": 1024, "b": 1, "bytes": 1}
_BYTES |= {"megabytes": 10**6}
_WATTS = {"": 1, "w": 1, "watt": 1, "watts": 1, "mw": 1e-3}
_MEGAHERTZ = {"": 1, "mhz": 1, "ghz": 1000}
_PERCENT = {"": 1, "%": 1, "percent": 1, "percentage": 1, "pct": 1, "ratio": 100}
_CELSIUS = {"": 1, "c": 1, "°c": 1, "degc": 1, "celsius": 1}
_TRAFFIC = {"": MIB, "kb/s": 1024, "mb/s": MIB}
_JOULES = {"": 1, "j": 1, "joules": 1, "mj": 1e-3, "kj": 1000, "wh": 3600, "kwh": 3.6e6}
_COUNT = {"": 1, "x": 1}

RECOVERIES = {"none": 0, "reset": 1, "gpureset": 1, "reboot": 2, "nodereboot": 2, "drainp2p": 3, "drainandreset": 4}
_NO_FABRIC_STATUS = {"", "na", "notsupported", "gpuislost", "gpurequiresreset", "insufficientpermissions"}
# As loggers spell them, from NVML's constants or nvidia-smi's fields.
_REASON_NAMES = {
    "idle": ClockEvent.IDLE,
    "app(lications?)?clock": ClockEvent.APPLICATION_CLOCKS,
    "powercap": ClockEvent.POWER_CAP,
    "hwslowdown": ClockEvent.HARDWARE_SLOWDOWN,
    "syncboost": ClockEvent.SYNC_BOOST,
    "swthermal": ClockEvent.SOFTWARE_THERMAL,
    "hwthermal": ClockEvent.HARDWARE_THERMAL,
    "powerbrake": ClockEvent.POWER_BRAKE,
}
_ECC_PLACES = (
    *("total", "device_memory", "dram", "register_file", "l1_cache", "l2_cache", "texture_memory", "cbu"),
    *("sram", "sram.parity", "sram.secded"),
)
_FABRIC_STATES = {"completed": 1, "inprogress": 0, "notstarted": 0, "healthy": 1, "unhealthy": 0}


def _keep_first(first: float, _: float) -> float:
    return first


def _bitwise_or(first: float, second: float) -> float:
    return int(min(first, 2**32)) | int(min(second, 2**32))


def _succeeded(word: str) -> float | None:
    return None if word in _NO_FABRIC_STATUS else float(word == "success")


def _named_reasons(text: str) -> float | None:
    return sum(bit for name, bit in _REASON_NAMES.items() if re.search(name, text)) or None


def _link_number(text: str) -> float | None:
    return float(match[1]) if (match := re.fullmatch("(?:gen|x)([0-9]{1,2})", text)) else None


class Field(NamedTuple):
    metric: str
    units: Units = _COUNT
    whole: bool = True
    # How to combine two fields that give the same metric.
    combine: Callable[[float, float], float] = _keep_first
    words: Callable[[str], float | None] | None = None
    # A site's own metric is taken as it is written, whatever unit follows the number.
    any_unit: bool = False
    # The metric's value when the cell says yes, or is above zero.
    flag: int = 0
    # Reads a cell that is no number, for a metric that loggers also spell out.
    spelled: Callable[[str], float | None] | None = None
    # DCGM writes certain large numbers for "no value".
    has_blank_markers: bool = False

    def read(self, cell: str, unit: str = "", *, decimal_comma: bool = False) -> float | None:
        if self.words:
            return None if cell.startswith("[") else self.words(normalize_name(cell))
        try:
            quantity = read_quantity(cell, whole=self.whole, decimal_comma=decimal_comma)
        except BadLineError:
            if self.spelled:
                return self.spelled(normalize_name(cell))
            raise
        if not quantity or (self.has_blank_markers and is_blank_marker(quantity[0])):
            return None
        if self.flag:
            return self.flag * float(quantity[0] > 0)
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


def _reason(name: str, bit: int = 0) -> dict[str, Field]:
    field = Field("clock_event_reasons", combine=_bitwise_or, flag=int(bit), spelled=None if bit else _named_reasons)
    return _spellings(field, f"clocks_event_reasons.{name}", f"clocks_throttle_reasons.{name}")


def _ecc(kind: str, span: str, metric: str) -> dict[str, Field]:
    """Fields for ECC counts. A query's locations overlap, so the largest counts. A report's locations add up."""
    places = (f"ecc.errors.{kind}.{span}.{place}" for place in _ECC_PLACES)
    return _spellings(Field(metric, combine=max), *places) | _spellings(Field(metric, combine=add), f"part of {metric}")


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
    **_spellings(Field("max_sm_clock_mhz", _MEGAHERTZ), "clocks.max.sm", "clocks.max.graphics", "clocks.max.gr"),
    **_spellings(Field("memory_clock_mhz", _MEGAHERTZ), "clocks.current.memory", "clocks.mem"),
    **_spellings(Field("fan_pct", _PERCENT), "fan.speed"),
    **_ecc("corrected", "volatile", "ecc_corrected_total"),
    **_ecc("uncorrected", "volatile", "ecc_uncorrected_total"),
    **_ecc("corrected", "aggregate", "ecc_corrected_lifetime_total"),
    **_ecc("uncorrected", "aggregate", "ecc_uncorrected_lifetime_total"),
    **_spellings(Field("sram_threshold_exceeded"), "ecc.errors.uncorrected.aggregate.sram.thresholdExceeded"),
    **_spellings(
        Field("retired_pages", combine=add),
        "retired_pages.single_bit_ecc.count",
        "retired_pages.sbe",
        "retired_pages.double_bit.count",
        "retired_pages.dbe",
    ),
    **_spellings(Field("retirement_pending", combine=max, flag=1), "retired_pages.pending"),
    **_spellings(Field("remapped_rows_corrected_total"), "remapped_rows.correctable"),
    **_spellings(Field("remapped_rows_uncorrected_total"), "remapped_rows.uncorrectable"),
    **_spellings(Field("remap_pending"), "remapped_rows.pending"),
    **_spellings(Field("remap_failed"), "remapped_rows.failure"),
    **_spellings(
        Field("pcie_link_generation", spelled=_link_number), "pcie.link.gen.current", "pcie.link.gen.gpucurrent"
    ),
    **_spellings(Field("pcie_link_width", spelled=_link_number), "pcie.link.width.current"),
    **_spellings(Field("pcie_tx_bytes_per_s", _TRAFFIC), "pcie.tx"),
    **_spellings(Field("pcie_rx_bytes_per_s", _TRAFFIC), "pcie.rx"),
    **_spellings(Field("recovery_action", words=RECOVERIES.get, combine=max), "gpu_recovery_action"),
    **_spellings(Field("recovery_action", combine=max, flag=RECOVERIES["reset"]), "reset_status.reset_required"),
    **_spellings(
        Field("recovery_action", combine=max, flag=RECOVERIES["drainandreset"]),
        "reset_status.drain_and_reset_recommended",
    ),
    **_spellings(Field("fabric_ready", combine=min, words=_FABRIC_STATES.get), "fabric.state", "fabric.health.summary"),
    **_spellings(Field("fabric_ready", combine=min, words=_succeeded), "fabric.status"),
    **_reason("active"),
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
    "j": _JOULES,
    "mhz": _MEGAHERTZ,
    "pct": _PERCENT,
    "c": _CELSIUS,
}
_SPELLED = {field.metric: field.spelled for field in _QUERIED.values() if field.spelled}
# A column may also have gpuvigil's own name for any metric.
FIELDS = _QUERIED | {
    normalize_name(name): Field(
        name, _UNITS_BY_SUFFIX.get(name.rpartition("_")[2], _COUNT), whole=False, spelled=_SPELLED.get(name)
    )
    for name in METRICS
}
# Or DCGM's name, as in a pivoted export. Xids are no readings, and come only from the long form.
FIELDS |= {
    normalize_name(name): Field(field.metric, {"": field.scale}, whole=False, has_blank_markers=True)
    for name, field in dcgm.FIELDS.items()
    if "XID" not in name
}

LABELS = {
    "uuid": ("uuid", "gpuuuid", "uuidgpu", "deviceuuid"),
    "pci": ("pcibusid", "gpubusid", "busid", "gpupcibusid", "pciaddress"),
    "model": ("gpumodel", "name", "gpuname", "model", "modelgpu", "namegpu", "gputype", "productname", "devicename"),
    "driver_version": ("driverversion",),
    "job": ("job", "jobid", "slurmjobid", "pod"),
}


def field_named(name: str) -> Field:
    return FIELDS[normalize_name(name)]
