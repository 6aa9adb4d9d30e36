"""Reads a table many lines at a time. A log repeats its cells, so each distinct cell is parsed only once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Generic, TypeVar

from gpuvigil.collectors.rows import NodeRows

MAX_CACHED_CELLS = 1 << 16
# A group of rows is sorted as one item, so it must end before the node's next item can begin.
MAX_NODE_ROWS_S = 0.5

Value = TypeVar("Value")


class ColumnReader(dict[str, Value], Generic[Value]):
    def __init__(self, place: int, read: Callable[[str], Value]) -> None:
        self._place, self._read = place, read

    def __missing__(self, cell: str) -> Value:
        if len(self) == MAX_CACHED_CELLS:
            self.clear()
        self[cell] = value = self._read(cell.strip())
        return value

    def read(self, columns: Sequence[list[str]]) -> list[Value]:
        return list(map(self.__getitem__, columns[self._place]))


def split_into_columns(lines: Sequence[str], delimiter: str, width: int) -> list[list[str]] | None:
    """Returns None unless every line has exactly `width` cells and no quotes."""
    text = delimiter.join(lines)
    if '"' in text or {line.count(delimiter) for line in lines} != {width - 1}:
        return None
    cells = text.split(delimiter)
    return [cells[place::width] for place in range(width)]


def group_by_node_and_tick(
    times: list[float],
    nodes: list[str],
    gpus: list[int],
    labels: Mapping[str, list[str | None]],
    values: Mapping[str, list[float | None]],
) -> Iterator[NodeRows]:
    starts = [0]
    for row in range(1, len(times)):
        continues = gpus[row] > gpus[row - 1] and nodes[row] == nodes[row - 1]
        if not (continues and times[row - 1] <= times[row] <= times[starts[-1]] + MAX_NODE_ROWS_S):
            starts.append(row)
    for start, end in pairwise([*starts, len(times)]):
        own = slice(start, end)
        own_labels = {name: column[own] for name, column in labels.items()}
        own_values = {name: column[own] for name, column in values.items()}
        yield NodeRows(times[start], nodes[start], times[own], gpus[own], own_labels, own_values)
