"""What a CSV's column names mean: nvidia-smi's own, those that the user maps, and those that can be guessed."""

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuvigil.collectors.recordings.cells import normalize_name, unit_in
from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.smi_fields import FIELDS, LABELS, field_named
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.metrics import METRICS

TIME = ("timestamp", "timeutc", "datetime", "time", "date")
NODE = ("node", "hostname", "host", "nodename", "instance")
INDEX = ("index", "gpu", "gpuindex", "gpuid", "gpuidx", "idx", "deviceid", "device")
IGNORE = "ignore"

_KNOWN = {*FIELDS, *TIME, *NODE, *INDEX, *(name for names in LABELS.values() for name in names), IGNORE}

_MEMORY = "(fb|(fb)?mem(ory)?|vram)"
_TEMPERATURE = "temp(erature)?"
_UTILIZATION = "util(i[sz]ation)?"
_POWER = "(power|pwr)"
_CLOCK = "(clocks?|clk|freq(uency)?)"
_CORE = "(sm|core|graphics|gr)"
# Each is matched without the word "gpu", and may end in a unit.
_GUESSES = {
    "temperature.gpu": f"(core)?{_TEMPERATURE}(core)?",
    "temperature.memory": f"({_MEMORY}|hbm){_TEMPERATURE}|{_TEMPERATURE}{_MEMORY}",
    "utilization.gpu": f"(sm)?{_UTILIZATION}",
    "utilization.memory": f"{_MEMORY}{_UTILIZATION}|{_UTILIZATION}{_MEMORY}",
    "memory.used": f"{_MEMORY}(used|usage|(?=[mg]i?b))|used{_MEMORY}",
    "memory.total": f"{_MEMORY}total|total{_MEMORY}",
    "memory.free": f"{_MEMORY}free|free{_MEMORY}",
    "power.draw": f"{_POWER}(draw|usage|consumption)?|watts?",
    "power.limit": f"{_POWER}(limit|cap)",
    "clocks.sm": f"{_CORE}?{_CLOCK}|{_CLOCK}{_CORE}",
    "clocks.mem": f"{_MEMORY}{_CLOCK}|{_CLOCK}{_MEMORY}",
    "fan.speed": "fan(speed)?",
}
_WITH_UNIT = {name: re.compile(f"(?:{stem})(?P<unit>[a-z]*)") for name, stem in _GUESSES.items()}
_MORE_TIMES = re.compile(r"(utc|iso|unix|wall|local|elapsed)?(time(stamp)?|ts?|epoch|elapsed)(utc|iso|unix|m?s|secs?)?")


class Column(NamedTuple):
    name: str  # normalized
    unit: str
    guess: str | None = None  # the field that it was guessed to be, as the user would write it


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
            if {stated_unit, match["unit"]} <= field_named(field).units.keys():
                return Column(normalize_name(field), stated_unit, field)
    return Column(name, unit)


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
            hint = f"Did you mean {alike[0]}?" if alike else "See docs/recordings.md."
            raise InputError(f"--map names {target}, which is no column that gpuvigil reads. {hint}")
        if name in FIELDS and unit_in(target) not in FIELDS[name].units:
            units = ", ".join(filter(None, FIELDS[name].units))
            raise InputError(f"--map names {target}, but the units of that column are {units}.")
