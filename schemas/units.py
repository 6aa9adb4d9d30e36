"""Units of time and size, and the unit that the ending of a name stands for."""

from typing import NamedTuple

MINUTE_S = 60
HOUR_S = 60 * MINUTE_S
DAY_S = 24 * HOUR_S
WEEK_S = 7 * DAY_S

MB, GB = 10**6, 10**9
MIB, GIB = 2**20, 2**30


class Unit(NamedTuple):
    symbol: str  # as people read it
    size: float = 1  # of one `symbol`, in the unit of the name
    to_base: float = 1  # the factor that gives Prometheus's base unit


# The first ending that fits is used.
UNITS = {
    "_bytes_per_s": Unit("GB/s", GB),
    "_per_s": Unit("a second"),
    "_per_minute": Unit("a minute"),
    "_per_hour": Unit("an hour"),
    "_bytes": Unit("GiB", GIB),
    "_share": Unit("%", 0.01),
    "_pct": Unit("%", to_base=0.01),
    "_mhz": Unit("MHz", to_base=1e6),
    "_c": Unit("°C"),
    "_w": Unit("W"),
    "_h": Unit("h"),
    "_s": Unit("s"),
}


def unit_ending(name: str) -> str:
    return next((ending for ending in UNITS if name.endswith(ending)), "")


def unit_of(name: str) -> Unit:
    return UNITS.get(unit_ending(name), Unit(""))
