"""Any number of files as one stream of telemetry in time order."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from gpuvigil.collectors.recordings.assemble import assemble
from gpuvigil.collectors.recordings.ordering import Item, SortedByTime
from gpuvigil.collectors.recordings.parse import FileParser
from gpuvigil.collectors.recordings.rows import ReadOptions, Row
from gpuvigil.collectors.recordings.text import read_lines
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import Telemetry

_SUFFIXES = {".csv", ".tsv", ".txt", ".log", ".json", ".jsonl", ".gz", ".bz2", ".xz", ".zst", ".zip"}
_PROGRESS_ROWS = 4096

Advance = Callable[[int], None]


def _unwatched(_: int) -> None:
    pass


class Recording:
    """Reads all of its files at once, so that a bad one is refused before anything is published."""

    def __init__(self, paths: Sequence[Path], options: ReadOptions, advance_bytes: Advance = _unwatched) -> None:
        self._options = options
        self._cluster = options.cluster or _stem(paths[0])
        self._items = SortedByTime(self._parse(paths, advance_bytes))
        self.rows = self._items.count

    def records(self, advance_rows: Advance = _unwatched) -> Iterator[Telemetry]:
        return assemble(self._decode(advance_rows), self._cluster)

    def _parse(self, paths: Sequence[Path], advance: Advance) -> Iterator[Item]:
        stems = Counter(map(_stem, set(paths)))
        for path in paths:
            # node1/gpu.csv and node2/gpu.csv are two nodes.
            name = _stem(path) if stems[_stem(path)] == 1 else f"{path.absolute().parent.name}/{_stem(path)}"
            parser = FileParser(path, self._options, self._options.node or name[:255])
            try:
                yield from parser.parse(read_lines(path, advance))
            except InputError as error:
                raise InputError(f"Cannot read {path}: {error}") from None

    def _decode(self, advance: Advance) -> Iterator[Row | Telemetry]:
        for count, item in enumerate(self._items, 1):
            if count % _PROGRESS_ROWS == 0:
                advance(_PROGRESS_ROWS)
            if len(item) == len(Row._fields):
                yield Row._make(item)
            else:
                record = Telemetry.model_validate_json(item[1])
                yield (record.model_copy(update={"cluster": self._cluster}) if self._options.cluster else record)


def _stem(path: Path) -> str:
    while path.suffix.lower() in _SUFFIXES:
        path = path.with_suffix("")
    return path.name.encode(errors="replace").decode() or "recording"
