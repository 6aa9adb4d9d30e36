"""Recordings on the command line: their options, progress and totals."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo

from gpuvigil.collectors.recordings.rows import DateOrder, ReadOptions
from gpuvigil.display import plural, progress_bar
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import Telemetry


def open_recording(
    files: Sequence[Path], cluster: str | None, node: str | None, zone: str, date_order: DateOrder | None
) -> Iterator[Telemetry]:
    """Raises `InputError` here and now, before the first record is asked for."""
    from gpuvigil.collectors.recordings.recording import Recording

    options = ReadOptions(cluster, node, _zone(zone), date_order)
    with progress_bar("Reading", sum(file.stat().st_size for file in files if file.is_file())) as advance:
        recording = Recording(files, options, advance)

    def records() -> Iterator[Telemetry]:
        with progress_bar("Replaying", recording.rows) as advance:
            yield from recording.records(advance)

    return records()


def _zone(name: str) -> tzinfo:
    if name.upper() == "UTC":
        return UTC
    with suppress(ValueError):
        return datetime.strptime(name, "%z").tzinfo or UTC
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InputError(f"Unknown zone {name} in --tz. Use a name like Europe/Berlin, or +02:00.") from None


class Coverage:
    """Counts what passes through it."""

    def __init__(self) -> None:
        self.nodes: dict[str, set[int]] = {}
        self._records = 0
        self._first, self._last = math.inf, -math.inf

    def counting(self, records: Iterable[Telemetry]) -> Iterator[Telemetry]:
        for record in records:
            self._records += 1
            self.nodes.setdefault(record.node, set()).update(gpu.index for gpu in record.gpus)
            time = record.time.timestamp()
            self._first, self._last = min(self._first, time), max(self._last, time)
            yield record

    def __str__(self) -> str:
        gpus = plural(sum(map(len, self.nodes.values())), "GPU")
        hours = max(self._last - self._first, 0) / 3600
        span = f"{hours:,.1f} hours" if hours >= 10 else f"{hours:.2f} hours"
        return f"{gpus} on {plural(len(self.nodes), 'node')}, {span}, {plural(self._records, 'record')}"
