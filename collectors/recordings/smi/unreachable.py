"""The line "Unable to determine the device handle", which nvidia-smi prints for a lost GPU in any of its formats.

Newer drivers go on to list the other GPUs, and older ones print nothing more. The line has no time, so it is held
until it is clear whether readings follow.
"""

import re
from itertools import count

from gpuvigil.collectors.recordings.section import File
from gpuvigil.collectors.recordings.smi.gpu_errors import read_gpu_errors
from gpuvigil.collectors.rows import Row
from gpuvigil.schemas.telemetry import MAX_GPUS_PER_NODE, short_pci

INTERVAL_S = 1.0
# The status of a GPU that nvidia-smi did not get to. Left out of the record, it would count as lost too.
NOT_ASKED = "stalled"

_MESSAGE = re.compile(
    r"[>\s\"]*Unable to determine the device handle for GPU ?(?:(?P<index>\d{1,3})\b:? ?)?"
    r"(?P<pci>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})?(?!.*permission)",
    re.I | re.A,
)


class UnreachableGpus:
    def __init__(self, file: File) -> None:
        self._file = file
        self._node = file.node
        self._held: dict[tuple[int | None, str | None], str] = {}
        self._time = 0.0
        self._has_readings = False
        self._reported: set[int] = set()  # since the last readings

    def read(self, line: str) -> list[Row] | None:
        """None if this is another line. Otherwise the rows of the previous sample, if this line starts a new one."""
        if not (match := _MESSAGE.match(line)):
            return None
        index, pci = int(match["index"]) if match["index"] else None, match["pci"] and short_pci(match["pci"])
        is_next_sample = self._has_readings or (index, pci) in self._held or len(self._held) == MAX_GPUS_PER_NODE
        rows = self.close() if is_next_sample else []
        if not self._held:
            self._time = self._file.clock.peek(self._node, INTERVAL_S)
        if index is not None:
            self._file.indices.reserve(self._node, pci or f"#{index}", index)
        self._held[index, pci] = line
        return rows

    def note_readings(self, node: str, time: float) -> None:
        self._node = node
        self._reported.clear()
        if self._held and not self._has_readings:
            self._time, self._has_readings = time, True

    def close(self) -> list[Row]:
        if not self._held:
            return []
        known = self._file.addresses.setdefault(self._node, {})
        rows = {}
        for (named, pci), line in self._held.items():
            index = _index_of(named, pci, known)
            known[index] = known.get(index) or pci
            row = rows[index] = Row(self._time, self._node, index, {"pci": pci} if pci else {}, {})
            read_gpu_errors([("", line)], row.labels, row.values)
            if not row.values:
                row.labels["status"] = "lost"
        if not self._has_readings:
            self._file.clock.latest[self._node] = self._time
            others = known.keys() - rows.keys()
            is_repeat, self._reported = self._reported == rows.keys(), set(rows)
            rows |= {index: Row(self._time, self._node, index, {"status": NOT_ASKED}, {}) for index in others}
            # Repeating the other GPUs' status would raise alerts on GPUs of which nothing is known.
            if others and is_repeat:
                rows.clear()
        self._held, self._has_readings = {}, False
        return [row for _, row in sorted(rows.items())]


def _index_of(named: int | None, pci: str | None, known: dict[int, str | None]) -> int:
    if pci and pci in known.values():
        return next(index for index, address in known.items() if address == pci)
    if named is not None and not (pci and known.get(named)):
        return named
    if len(known) == 1 and not (pci and any(known.values())):
        return next(iter(known))
    return next(index for index in count() if index not in known)
