"""Any number of files as one stream of telemetry in time order."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from gpuvigil.collectors.record_builder import RecordBuilder
from gpuvigil.collectors.recordings.column_names import check_renames
from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.ordering import SortedByTime
from gpuvigil.collectors.recordings.parse import FileParser
from gpuvigil.collectors.recordings.section import File
from gpuvigil.collectors.recordings.text import read_lines
from gpuvigil.collectors.rows import GpuIndices, LogLine, Parsed, Row, SiteSample
from gpuvigil.collectors.site_values import SiteValues, assemble_with_site_values
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import Telemetry

log = logging.getLogger(__name__)

_SUFFIXES = {".csv", ".tsv", ".txt", ".log", ".json", ".jsonl", ".xml", ".prom", ".gz", ".bz2", ".xz", ".zst", ".zip"}
_PROGRESS_ROWS = 4096

Advance = Callable[[int], None]


def _no_progress(_: int) -> None:
    pass


class Recording:
    """Reads all of its files at once, so that a bad one is refused before anything is published."""

    def __init__(self, paths: Sequence[Path], options: ReadOptions, advance_bytes: Advance = _no_progress) -> None:
        check_renames(options)
        self._options = options
        self._builder = RecordBuilder(
            options.cluster or _stem(paths[0]), options.site_metrics, renames_cluster=bool(options.cluster)
        )
        self._gpu_nodes: set[str] = set()
        self._site_nodes: set[str] = set()
        self._items = SortedByTime(self._noting_nodes(self._parse(paths, advance_bytes)))
        self.rows = self._items.count
        if self._gpu_nodes and (unmatched := self._site_nodes - self._gpu_nodes):
            log.warning(
                "Your own metrics of %s are not used, since no GPU readings have that node name. "
                "Add a node column or label, or pass --node.",
                ", ".join(sorted(unmatched)[:5]),
            )

    def records(self, advance_rows: Advance = _no_progress) -> Iterator[Telemetry]:
        items = self._with_progress(advance_rows)
        if not self._gpu_nodes:
            items = _site_samples_as_rows(items)
        return assemble_with_site_values(items, self._builder, SiteValues(self._options.site_metrics))

    def _noting_nodes(self, items: Iterable[Parsed]) -> Iterator[Parsed]:
        for item in items:
            if not isinstance(item, LogLine):
                (self._site_nodes if isinstance(item, SiteSample) else self._gpu_nodes).add(item.node)
            yield item

    def _parse(self, paths: Sequence[Path], advance: Advance) -> Iterator[Parsed]:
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

    def _with_progress(self, advance: Advance) -> Iterator[Parsed]:
        for count, item in enumerate(self._items, 1):
            if count % _PROGRESS_ROWS == 0:
                advance(_PROGRESS_ROWS)
            yield item


def _site_samples_as_rows(items: Iterable[Parsed]) -> Iterator[Parsed]:
    """For a recording with no other GPU readings to add them to. A node's value counts as that of GPU 0."""
    indices = GpuIndices()
    for item in items:
        if isinstance(item, SiteSample):
            gpu = indices.of(item.node, item.gpu) if isinstance(item.gpu, str) else item.gpu or 0
            yield Row(item.time, item.node, gpu, {}, {} if item.value is None else {item.metric: item.value})
        else:
            yield item


def _stem(path: Path) -> str:
    while path.suffix.lower() in _SUFFIXES:
        path = path.with_suffix("")
    return _text(path.name) or "recording"


def _text(name: str) -> str:
    return name.encode(errors="replace").decode()[:255]
