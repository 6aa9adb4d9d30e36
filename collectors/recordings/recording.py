"""Any number of files as one stream of telemetry in time order."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpuvigil.collectors.assemble import assemble
from gpuvigil.collectors.record_builder import RecordBuilder
from gpuvigil.collectors.recordings.column_names import check_renames
from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.ordering import SortedByTime
from gpuvigil.collectors.recordings.parse import FileParser
from gpuvigil.collectors.recordings.section import File
from gpuvigil.collectors.recordings.text import read_lines
from gpuvigil.collectors.rows import Item
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import Telemetry

_SUFFIXES = {".csv", ".tsv", ".txt", ".log", ".json", ".jsonl", ".xml", ".prom", ".gz", ".bz2", ".xz", ".zst", ".zip"}
_PROGRESS_ROWS = 4096

Advance = Callable[[int], None]


def _unwatched(_: int) -> None:
    pass


class Recording:
    """Reads all of its files at once, so that a bad one is refused before anything is published."""

    def __init__(self, paths: Sequence[Path], options: ReadOptions, advance_bytes: Advance = _unwatched) -> None:
        check_renames(options.renames)
        self._options = options
        self._builder = RecordBuilder(options.cluster or _stem(paths[0]), renames_cluster=bool(options.cluster))
        self._items = SortedByTime(self._parse(paths, advance_bytes))
        self.rows = self._items.count

    def records(self, advance_rows: Advance = _unwatched) -> Iterator[Telemetry]:
        return assemble(self._watched(advance_rows), self._builder)

    def _parse(self, paths: Sequence[Path], advance: Advance) -> Iterator[Item]:
        folders = Counter(stem for stem, _ in {(_stem(path), path.absolute().parent) for path in paths})
        latest: dict[str, float] = {}
        for path in paths:
            # node1/gpu.csv and node2/gpu.csv are two nodes, where node1.csv and node1.log are one.
            name = _stem(path) if folders[_stem(path)] == 1 else _text(f"{path.absolute().parent.name}/{_stem(path)}")
            file = File(self._options, self._options.node or name, latest, path.stat().st_mtime if path.exists() else 0)
            try:
                yield from FileParser(path, file).parse(read_lines(path, advance))
            except InputError as error:
                raise InputError(f"Cannot read {path}: {error}") from None

    def _watched(self, advance: Advance) -> Iterator[Item]:
        for count, item in enumerate(self._items, 1):
            if count % _PROGRESS_ROWS == 0:
                advance(_PROGRESS_ROWS)
            yield item


def _stem(path: Path) -> str:
    while path.suffix.lower() in _SUFFIXES:
        path = path.with_suffix("")
    return _text(path.name) or "recording"


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()[:255]
