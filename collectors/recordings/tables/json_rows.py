"""JSON Lines with a user's own names. Each object is read as a row of a CSV, with its keys as the headings."""

import json
from collections.abc import Iterator, Sequence
from typing import Any, Self

from gpuvigil.collectors.recordings.cells import BadLineError
from gpuvigil.collectors.recordings.section import File, Section
from gpuvigil.collectors.recordings.smi.fields import FIELDS
from gpuvigil.collectors.recordings.tables.column_names import column_for, is_known
from gpuvigil.collectors.recordings.tables.smi_csv import SmiCsv
from gpuvigil.collectors.recordings.tables.table import Header, Table, check_width
from gpuvigil.collectors.recordings.tables.wide_csv import WideCsv
from gpuvigil.collectors.rows import Parsed
from gpuvigil.schemas.telemetry import MAX_GPUS_PER_NODE

MAX_LAYOUTS = 256
MAX_DEPTH = 4

# The heading for a GPU's place in a list. Any other name for the index takes precedence over it.
_POSITION = "device"

Flat = dict[tuple[str, ...], Any]


class JsonRows(Section):
    @classmethod
    def opened_by(cls, line: str, file: File) -> Self | None:
        entry, section = _own_object(line), cls(file)
        return section if entry and any(map(section._table_for, section._split_by_gpu(entry))) else None

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._tables: dict[tuple[tuple[str, ...], ...], Table | None] = {}

    def read(self, line: str) -> Sequence[Parsed]:
        if (entry := _own_object(line)) is None:
            raise BadLineError("it is no JSON object")
        items: list[Parsed] = []
        # A logger writes other things between the readings, such as the loss.
        for row in self._split_by_gpu(entry):
            if table := self._table_for(row):
                cells = list(map(_cell, row.values()))
                items += table.read_cells(cells, ",".join(cells))
        return items

    def _split_by_gpu(self, entry: dict[str, Any]) -> list[Flat]:
        """One object may hold all GPUs, as a list of objects or as a list of values for each metric."""
        flat = dict(_flattened(entry))
        lists = {path: each for path, each in flat.items() if isinstance(each, list) and self._is_by_gpu(path, each)}
        shared = {path: value for path, value in flat.items() if path not in lists}
        rows = []
        # One more than the limit, so that too many GPUs are refused and not dropped.
        for place in range(min(max(map(len, lists.values()), default=0), MAX_GPUS_PER_NODE + 1)):
            own: Flat = {}
            for path, values in lists.items():
                value = values[place] if place < len(values) else None
                own.update(_flattened(value) if isinstance(value, dict) else [(path, value)])
            rows.append(shared | {(_POSITION,): place} | own)
        return rows or [shared]

    def _is_by_gpu(self, path: tuple[str, ...], values: list[Any]) -> bool:
        if values and isinstance(values[0], dict):
            return "process" not in path[-1].lower() and any(self._is_metric(key) for key, _ in _flattened(values[0]))
        return self._is_metric(path) and any(isinstance(value, int | float) for value in values)

    def _is_metric(self, path: tuple[str, ...]) -> bool:
        return column_for(self._heading(path), self._file.options.renames).name in FIELDS

    def _heading(self, path: tuple[str, ...]) -> str:
        """A nested value goes by its whole path, or by its own key if only that is known."""
        whole, renames = ".".join(path)[:200], self._file.options.renames
        if len(path) == 1 or is_known(whole, renames):
            return whole
        # Under "gpu0" a key is one GPU's, and under "cpu" it is no GPU's.
        is_plain_group = all(key.lower() in ("gpu", "metrics", "fields", "tags", "data", "labels") for key in path[:-1])
        is_one_gpus = any(key[-1:].isdigit() for key in path[:-1])
        return path[-1] if is_plain_group or (path[-1] in renames and not is_one_gpus) else whole

    def _table_for(self, row: Flat) -> Table | None:
        layout = tuple(row)
        if layout not in self._tables:
            if len(self._tables) == MAX_LAYOUTS:
                self._tables.clear()
            header = Header(list(map(self._heading, layout)), ",", self._file)
            kind = next((each for each in (WideCsv, SmiCsv) if each.recognises(header)), None)
            self._tables[layout] = kind(self._file, check_width(header)) if kind else None
        return self._tables[layout]


def _own_object(line: str) -> dict[str, Any] | None:
    """Parses a line. Returns None if it is no JSON object, or is one of gpuvigil's own records."""
    try:
        entry = json.loads(line) if line.lstrip().startswith("{") else None
    except (ValueError, RecursionError):
        return None
    return None if entry is None or "schema_version" in entry or entry.keys() >= {"gpus", "metrics"} else entry


def _flattened(entry: dict[str, Any], parents: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in entry.items():
        if isinstance(value, dict) and len(parents) < MAX_DEPTH:
            yield from _flattened(value, (*parents, key))
        else:
            yield (*parents, key), value


def _cell(value: Any) -> str:
    if isinstance(value, list):
        return "|".join(_cell(each) for each in value if isinstance(each, str)) or "0" * (not value)
    # JSON can spell half of a surrogate pair, which no record can hold.
    return "" if value is None or isinstance(value, dict) else str(value).strip().encode(errors="replace").decode()
