"""What all delimited recordings have in common: a header, and a time for each row."""

import csv
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from copy import copy
from typing import Self

from gpuvigil.collectors.recordings.cells import BadLineError
from gpuvigil.collectors.recordings.section import File, Section
from gpuvigil.collectors.recordings.tables.column_names import TIME, Column, column_for, site_columns
from gpuvigil.collectors.recordings.times import in_range
from gpuvigil.collectors.rows import Row, SiteSample
from gpuvigil.schemas.errors import InputError

DELIMITERS = ";\t|,"
MAX_COLUMNS = 1024

_SECONDS = re.compile(r"[0-9]{1,8}([.,][0-9]*)?")
# A first time below this is in elapsed seconds. A spreadsheet's dates are numbers too, but larger.
_FIRST_ELAPSED_S = 10_000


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


class Header:
    def __init__(self, headings: Sequence[str], delimiter: str, file: File, line: str | None = None) -> None:
        self.delimiter, self.line, self.renames = delimiter, line, file.options.renames
        self.headings = list(headings)
        while self.headings and not self.headings[-1]:
            self.headings.pop()
        self.columns = [column_for(heading[:200], file.options.renames) for heading in self.headings[:MAX_COLUMNS]]
        self.site_places = site_columns(self.headings[:MAX_COLUMNS], file.options)
        for place in self.site_places.values():
            # The site has said what this column is, so it is not also read as what it resembles.
            if self.columns[place].guess:
                self.columns[place] = Column("", "")
        self.names = [column.name for column in self.columns]

    def find(self, choices: Iterable[str]) -> int | None:
        return next((self.names.index(name) for name in choices if name in self.names), None)


def check_width(header: Header) -> Header:
    if len(header.headings) > MAX_COLUMNS:
        raise InputError(f"it has {len(header.headings):,} columns, and the most that are read is {MAX_COLUMNS:,}.")
    return header


class Table(Section):
    @staticmethod
    @abstractmethod
    def recognises(header: Header) -> bool: ...

    @abstractmethod
    def read_cells(self, cells: list[str], line: str) -> Sequence[Row | SiteSample]:
        """Returns the line's rows, which are none for a valid line with no readings."""

    @classmethod
    def opened_by(cls, line: str, file: File) -> Self | None:
        delimiter = max(reversed(DELIMITERS), key=line.count)
        headers = [Header(split(line, delimiter), delimiter, file, line)]
        if given := file.options.columns:
            headers += [
                Header(given, delimiter, file) for delimiter in DELIMITERS if len(split(line, delimiter)) == len(given)
            ][:1]
        header = next((header for header in headers if len(header.names) > 1 and cls.recognises(header)), None)
        return cls(file, check_width(header)) if header else None

    def __init__(self, file: File, header: Header) -> None:
        super().__init__(file)
        self._header = header
        self._decimal_comma = header.delimiter != ","
        self._time_column = header.find(TIME)
        may_have_date_column = header.find(TIME) == header.find(["time"])
        self._date_column = header.find(["date"]) if may_have_date_column else None
        self._is_elapsed: bool | None = None

    @property
    def has_times(self) -> bool:
        return self._time_column is not None

    def read(self, line: str) -> Sequence[Row | SiteSample]:
        if line == self._header.line:
            return ()
        cells, expected = split(line, self._header.delimiter), len(self._header.names)
        if not any(cells):
            return ()
        if len(cells) < expected or any(cells[expected:]):
            raise BadLineError(f"it has {len(cells)} columns, not {expected}")
        return self.read_cells(cells, line)

    def _times(self, columns: list[list[str]]) -> list[float]:
        """Raises the same errors as `_time`, and leaves the clock unchanged if it does."""
        assert self._time_column is not None
        texts = columns[self._time_column]
        if self._date_column is not None:
            texts = [
                f"{day.strip()} {text.strip()}" for day, text in zip(columns[self._date_column], texts, strict=True)
            ]
        reader = copy(self._file.clock.times)
        times = list(map(reader.read, map(str.strip, texts)))
        self._file.clock.times = reader
        return times

    def _time(self, cells: list[str]) -> float | None:
        if self._time_column is None:
            return None
        clock, text = self._file.clock, cells[self._time_column]
        if self._date_column is not None:
            text = f"{cells[self._date_column]} {text}"
        if self._is_elapsed is not False and _SECONDS.fullmatch(text):
            seconds = float(text.replace(",", "."))
            if self._is_elapsed or seconds < _FIRST_ELAPSED_S:
                self._is_elapsed = True
                return in_range(clock.start + seconds)
        time, self._is_elapsed = clock.times.read(text), False
        return time
