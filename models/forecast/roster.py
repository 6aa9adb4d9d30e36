"""Every GPU of a cluster: its location, and running averages of its readings. Each keeps one row of an array."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Mask, StoredFloats, only, otherwise
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.forecast import averages
from gpuvigil.models.forecast.inputs import AGE, Traits, Values, traits_of
from gpuvigil.models.forecast.past import Rows
from gpuvigil.schemas.alerts import Subject, gpu_key
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.units import HOUR_S

# The table's columns: when a GPU was first seen, until when it counts as in service, and then its averages.
SINCE, UNTIL, AVERAGES = range(3)
# A GPU counts as in service for this long after it was last reported, or for two of its windows.
GRACE_S = HOUR_S


class Slot(NamedTuple):
    node: str
    gpu: int
    uuid: str | None
    pci: str | None
    model: str | None

    @property
    def key(self) -> str:
        return gpu_key(self.node, self.uuid, self.gpu)

    @property
    def subject(self) -> Subject:
        return Subject(node=self.node, gpu=self.gpu, uuid=self.uuid, pci=self.pci)


class Layout(NamedTuple):
    """Values derived from the GPUs' locations, by row."""

    nodes: Rows
    traits: Traits
    rows_of: Mapping[str, list[int]]  # by node


@state
class Roster:
    seats: list[Slot] = stored("seats", factory=list)
    labels: dict[str, dict[str, str]] = stored("labels", factory=dict)  # by node
    table: StoredFloats = stored("table", factory=lambda: np.zeros((0, AVERAGES + averages.WIDTH)))
    retired: dict[str, None] = stored("retired", factory=dict)  # the nodes that have left for good
    logged_since: dict[str, float] = stored("logged_since", factory=dict)  # by key, from repair logs

    def __post_init__(self) -> None:
        self.rows = {seat.key: row for row, seat in enumerate(self.seats)}
        self._changed: set[str] = set()  # the nodes that have a new GPU in this window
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
            [
                traits_of(seat.model, seat.gpu, self.logged_since.get(seat.key, since), self.labels.get(seat.node, {}))
                for seat, since in zip(self.seats, self.table[:, SINCE].tolist(), strict=True)
            ]
        )
        return Layout(nodes, traits, dict(rows_of))

    def in_service(self, now: float) -> Mask:
        return self.table[:, UNTIL] >= now

    def is_on_its_node(self, row: int) -> bool:
        """Whether its node's latest summary has it. A node that has gone dark keeps the GPUs that it had."""
        return bool(self.table[row, UNTIL] >= self.table[self.layout.rows_of[self.seats[row].node], UNTIL].max())

    def was_taken_out(self, key: str) -> bool:
        """Whether it is known to have left its node. Its slot may hold another GPU by now."""
        return key in self.rows and (
            not self.is_on_its_node(self.rows[key]) or self.seats[self.rows[key]].node in self.retired
        )

    def take_out(self, node: str, now: float) -> None:
        if rows := self.layout.rows_of.get(node):
            self.table[rows, UNTIL] = np.minimum(self.table[rows, UNTIL], now - 1)
            self.retired[node] = None

    def observe(self, summaries: Sequence[Summary], now: float) -> None:
        rows: list[int] = []
        seconds: list[float] = []
        readings: list[list[float | None]] = [[] for _ in averages.FEATURES]
        for summary in summaries:
            rows += self._seat(summary)
            seconds += [summary.seconds] * len(summary.gpus)
            for name, values in zip(averages.FEATURES, readings, strict=True):
                values += summary.features.get(name) or [None] * len(summary.gpus)
        if added := len(self.seats) - len(self.table):
            blank = np.full((added, self.table.shape[1]), np.nan)
            blank[:, SINCE] = now
            self.table = np.concatenate([self.table, blank])

        sizes = [len(summary.gpus) for summary in summaries]
        given = np.array([rows, np.repeat(range(len(sizes)), sizes), seconds, *readings], float)
        given = given[:, given[0] >= 0]
        here, nodes = given[:2].astype(np.intp)
        plausible = only(np.abs(given[2:]) < 1e12, given[2:])
        own, span_s = self.table[here], otherwise(plausible[0], 0)
        own[:, UNTIL] = now + np.clip(2 * span_s, GRACE_S, 12 * HOUR_S)
        averages.update(own[:, AVERAGES:], plausible[1:], span_s, nodes, now)
        self.table[here] = own
        if self._changed:
            self._take_out_others(set(rows), now)

    def forget_symptoms(self, keys: Iterable[str]) -> None:
        averages.forget_symptoms(self.table[:, AVERAGES:], [self.rows[key] for key in keys])

    def values(self, now: float) -> Values:
        since = self.table[:, SINCE].copy()
        for key, logged in self.logged_since.items():
            if key in self.rows:
                since[self.rows[key]] = min(logged, since[self.rows[key]])
        return averages.values(self.table[:, AVERAGES:], now) | {AGE: now - since}

    def keep(self, kept: Mask) -> None:
        self.seats = [seat for seat, stays in zip(self.seats, kept.tolist(), strict=True) if stays]
        self.labels = {seat.node: self.labels[seat.node] for seat in self.seats}
        self.retired = {node: None for node in self.retired if node in self.labels}
        self.table = self.table[kept]
        self.__post_init__()

    def _take_out_others(self, reported: set[int], now: float) -> None:
        """A GPU that was replaced leaves service at once."""
        gone = [row for row, seat in enumerate(self.seats) if seat.node in self._changed and row not in reported]
        self.table[gone, UNTIL] = np.minimum(self.table[gone, UNTIL], now - 1)
        self._changed.clear()

    def _seat(self, summary: Summary) -> list[int]:
        """The rows of its GPUs, with -1 for one that has moved away: its old node goes on reporting it as lost."""
        node, rows = summary.node, []
        self.retired.pop(node, None)
        if self.labels.get(node) != (summary.labels or {}) and summary.gpus:
            self.labels[node] = summary.labels or {}
            self.forget_layout()
        for gpu in summary.gpus:
            seat = node, gpu.index, gpu.uuid, gpu.pci, gpu.model
            row = self.rows.setdefault(gpu_key(node, gpu.uuid, gpu.index), len(self.seats))
            if row == len(self.seats) or (
                self.seats[row] != seat and (not gpu.status or (gpu.displaced and self.seats[row].node == node))
            ):
                self.seats[row : row + 1] = [Slot(*seat)]
                self._changed.add(node)
                self.forget_layout()
            rows.append(row if self.seats[row].node == node else -1)
        return rows
