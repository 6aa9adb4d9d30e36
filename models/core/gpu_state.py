"""The state that is kept for each GPU from one window to the next: one row of numbers, with named columns.

A column is stored as `owner.name`. Changing either part of that name needs a migration.
"""

import math
from collections.abc import Mapping, Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask
from gpuvigil.models.core.snapshot import LostStateError

# Starts the names of the owners that a site adds. Their columns come and go with its config and its packages.
SITE = "site."


class Column(NamedTuple):
    initial: float = math.nan
    width: int = 1


Columns = Mapping[str, Column]
Spans = dict[str, tuple[int, int]]  # by stored name, where a column starts and stops in the row


class Layout:
    """Places the columns of many owners side by side."""

    def __init__(self, owners: Mapping[str, Columns]) -> None:
        self.spans: Spans = {}
        self.indices: dict[str, dict[str, tuple[EllipsisType, int | slice]]] = {owner: {} for owner in owners}
        initial: list[float] = []
        for owner, columns in owners.items():
            for name, column in columns.items():
                start, stop = self.spans[f"{owner}.{name}"] = len(initial), len(initial) + column.width
                self.indices[owner][name] = ..., start if column.width == 1 else slice(start, stop)
                initial += [column.initial] * column.width
        self._blank_row, self._owners = np.array(initial), owners
        self._alone: dict[str, Layout] = {}

    def stacked(self, rows: Floats, owners: Sequence[str]) -> "GpuState":
        """Of owners that lie side by side and have the same columns. Each column gains a first axis of owners."""
        first = owners[0]
        if first not in self._alone:
            self._alone[first] = Layout({first: self._owners[first]})
        layout = self._alone[first]
        start, _ = self.spans[next(iter(layout.spans))]
        columns = rows[..., start : start + len(owners) * len(layout._blank_row)]
        return GpuState(layout, columns.reshape(*rows.shape[:2], len(owners), -1).transpose(2, 0, 1, 3), first)

    def blank(self, gpus: int) -> Floats:
        return np.tile(self._blank_row, (gpus, 1))

    def convert(self, rows: Floats, stored: Spans) -> Floats:
        """Rows that were stored under another layout. Columns that are new get their initial values."""
        converted = self.blank(len(rows))
        for name, (old_start, old_stop) in stored.items():
            start, stop = self.spans.get(name, (0, 0))
            if stop - start == old_stop - old_start:
                converted[:, start:stop] = rows[:, old_start:old_stop]
            elif not name.startswith(SITE):
                raise LostStateError(f"column {name}")
        return converted


class GpuState:
    """One owner's view of the rows of many nodes. A column is `(nodes, gpus)` or `(nodes, gpus, width)`."""

    def __init__(self, layout: Layout, rows: Floats, owner: str) -> None:
        self._layout, self._rows, self._indices = layout, rows, layout.indices[owner]

    def __getitem__(self, name: str) -> Floats:
        return self._rows[self._indices[name]].copy()

    def __setitem__(self, name: str, values: Floats | Mask) -> None:
        self._rows[self._indices[name]] = values

    def reset(self, where: Mask | None = None) -> None:
        """All GPUs, or only some."""
        if where is None or where.any():
            chosen = ... if where is None else np.broadcast_to(where, self._rows.shape[:-1])
            blank = self._layout.blank(1)[0]
            for index in self._indices.values():
                self._rows[index][chosen] = blank[index]
