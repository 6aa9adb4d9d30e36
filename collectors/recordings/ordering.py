"""Puts any number of items in time order, in a fixed amount of memory."""

import heapq
import marshal
import struct
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter

from gpuvigil.collectors.rows import LogLine, NodeRows, Parsed, Row, SiteSample, WholeRecord
from gpuvigil.schemas.compression import zstd

RUN_BYTES = 8 << 20
BLOCK_BYTES = 64 << 10

_KINDS: tuple[type[Parsed], ...] = (Row, NodeRows, LogLine, WholeRecord, SiteSample)
_LENGTH = struct.Struct("I")
_time = itemgetter(0)

Packed = tuple[float, bytes]


@dataclass
class _Run:
    """A sorted part of the temporary file."""

    first: float
    last: float
    start: int
    end: int


class SortedByTime:
    """Stores the items, compressed, in an unnamed temporary file. Items with equal times keep their order.

    Input that is already sorted makes a single run, however long it is.
    """

    def __init__(self, items: Iterable[Parsed]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._runs: list[_Run] = []
        self.count = 0
        packed = ((item.time, marshal.dumps((_KINDS.index(type(item)), *item))) for item in items)
        try:
            for batch in _batches(packed, RUN_BYTES):
                self._store(sorted(batch, key=_time))
        except BaseException:
            self._file.close()
            raise

    def __iter__(self) -> Iterator[Parsed]:
        with self._file:
            for _, data in heapq.merge(*map(self._load, self._runs), key=_time):
                if data:
                    kind, *fields = marshal.loads(data)
                    yield _KINDS[kind]._make(fields)

    def _store(self, batch: list[Packed]) -> None:
        if not self._runs or batch[0][0] < self._runs[-1].last:
            self._runs.append(_Run(batch[0][0], batch[0][0], self._file.tell(), 0))
        for block in _batches(batch, BLOCK_BYTES):
            data = zstd.compress(marshal.dumps(block), 1)
            self._file.write(_LENGTH.pack(len(data)) + data)
        self._runs[-1].last, self._runs[-1].end = batch[-1][0], self._file.tell()
        self.count += len(batch)

    def _load(self, run: _Run) -> Iterator[Packed]:
        # This placeholder keeps the merge from loading the run before it reaches the run's first time.
        yield run.first, b""
        position = run.start
        while position < run.end:
            self._file.seek(position)
            (length,) = _LENGTH.unpack(self._file.read(_LENGTH.size))
            position += _LENGTH.size + length
            yield from marshal.loads(zstd.decompress(self._file.read(length)))


def _batches(items: Iterable[Packed], limit: int) -> Iterator[list[Packed]]:
    batch: list[Packed] = []
    size = 0
    for item in items:
        batch.append(item)
        size += len(item[1])
        if size >= limit:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
