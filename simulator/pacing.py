"""Plays records back against the wall clock."""

import threading
import time
from collections.abc import Iterable, Iterator

from gpuvigil.schemas.telemetry import Telemetry


def paced(records: Iterable[Telemetry], speed: float, stop: threading.Event) -> Iterator[Telemetry]:
    started_at, first = time.monotonic(), None
    for record in records:
        first = first or record.time
        due = started_at + (record.time - first).total_seconds() / speed
        if stop.wait(max(due - time.monotonic(), 0)):
            return
        yield record
