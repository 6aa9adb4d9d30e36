"""One file's lines as rows or whole records, whichever its format holds."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError

from gpuvigil.collectors.recordings.dcgm_csv import DcgmCsv
from gpuvigil.collectors.recordings.ordering import Item
from gpuvigil.collectors.recordings.rows import BadLineError, ReadOptions
from gpuvigil.collectors.recordings.smi_csv import SmiCsv
from gpuvigil.collectors.recordings.table import Header, TableReader
from gpuvigil.collectors.recordings.text import Line
from gpuvigil.schemas.base import first_problem
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import Telemetry, decode_telemetry

log = logging.getLogger(__name__)

_TABLES: tuple[type[TableReader], ...] = (DcgmCsv, SmiCsv)
GIVE_UP_AFTER_LINES = 1000


class FileParser:
    """Yields a `Row` as a plain tuple, and a whole record as its time and its JSON."""

    def __init__(self, path: Path, options: ReadOptions, default_node: str) -> None:
        self._path, self._options, self._default_node = path, options, default_node
        self._table: TableReader | None = None
        self._used = self._skipped = 0
        self._first_skipped = self._first_unreadable = ""

    def parse(self, lines: Iterable[Line]) -> Iterator[Item]:
        for number, line in lines:
            try:
                item = self._read(line)
            except BadLineError as problem:
                self._skip(number, line, problem)
                if not self._used and self._skipped > GIVE_UP_AFTER_LINES:
                    break
            except InputError as error:
                raise InputError(f"line {number}: {error}") from None
            else:
                if item:
                    self._used += 1
                    yield item
        self._conclude()

    def _read(self, line: str) -> Item | None:
        if self._table:
            try:
                row = self._table.read(line)
            except BadLineError:
                # Logs that were restarted or joined repeat their header, not always with the same columns.
                if self._take_as_header(line):
                    return None
                raise
            return tuple(row) if row else None
        if line.lstrip().startswith("{"):
            return _read_json(line)
        if not self._take_as_header(line):
            raise _NoHeaderError("it is no header that gpuvigil knows")
        return None

    def _take_as_header(self, line: str) -> bool:
        with suppress(BadLineError):
            header = Header(line)
            for table in _TABLES:
                if len(header.names) > 1 and table.recognises(header):
                    if not self._table or header.names != self._table.header.names:
                        self._table = table(header, self._options, self._default_node)
                    return True
        return False

    def _skip(self, number: int, line: str, problem: BadLineError) -> None:
        self._skipped += 1
        description = f"line {number} ({problem}): {line[:80]!r}"
        self._first_skipped = self._first_skipped or description
        if not isinstance(problem, _NoHeaderError):
            self._first_unreadable = self._first_unreadable or description

    def _conclude(self) -> None:
        if not self._used:
            raise InputError(self._why_nothing())
        if self._skipped:
            lines = "1 line," if self._skipped == 1 else f"{self._skipped:,} lines, first"
            log.warning("%s: skipped %s %s", self._path, lines, self._first_skipped)
        if self._table and not self._table.tells_gpus_apart:
            log.warning("%s has no index, uuid or pci.bus_id column, so it is read as one GPU.", self._path)

    def _why_nothing(self) -> str:
        if self._first_unreadable:
            return f"no line is usable; see {self._first_unreadable}"
        if self._table:
            return "it has a header but no GPU readings. Check how it was recorded."
        if not self._skipped:
            return "it is empty. Check how it was recorded."
        return (
            "it is in no known format. gpuvigil reads `nvidia-smi --format=csv` with its header, "
            "long-format DCGM CSV, and its own JSON Lines."
        )


class _NoHeaderError(BadLineError):
    pass


def _read_json(line: str) -> Item | None:
    try:
        entry = decode_telemetry(line)
    except ValidationError as error:
        raise BadLineError(first_problem(error)) from None
    return (entry.time.timestamp(), line) if isinstance(entry, Telemetry) else None
