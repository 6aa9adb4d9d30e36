"""Finds new Xids in DCGM's series, which hold a last code or a count rather than events."""

from collections.abc import Callable
from typing import NamedTuple

from gpuvigil.collectors.rows import XID_COUNT, XID_GAUGE, Row

# Followed by the code. It counts since the exporter started, where `XID_COUNT` counts in a sliding window.
XID_TOTAL = "xid_total:"

_SERIES = (XID_GAUGE, XID_COUNT, XID_TOTAL)


class XidSeries(NamedTuple):
    """What one GPU's Xid series last read."""

    uuid: str | None
    values: dict[str, float]


NodeXids = dict[int, XidSeries]


class XidTracker:
    """A series keeps its value until the exporter restarts, so a GPU's first values are history.

    `load` gives what an earlier run last saw of a node. Values that differ from those are new.
    """

    def __init__(self, load: Callable[[str], NodeXids] | None = None) -> None:
        self.nodes: dict[str, NodeXids] = {}
        self._load = load
        self._other_readings: dict[tuple[str, int], int] = {}

    def new_codes(self, row: Row) -> list[int]:
        if row.node not in self.nodes:
            self.nodes[row.node] = self._load(row.node) if self._load else {}
        gpus, key, uuid = self.nodes[row.node], (row.node, row.gpu), row.labels.get("uuid")
        now = {name: value for name, value in row.values.items() if name.startswith(_SERIES)}
        last = gpus.get(row.gpu)
        is_replaced = last and last.uuid and uuid and last.uuid != uuid
        before = {} if last is None or is_replaced else last.values

        # A series that is absent from a whole scrape has ended. Part of a scrape says nothing about the rest.
        others = len(row.values) - len(now)
        if 2 * others > self._other_readings.get(key, 0):
            gpus[row.gpu], self._other_readings[key] = XidSeries(uuid, now), others
        else:
            gpus[row.gpu] = XidSeries(uuid, before | now)

        if last is None:
            return []
        codes = [_new_code(name, value, before.get(name, 0)) for name, value in now.items()]
        return [code for code in dict.fromkeys(codes) if 0 < code < 2**31]


def _new_code(name: str, value: float, before: float) -> int:
    """0 if nothing new has happened."""
    if name == XID_GAUGE:
        return int(value) if value != before else 0
    has_restarted = name.startswith(XID_TOTAL) and 0 < value < before
    return int(name.partition(":")[2] or 0) if value > before or has_restarted else 0
