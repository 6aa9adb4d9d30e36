"""The state that is kept for each GPU from one window to the next: one row of numbers, with named columns.

A column is stored as `owner.name`. Changing either part of that name needs a migration.
"""

import math
from collections.abc import Mapping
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
        self._blank_row = np.array(initial)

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

    def reset(self) -> None:
        blank = self._layout.blank(1)[0]
        for index in self._indices.values():
            self._rows[index] = blank[index]
