"""Parses one file's lines into rows, log lines or whole records, detecting the format of each."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path

from gpuvigil.collectors.recordings.cells import BadLineError
from gpuvigil.collectors.recordings.dcgm_csv import DcgmCsv
from gpuvigil.collectors.recordings.dmon import Dmon
from gpuvigil.collectors.recordings.json_lines import JsonLines
from gpuvigil.collectors.recordings.kernel_log import KernelLog
from gpuvigil.collectors.recordings.scrapes import Scrapes
from gpuvigil.collectors.recordings.section import File, Section
from gpuvigil.collectors.recordings.smi_csv import SmiCsv
from gpuvigil.collectors.recordings.smi_query import SmiQueryText, SmiQueryXml
from gpuvigil.collectors.recordings.smi_table import SmiTable
from gpuvigil.collectors.recordings.table import Table
from gpuvigil.collectors.recordings.text import Line
from gpuvigil.collectors.rows import NodeRows, Parsed, Row, SiteSample, too_many_gpus
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import MAX_GPUS_PER_NODE

log = logging.getLogger(__name__)

# The most specific formats come first.
FORMATS: tuple[type[Section], ...] = (
    SmiQueryXml,
    SmiQueryText,
    SmiTable,
    Dmon,
    Scrapes,
    KernelLog,
    JsonLines,
    DcgmCsv,
    SmiCsv,
)
GIVE_UP_AFTER_LINES = 5000
OPEN_SECTIONS = 6
BLOCK_LINES = 1024


class _UnknownLineError(BadLineError):
    pass


class FileParser:
    """Keeps earlier sections open, so that a stray line that looks like another format does not affect later lines."""

    def __init__(self, path: Path, file: File) -> None:
        self._path, self._file = path, file
        self._sections: list[Section] = []  # the most recently used comes first
        self._current: Section | None = None
        self._gpus: dict[str, set[int]] = {}
        self._is_usable = False
        self._skipped = 0
        self._first_skipped = self._first_unreadable = ""

    def parse(self, lines: Iterable[Line]) -> Iterator[Parsed]:
        lines = iter(lines)
        while not self._has_given_up and (block := list(islice(lines, BLOCK_LINES))):
            yield from self._parse_block(block) or self._parse_each(block)
        for section in self._sections:
            yield from self._track(section.close())
        self._report()

    @property
    def _has_given_up(self) -> bool:
        return not self._gpus and self._skipped > GIVE_UP_AFTER_LINES

    def _parse_block(self, block: list[Line]) -> Sequence[Parsed]:
        section = self._current
        if not section or section is not self._sections[0]:
            return ()
        return self._track(section.read_block([line for _, line in block]) or ())

    def _parse_each(self, block: list[Line]) -> Iterator[Parsed]:
        for number, line in block:
            try:
                yield from self._track(self._read(line))
            except BadLineError as problem:
                self._skip(number, line, problem)
                if self._has_given_up:
                    return
            except InputError as error:
                raise InputError(f"line {number}: {error}") from None

    def _read(self, line: str) -> Sequence[Parsed]:
        problem = None
        for section in self._candidates(line):
            try:
                return self._move_to_front(section, section.read(line))
            except BadLineError as error:
                problem = problem or error
        # In a CSV, a line with only a time is more likely a truncated row.
        if self._file.clock.read_timestamp_line(line) and not (
            isinstance(self._current, Table) and self._current.has_times
        ):
            return ()
        raise problem or _UnknownLineError("it is in no format that gpuvigil knows")

    def _candidates(self, line: str) -> Iterator[Section]:
        yield from self._sections
        yield from filter(None, (each.opened_by(line, self._file) for each in FORMATS))

    def _move_to_front(self, section: Section, items: Sequence[Parsed]) -> Sequence[Parsed]:
        if section is self._current and section is self._sections[0]:
            return items
        others = [each for each in self._sections if each is not section]
        # Once a new header has yielded a row, lines are no longer tried against the previous header.
        kept = [each for each in others if not items or type(each) is not type(section)][: OPEN_SECTIONS - 1]
        self._sections = [section, *kept]
        self._current = section if items else self._current
        return [*items, *(item for each in others if each not in kept for item in each.close())]

    def _track(self, items: Sequence[Parsed]) -> Sequence[Parsed]:
        for item in items:
            self._is_usable = self._is_usable or _has_data(item)
            gpus = self._gpus.setdefault(item.node, set())
            if isinstance(item, Row):
                self._file.clock.latest[item.node] = item.time
                gpus.add(item.gpu)
            elif isinstance(item, NodeRows):
                self._file.clock.latest[item.node] = item.times[-1]
                gpus.update(item.gpus)
            if len(gpus) > MAX_GPUS_PER_NODE:
                raise too_many_gpus(item.node)
        return items

    def _skip(self, number: int, line: str, problem: BadLineError) -> None:
        self._skipped += 1
        description = f"line {number} ({problem}): {line[:80]!r}"
        self._first_skipped = self._first_skipped or description
        if not isinstance(problem, _UnknownLineError):
            self._first_unreadable = self._first_unreadable or description

    def _report(self) -> None:
        if not self._is_usable:
            raise InputError(self._why_unusable())
        if self._skipped:
            lines = "1 line," if self._skipped == 1 else f"{self._skipped:,} lines, first"
            log.warning("%s: skipped %s %s", self._path, lines, self._first_skipped)
        for note in self._file.notes:
            log.warning("%s %s", self._path, note)

    def _why_unusable(self) -> str:
        if self._gpus:
            return "every reading in it is missing, such as [N/A]. Check how it was recorded."
        if self._first_unreadable:
            return f"no line is usable; see {self._first_unreadable}"
        if self._sections:
            return "it has no GPU readings and no kernel messages. Check how it was recorded."
        if not self._skipped:
            return "it is empty. Check how it was recorded."
        if given := self._file.options.columns:
            return f"no line has the {len(given)} columns of --columns, or those name no metric."
        return (
            "it is in no known format (see docs/recordings.md). "
            "For a CSV with no header pass --columns, and for one with names of its own, --map."
        )


def _has_data(item: Parsed) -> bool:
    if isinstance(item, SiteSample):
        return item.value is not None
    if isinstance(item, NodeRows):
        return bool(item.values)
    return not isinstance(item, Row) or bool(item.values or item.parts or "status" in item.labels)
