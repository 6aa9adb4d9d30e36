"""What is remembered of each GPU between windows: one row of numbers, with named columns."""

import math
from collections.abc import Mapping
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask


class Remember(NamedTuple):
    initial: float = math.nan
    width: int = 1


Declaration = Mapping[str, Remember]
Columns = dict[str, tuple[int, int]]
Fields = dict[str, tuple[EllipsisType, int | slice]]


class Layout:
    """Lays the declarations of many owners side by side."""

    def __init__(self, owners: Mapping[str, Declaration]) -> None:
        self.columns: Columns = {}
        self.fields: dict[str, Fields] = {owner: {} for owner in owners}
        initial: list[float] = []
        for owner, declaration in owners.items():
            for name, field in declaration.items():
                start, stop = self.columns[f"{owner}.{name}"] = len(initial), len(initial) + field.width
                self.fields[owner][name] = ..., start if field.width == 1 else slice(start, stop)
                initial += [field.initial] * field.width
        self._blank_row = np.array(initial)

    def blank(self, gpus: int) -> Floats:
        return np.tile(self._blank_row, (gpus, 1))

    def adopt(self, rows: Floats, columns: Columns) -> Floats:
        """Rows stored under another layout, with every column that still applies."""
        adopted = self.blank(len(rows))
        for name, (start, stop) in self.columns.items():
            old_start, old_stop = columns.get(name, (0, 0))
            if old_stop - old_start == stop - start:
                adopted[:, start:stop] = rows[:, old_start:old_stop]
        return adopted


class Memory:
    """One owner's view of the rows of many nodes. A field is `(nodes, gpus)` or `(nodes, gpus, width)`."""

    def __init__(self, layout: Layout, rows: Floats, owner: str) -> None:
        self._layout, self._rows, self._fields = layout, rows, layout.fields[owner]

    def __getitem__(self, name: str) -> Floats:
        return self._rows[self._fields[name]].copy()

    def __setitem__(self, name: str, values: Floats | Mask) -> None:
        self._rows[self._fields[name]] = values

    def forget(self) -> None:
        blank = self._layout.blank(1)[0]
        for field in self._fields.values():
            self._rows[field] = blank[field]
