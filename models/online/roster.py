"""Every GPU of a cluster: where it stands, and running averages of its readings. Each keeps one row of an array."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, StoredFloats, ewma, known, only, otherwise
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.features.baselines.hot_spot import ROOM_C
from gpuvigil.models.online.hazard import HOUR_S
from gpuvigil.models.online.inputs import AGE, Traits, Values, traits_of
from gpuvigil.models.online.past import Rows
from gpuvigil.schemas.alerts import Subject
from gpuvigil.schemas.summaries import Summary

# The columns: three times, the remapped rows, and averages of corrected errors and of excess heat.
SINCE, UNTIL, REMAPPED_AT, REMAPPED, QUICK_ERRORS, ERRORS, SLOW_ERRORS, HEAT, SLOW_HEAT = range(9)
_ERRORS, _HEAT = slice(QUICK_ERRORS, SLOW_ERRORS + 1), slice(HEAT, SLOW_HEAT + 1)
_ERRORS_OVER_S, _HEAT_OVER_S = np.array([1, 4, 24]) * HOUR_S, np.array([4, 24]) * HOUR_S
# The rise above the room at which a window counts in full. An idle GPU says little of its cooling.
FULL_RISE_C = 35.0
# The few errors an hour of a sound GPU come by chance, and how they change means nothing.
MANY_ERRORS = 20
_FEATURES = (
    "ecc_corrected_total.rate",
    "temperature_c.mean",
    "temperature_c.expected",
    "remapped_rows_uncorrected_total.latest",
)
# A GPU counts as in service for this long after it was last reported, or for two of its windows.
GRACE_S = HOUR_S


def key_of(node: str, uuid: str | None, index: int | None) -> str:
    return uuid or f"{node}/{index}"


class Seat(NamedTuple):
    node: str
    gpu: int
    uuid: str | None
    pci: str | None
    model: str | None

    @property
    def key(self) -> str:
        return key_of(self.node, self.uuid, self.gpu)

    @property
    def subject(self) -> Subject:
        return Subject(node=self.node, gpu=self.gpu, uuid=self.uuid, pci=self.pci)


class Layout(NamedTuple):
    """What follows from where the GPUs stand, by row."""

    nodes: Rows
    traits: Traits
    rows_of: Mapping[str, list[int]]  # by node


@state
class Roster:
    seats: list[Seat] = stored("seats", factory=list)
    labels: dict[str, dict[str, str]] = stored("labels", factory=dict)  # by node
    table: StoredFloats = stored("table", factory=lambda: np.zeros((0, SLOW_HEAT + 1)))
    logged_since: dict[str, float] = stored("logged_since", factory=dict)  # by key, from repair logs

    def __post_init__(self) -> None:
        self.rows = {seat.key: row for row, seat in enumerate(self.seats)}
        self.forget_layout()

    def forget_layout(self) -> None:
        vars(self).pop("layout", None)

    @cached_property
    def layout(self) -> Layout:
        rows_of, nodes = defaultdict(list), np.zeros(len(self.seats), np.intp)
        for row, seat in enumerate(self.seats):
            rows_of[seat.node].append(row)
        for number, rows in enumerate(rows_of.values()):
            nodes[rows] = number
        traits = Traits.of(
            traits_of(seat.model, seat.gpu, self.logged_since.get(seat.key, since), self.labels.get(seat.node, {}))
            for seat, since in zip(self.seats, self.table[:, SINCE].tolist(), strict=True)
        )
        return Layout(nodes, traits, dict(rows_of))

    def in_service(self, now: float) -> Mask:
        return self.table[:, UNTIL] >= now

    def is_on_its_node(self, row: int) -> bool:
        """Whether its node's latest summary has it. A node that has gone dark keeps the GPUs that it had."""
        return bool(self.table[row, UNTIL] >= self.table[self.layout.rows_of[self.seats[row].node], UNTIL].max())

    def observe(self, summaries: Sequence[Summary], now: float) -> None:
        rows: list[int] = []
        seconds: list[float] = []
        readings: list[list[float | None]] = [[] for _ in _FEATURES]
        for summary in summaries:
            rows += self._seat(summary)
            seconds += [summary.seconds] * len(summary.gpus)
            for name, values in zip(_FEATURES, readings, strict=True):
                values += summary.features.get(name) or [None] * len(summary.gpus)
        if added := len(self.seats) - len(self.table):
            blank = np.full((added, self.table.shape[1]), np.nan)
            blank[:, SINCE] = now
            self.table = np.concatenate([self.table, blank])

        sizes = [len(summary.gpus) for summary in summaries]
        given = np.array([rows, np.repeat(range(len(sizes)), sizes), seconds, *readings], float)
        given = given[:, given[0] >= 0]
        here, nodes = given[:2].astype(np.intp)
        self._average(here, nodes, np.where(np.abs(given[2:]) < 1e12, given[2:], np.nan), now)

    def _average(self, rows: Rows, nodes: Rows, readings: Floats, now: float) -> None:
        span_s, rate, temperature, expected, remapped = readings
        own = self.table[rows]
        own[:, UNTIL] = now + np.clip(otherwise(2 * span_s, 0), GRACE_S, 12 * HOUR_S)
        own[remapped > own[:, REMAPPED], REMAPPED_AT] = now
        own[:, REMAPPED] = otherwise(remapped, own[:, REMAPPED])
        errors = np.maximum(rate, 0) * HOUR_S
        own[:, _ERRORS] = _moved(own[:, _ERRORS], errors, span_s, _ERRORS_OVER_S)
        # Poor cooling multiplies the rise above the room. What a whole node shares comes from its room or its job.
        excess_c, rise_c = temperature - expected, np.maximum(expected - ROOM_C, 1)
        heat = np.clip((excess_c - _node_medians(excess_c, nodes)) / rise_c, -0.3, 1.5)
        loaded_s = span_s * np.minimum(rise_c / FULL_RISE_C, 1) ** 2
        own[:, _HEAT] = _moved(own[:, _HEAT], heat, loaded_s, _HEAT_OVER_S)
        self.table[rows] = own

    def values(self, now: float) -> Values:
        column, since = self.table.T, self.table[:, SINCE].copy()
        for key, logged in self.logged_since.items():
            if key in self.rows:
                since[self.rows[key]] = logged
        errors = only(column[ERRORS] >= MANY_ERRORS, column[ERRORS])
        return {
            "errors_per_hour": column[ERRORS],
            "error_surge": column[QUICK_ERRORS] / errors,
            "error_growth": errors / (column[SLOW_ERRORS] + 1),
            "remapped_rows": column[REMAPPED],
            "remapped_s": now - column[REMAPPED_AT],
            "heat_pct": 100 * column[HEAT],
            "warming_pct": 100 * only(column[HEAT] >= 0.1, column[HEAT] - column[SLOW_HEAT]),
            AGE: now - since,
        }

    def keep(self, kept: Mask) -> None:
        self.seats = [seat for seat, stays in zip(self.seats, kept.tolist(), strict=True) if stays]
        self.labels = {seat.node: self.labels[seat.node] for seat in self.seats}
        self.table = self.table[kept]
        self.__post_init__()

    def _seat(self, summary: Summary) -> list[int]:
        """The rows of its GPUs, with -1 for one that has moved away: its old node goes on reporting it as lost."""
        node, rows = summary.node, []
        if self.labels.get(node) != (summary.labels or {}) and summary.gpus:
            self.labels[node] = summary.labels or {}
            self.forget_layout()
        for gpu in summary.gpus:
            seat = node, gpu.index, gpu.uuid, gpu.pci, gpu.model
            row = self.rows.setdefault(key_of(node, gpu.uuid, gpu.index), len(self.seats))
            if row == len(self.seats) or (self.seats[row] != seat and not gpu.status):
                self.seats[row : row + 1] = [Seat(*seat)]
                self.forget_layout()
            rows.append(row if self.seats[row].node == node else -1)
        return rows


def _moved(averages: Floats, latest: Floats, span_s: Floats, over_s: Floats) -> Floats:
    """An average starts at 0, so that one window's reading does not stand for hours."""
    return ewma(otherwise(averages, 0), latest[:, None], -np.expm1(-span_s[:, None] / over_s))


def _node_medians(values: Floats, nodes: Rows) -> Floats:
    """For each GPU, the median of its node, or 0 if fewer than three there have a value. `nodes` is sorted."""
    ordered, counts = values[np.lexsort((values, nodes))], np.bincount(nodes, known(values)).astype(np.intp)[nodes]
    middle = np.searchsorted(nodes, nodes) + np.maximum(counts - 1, 0) // 2
    return np.where(counts >= 3, ordered[middle], 0)
