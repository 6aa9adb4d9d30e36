"""Reading a table many lines at a time. A log repeats its cells, so each distinct one is read once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

from gpuvigil.collectors.rows import Sweep

REMEMBERED_CELLS = 1 << 16
# A sweep is put in order as a whole, so it must be over before anything else of its node can begin.
LONGEST_SWEEP_S = 0.5

Value = TypeVar("Value")


class ColumnReader(dict[str, Value], Generic[Value]):
    def __init__(self, place: int, read: Callable[[str], Value]) -> None:
        self._place, self._read = place, read

    def __missing__(self, cell: str) -> Value:
        if len(self) == REMEMBERED_CELLS:
            self.clear()
        self[cell] = value = self._read(cell.strip())
        return value

    def read(self, columns: Sequence[list[str]]) -> list[Value]:
        return list(map(self.__getitem__, columns[self._place]))


def split_into_columns(lines: Sequence[str], delimiter: str, width: int) -> list[list[str]] | None:
    """None unless every line has just that many cells, and none has quotes."""
    text = delimiter.join(lines)
    if '"' in text or {line.count(delimiter) for line in lines} != {width - 1}:
        return None
    cells = text.split(delimiter)
    return [cells[place::width] for place in range(width)]


def sweeps(
    times: list[float],
    nodes: list[str],
    gpus: list[int],
    labels: Mapping[str, list[str | None]],
    values: Mapping[str, list[float | None]],
) -> Iterator[Sweep]:
    starts = [0]
    for row in range(1, len(times)):
        goes_on = gpus[row] > gpus[row - 1] and nodes[row] == nodes[row - 1]
        if not (goes_on and times[row - 1] <= times[row] <= times[starts[-1]] + LONGEST_SWEEP_S):
            starts.append(row)
    for start, end in pairwise([*starts, len(times)]):
        own = slice(start, end)
        own_labels = {name: column[own] for name, column in labels.items()}
        own_values = {name: column[own] for name, column in values.items()}
        yield Sweep(times[start], nodes[start], times[own], gpus[own], own_labels, own_values)
