"""What all delimited recordings have in common: a header, a time, and who a row is about."""

import csv
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar

from gpuvigil.collectors.recordings.cells import read_index, read_label
from gpuvigil.collectors.recordings.rows import BadLineError, ReadOptions, Row
from gpuvigil.collectors.recordings.times import TimeReader
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import MAX_GPUS_PER_NODE, short_pci

DELIMITERS = ",;\t|"

_TIME = ("timestamp", "timeutc", "time", "datetime", "date")
_NODE = ("node", "hostname", "host", "nodename", "instance")
_INDEX = ("index", "gpu", "gpuindex", "gpuid")
_UNIT = re.compile(r"\s*[\[(](.*)[\])]$")


def split(line: str, delimiter: str) -> list[str]:
    # One line at a time, so that a stray quote cannot swallow the rest of the file.
    try:
        cells = (
            next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if '"' in line
            else line.split(delimiter)
        )
    except csv.Error as error:
        raise BadLineError(str(error)) from None
    return [cell.strip() for cell in cells]


def plain_name(name: str) -> str:
    """Without case, unit or punctuation: `Power Draw [W]` is `power.draw`."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", name).lower())


class Header:
    def __init__(self, line: str) -> None:
        self.delimiter = max(DELIMITERS, key=line.count)
        cells = split(line, self.delimiter)
        self.names = [plain_name(cell) for cell in cells]
        self.units = [match[1].lower() if (match := _UNIT.search(cell)) else "" for cell in cells]
        while self.names and not self.names[-1]:
            self.names.pop()

    def find(self, choices: Iterable[str]) -> int | None:
        return next((self.names.index(name) for name in choices if name in self.names), None)


class TableReader(ABC):
    LABELS: ClassVar[Mapping[str, tuple[str, ...]]]

    @staticmethod
    @abstractmethod
    def recognises(header: Header) -> bool: ...

    @abstractmethod
    def read(self, line: str) -> Row | None:
        """None for a line that is sound but holds nothing of use. Raises `BadLineError`."""

    def __init__(self, header: Header, options: ReadOptions, default_node: str) -> None:
        time_column = header.find(_TIME)
        if time_column is None:
            raise InputError("it has no timestamp column. Record again with `timestamp` among the columns.")
        self.header = header
        self._decimal_comma = header.delimiter != ","
        self._times, self._time_column = TimeReader(options), time_column
        self._node, self._node_column = default_node, header.find(_NODE)
        self._index_column = header.find(_INDEX)
        self._label_columns = {
            label: column for label, names in self.LABELS.items() if (column := header.find(names)) is not None
        }
        self._indices: dict[str, dict[str, int]] = {}

    @property
    def tells_gpus_apart(self) -> bool:
        return self._index_column is not None or not self._label_columns.keys().isdisjoint(("uuid", "pci"))

    def _cells(self, line: str) -> list[str] | None:
        cells, expected = split(line, self.header.delimiter), len(self.header.names)
        if not any(cells):
            return None
        if len(cells) < expected or any(cells[expected:]):
            raise BadLineError(f"it has {len(cells)} columns, not {expected}")
        return cells

    def _row(self, cells: list[str], values: dict[str, float]) -> Row:
        time = self._times.read(cells[self._time_column])
        node = self._node if self._node_column is None else read_label(cells[self._node_column]) or self._node
        labels = {name: label for name, column in self._label_columns.items() if (label := read_label(cells[column]))}
        if "pci" in labels:
            labels["pci"] = short_pci(labels["pci"])
        index = self._index_of(node, labels) if self._index_column is None else read_index(cells[self._index_column])
        return Row(time, node, index, labels, values)

    def _index_of(self, node: str, labels: dict[str, str]) -> int:
        identity = labels.get("pci") or labels.get("uuid") or ""
        if not identity and self.tells_gpus_apart:
            raise BadLineError("it does not say which GPU it is about")
        indices = self._indices.setdefault(node, {})
        if identity not in indices and len(indices) == MAX_GPUS_PER_NODE:
            raise too_many_gpus(node)
        return indices.setdefault(identity, len(indices))


def too_many_gpus(node: str) -> InputError:
    return InputError(f"{node} has more than {MAX_GPUS_PER_NODE} GPUs. If these are several nodes, add a host column.")
