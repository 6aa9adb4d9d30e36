"""What nvidia-smi prints in place of any output when its library and the kernel module differ in version."""

import re
from collections.abc import Sequence
from typing import Self

from gpuvigil.collectors.recordings.cells import BadLineError
from gpuvigil.collectors.recordings.section import File, Section
from gpuvigil.collectors.rows import LogLine
from gpuvigil.schemas.telemetry import EventType

INTERVAL_S = 1.0

_MESSAGE = re.compile(r"Failed to initialize NVML: Driver/library version mismatch", re.I)


class SmiMismatch(Section):
    @classmethod
    def opened_by(cls, line: str, file: File) -> Self | None:
        return cls(file) if _MESSAGE.match(line) else None

    def read(self, line: str) -> Sequence[LogLine]:
        if line.startswith("NVML library version"):
            return ()
        if not _MESSAGE.match(line):
            raise BadLineError("it is no message of nvidia-smi")
        node = self._file.node
        return [LogLine(self._file.clock.next(node, INTERVAL_S), node, {"type": EventType.API_MISMATCH.value})]
