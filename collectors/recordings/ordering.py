"""Sorts any number of rows by time in bounded memory."""

import heapq
import marshal
import tempfile
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

RUN_LENGTH = 100_000
BLOCK_LENGTH = 256

Item = tuple[Any, ...]  # of plain data, the time first
_time = itemgetter(0)


class SortedByTime:
    """Items of equal time keep their order. Sorted runs wait in a temporary file that has no name."""

    def __init__(self, items: Iterable[Item]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._runs: list[list[tuple[int, int]]] = []
        self.count = 0
        remaining = iter(items)
        try:
            while run := sorted(islice(remaining, RUN_LENGTH), key=_time):
                self.count += len(run)
                self._runs.append([self._store(run[at : at + BLOCK_LENGTH]) for at in range(0, len(run), BLOCK_LENGTH)])
        except BaseException:
            self._file.close()
            raise

    def __iter__(self) -> Iterator[Item]:
        with self._file:
            yield from heapq.merge(*map(self._load, self._runs), key=_time)

    def _store(self, block: list[Item]) -> tuple[int, int]:
        return self._file.tell(), self._file.write(marshal.dumps(block))

    def _load(self, blocks: list[tuple[int, int]]) -> Iterator[Item]:
        for position, length in blocks:
            self._file.seek(position)
            yield from marshal.loads(self._file.read(length))
