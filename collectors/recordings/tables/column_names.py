"""What a CSV's column names mean: nvidia-smi's own, those that the user maps, and those that can be guessed."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuvigil.collectors.recordings.cells import normalize_name, unit_in
from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.smi.fields import FIELDS, LABELS, field_named
from gpuvigil.collectors.recordings.tables.value_column import RATIO_OR_PERCENT
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.metrics import METRICS

TIME = ("timestamp", "timeutc", "datetime", "time", "date", "runtime", "relativetime")
NODE = ("node", "hostname", "host", "nodename", "instance")
INDEX = (
    *("indexgpu", "index", "gpu", "gpuindex", "gpuid", "gpuidx", "idgpu", "gpunum", "gpunumber", "gpuno"),
    *("idx", "deviceindex", "deviceid", "device"),
)
IGNORE = "ignore"

_KNOWN = {*FIELDS, *TIME, *NODE, *INDEX, *(name for names in LABELS.values() for name in names), IGNORE}

_MEMORY = "(fb|(fb)?mem(ory)?|vram)"
_TEMPERATURE = "temp(erature)?"
_UTILIZATION = "util(i[sz]ation)?"
_POWER = "(power|pwr)"
_CLOCK = "(clocks?|clk|freq(uency)?)"
_ACTIVE = "activ(e|ity)"
_ERRORS = "(err(or)?s?)?"
_CORE = "(sm|core|graphics|gr)"
# Each is matched without the word "gpu", and may end in a unit.
_GUESSES = {
    "temperature.gpu": f"(core|current)?{_TEMPERATURE}(core)?",
    "temperature.memory": f"({_MEMORY}|hbm){_TEMPERATURE}|{_TEMPERATURE}{_MEMORY}",
    "utilization.gpu": f"(sm)?{_UTILIZATION}",
    "utilization.memory": f"{_MEMORY}{_UTILIZATION}|{_UTILIZATION}{_MEMORY}|{_MEMORY}(controllerload|copyutil)",
    "memory.used": f"{_MEMORY}(used|usage|(?=[mg]i?b))|used{_MEMORY}",
    "memory.total": f"{_MEMORY}total|total{_MEMORY}",
    "memory.free": f"{_MEMORY}free|free{_MEMORY}",
    "power.draw": f"(total)?(board)?{_POWER}(draw|usage|consumption)?|watts?",
    "power.limit": f"(enforced|board)?{_POWER}(limit|cap)",
    "clocks.sm": f"{_CORE}?{_CLOCK}|{_CLOCK}{_CORE}",
    "clocks.mem": f"{_MEMORY}{_CLOCK}|{_CLOCK}{_MEMORY}",
    "clocks.max.sm": f"max{_CORE}?{_CLOCK}|{_CORE}?({_CLOCK}max|max{_CLOCK})",
    "fan.speed": "fan(speed)?",
    "clocks_event_reasons.active": "((clocks?)?throttl(e|ing)|clocks?events?)reasons?(active|(bit)?mask|hex)?",
    "sm_active_pct": f"(prof)?sm{_ACTIVE}",
    "sm_occupancy_pct": "(prof)?smocc(upancy)?",
    "tensor_active_pct": f"(prof)?(pipe)?tensor(cores?|pipe)?{_ACTIVE}",
    "dram_active_pct": f"(prof)?dram{_ACTIVE}",
    "energy_j": "(total)?energy(consumption|consumed|counter|total)?",
    "pcie.link.gen.current": "pcie(link)?gen(eration)?(current)?",
    "pcie.link.width.current": "pcie(link)?width(current)?",
    "ecc.errors.corrected.volatile.total": f"ecc{_ERRORS}(sbe|correct(ed|able))vol(atile)?(total)?",
    "ecc.errors.uncorrected.volatile.total": f"ecc{_ERRORS}(dbe|uncorrect(ed|able))vol(atile)?(total)?",
    "remapped_rows.pending": "(rows?)?remap(ped|ping)?(rows?)?pending",
    "remapped_rows.failure": "(rows?)?remap(ped|ping)?(rows?)?fail(ed|ure)",
    "remapped_rows.correctable": "correct(ed|able)remappedrows",
    "remapped_rows.uncorrectable": "uncorrect(ed|able)remappedrows",
    # A count that does not say it is volatile may be years old.
    "ecc.errors.corrected.aggregate.total": f"ecc{_ERRORS}(sbe|correct(ed|able))(agg(regate)?(total)?|{_ERRORS})",
    "ecc.errors.uncorrected.aggregate.total": f"ecc{_ERRORS}(dbe|uncorrect(ed|able))(agg(regate)?(total)?|{_ERRORS})",
}
_ACTIVITIES = ("sm_active_pct", "sm_occupancy_pct", "tensor_active_pct", "dram_active_pct")
_WITH_UNIT = {name: re.compile(f"(?:{stem})(?P<unit>[a-z]*)") for name, stem in _GUESSES.items()}
_MORE_TIMES = re.compile(r"(utc|iso|unix|wall|local|elapsed)?(time(stamp)?|ts?|epoch|elapsed)(utc|iso|unix|m?s|secs?)?")


class Column(NamedTuple):
    name: str  # normalized
    unit: str
    guess: str | None = None  # the field that it was guessed to be, as the user would write it

    def described(self, heading: str) -> str:
        """The guess, with any unit that was assumed."""
        is_in_mib = not self.unit and (self.guess or "").startswith("memory")
        unit = " in MiB" if is_in_mib else f" ({self.unit})" if self.unit == RATIO_OR_PERCENT else ""
        return f"{heading} as {self.guess}{unit}"


def column_for(heading: str, renames: Mapping[str, str]) -> Column:
    name, unit = normalize_name(heading), unit_in(heading)
    if target := next((target for source, target in renames.items() if normalize_name(source) == name), None):
        target_name = normalize_name(target)
        # An unknown unit in the heading is ignored, since the user has said what the column is.
        return Column(
            target_name,
            unit_in(target) or (unit if target_name in FIELDS and unit in FIELDS[target_name].units else ""),
        )
    if name in _KNOWN:
        return Column(name, unit)
    if _MORE_TIMES.fullmatch(name):
        return Column("time", unit)
    # "usage" and "load" count only after "gpu", since alone they could be the host's.
    stem = re.sub("^gpu(usage|load)", "util", name).replace("gpu", "")
    for field, pattern in _WITH_UNIT.items():
        if match := pattern.fullmatch(stem):
            stated_unit = unit or match["unit"] or "%" * heading.endswith("%")
            # Energy has no usual unit.
            if {stated_unit, match["unit"]} <= field_named(field).units.keys() and (stated_unit or field != "energy_j"):
                return Column(normalize_name(field), stated_unit or RATIO_OR_PERCENT * (field in _ACTIVITIES), field)
    return Column(name, unit)


def is_known(heading: str, renames: Mapping[str, str]) -> bool:
    return column_for(heading, renames).name in _KNOWN or heading in renames


def site_columns(headings: Sequence[str], options: ReadOptions) -> dict[str, int]:
    """The position of each site metric's column. `--map` goes before its `column`, and that before its name."""
    places = {}
    for name, metric in options.site_metrics.items():
        mapped = [source for source, target in options.renames.items() if _is_heading(target, name)]
        taken = [source for source in options.renames if source not in mapped]
        for wanted in (*mapped, metric.column or name, name):
            found = [
                place
                for place, heading in enumerate(headings)
                if _is_heading(heading, wanted) and not any(_is_heading(heading, source) for source in taken)
            ]
            if found:
                places[name] = found[0]
                break
    return places


def _is_heading(heading: str, wanted: str) -> bool:
    """`Flow` matches `flow [l/min]`, but `Flow (in)` does not match `Flow (out)`."""
    heading = heading[:200]
    return normalize_name(heading) == normalize_name(wanted) and unit_in(wanted) in ("", unit_in(heading))


def check_renames(options: ReadOptions) -> None:
    for target in options.renames.values():
        if any(_is_heading(target, name) for name in options.site_metrics):
            continue
        name = normalize_name(target)
        if name not in _KNOWN:
            names = [*_GUESSES, *METRICS, *options.site_metrics, "timestamp", "index", "node", "job"]
            alike = difflib.get_close_matches(target, names, n=1)
            hint = f"Did you mean {alike[0]}?" if alike else "See docs/sources/recordings.md."
            raise InputError(f"--map names {target}, which is no column that gpuvigil reads. {hint}")
        if name in FIELDS and unit_in(target) not in FIELDS[name].units:
            units = ", ".join(filter(None, FIELDS[name].units))
            raise InputError(f"--map names {target}, but the units of that column are {units}.")
