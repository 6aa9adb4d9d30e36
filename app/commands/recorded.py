"""Recordings and history on the command line: their options, progress and totals."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from itertools import pairwise
from pathlib import Path
from statistics import median
from zoneinfo import ZoneInfo

from gpuvigil.collectors.recordings.options import DateOrder, ReadOptions
from gpuvigil.config import Settings
from gpuvigil.display import plural, progress_bar
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.site_metrics import SiteMetric
from gpuvigil.schemas.telemetry import Telemetry

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])")
# A pause is a gap if it is five times the usual one, within these bounds.
_SHORTEST_GAP_S, _LONGEST_PAUSE_S = 300, 7200


def read_options(
    *,
    cluster: str | None,
    node: str | None,
    zone: str,
    date_order: DateOrder | None,
    columns: str | None = None,
    renames: Sequence[str] | None = None,
    start: str | None = None,
    interval_s: float | None = None,
    site_metrics: Mapping[str, SiteMetric] | None = None,
) -> ReadOptions:
    names = tuple(name.strip() for name in columns.removeprefix("--query-gpu=").split(",")) if columns else ()
    return ReadOptions(
        cluster, node, _zone(zone), date_order, names, _renames(renames or ()), start, interval_s, site_metrics or {}
    )


class OpenRecording(Iterator[Telemetry]):
    """A recording's records, and the formats that they were read from."""

    def __init__(self, records: Iterator[Telemetry], formats: set[str]) -> None:
        self._records, self.formats = records, formats

    def __next__(self) -> Telemetry:
        return next(self._records)


def open_recording(files: Sequence[Path], options: ReadOptions) -> OpenRecording:
    """Reads the files at once, so that `InputError` is raised before the first record is requested."""
    from gpuvigil.collectors.recordings.recording import Recording

    with progress_bar("Reading", sum(file.stat().st_size for file in files if file.is_file())) as advance:
        recording = Recording(files, options, advance)

    def records() -> Iterator[Telemetry]:
        with progress_bar("Replaying", recording.rows) as advance:
            yield from recording.records(advance)

    return OpenRecording(records(), recording.formats)


def read_history(
    url: str, since: str, until: str | None, selector: str | None, options: ReadOptions, settings: Settings
) -> Iterator[Telemetry]:
    from gpuvigil.collectors.dcgm.endpoint import Endpoint
    from gpuvigil.collectors.dcgm.prometheus import PORT, TENANT_HEADERS, History

    start, end = period(since, until, options)
    headers = dict.fromkeys(TENANT_HEADERS, settings.prometheus_tenant) if settings.prometheus_tenant else None
    endpoint = Endpoint(url, PORT, token_file=settings.prometheus_token_file, headers=headers, waits_if_busy=True)
    with progress_bar("Replaying", end - start) as advance:
        # A page excludes its start time.
        yield from History(endpoint, start - 1, end, selector, settings.metrics).records(settings.cluster, advance)


def period(since: str, until: str | None, options: ReadOptions) -> tuple[int, int]:
    start, end = _parse_time("--since", since, options), _parse_time("--until", until or "0s", options)
    if start >= end:
        raise InputError("--since must be before --until, and in the past.")
    return start, end


def duration_s(text: str) -> float | None:
    """Of a text such as `1h30m`."""
    parts = [] if _DURATION.sub("", text).strip() else _DURATION.findall(text)
    return sum(float(count) * _SECONDS[unit] for count, unit in parts) if parts else None


def _parse_time(flag: str, text: str, options: ReadOptions) -> int:
    from gpuvigil.collectors.recordings.times import TimeReader

    if (seconds := duration_s(text)) is not None:
        return max(round(time.time() - seconds), 1)
    try:
        return round(TimeReader(options).read_date_or_time(text))
    except ValueError:
        raise InputError(f"{flag} {text} is neither a time ago, as in 7d or 12h, nor a date.") from None


def _renames(flags: Iterable[str]) -> dict[str, str]:
    renames = {}
    # A heading may hold a comma, but not a comma and then an equals sign.
    for pair in (pair for flag in flags for pair in re.findall(r"[^=]*=[^,]*|.+", flag)):
        old, _, new = pair.lstrip(",").partition("=")
        if not (old.strip() and new.strip()):
            raise InputError(f"--map {pair} is not OLD=NEW, as in --map 'T1=temperature.gpu'.")
        renames[old.strip()] = new.strip()
    return renames


def _zone(name: str) -> tzinfo:
    if name.upper() == "UTC":
        return UTC
    with suppress(ValueError):
        return datetime.strptime(name, "%z").tzinfo or UTC
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InputError(f"Unknown zone {name} in --tz. Use a name like Europe/Berlin, or +02:00.") from None


class RecordCounts:
    """Counts the nodes, GPUs, records and hours of a stream of records."""

    def __init__(self) -> None:
        self.nodes: dict[tuple[str, str], set[int]] = {}  # by cluster and name
        self._records = 0
        self._minutes: dict[float, tuple[float, float]] = {}  # the first and last time in each

    def counting(self, records: Iterable[Telemetry]) -> Iterator[Telemetry]:
        for record in records:
            self.count(record)
            yield record

    def count(self, record: Telemetry) -> None:
        self._records += 1
        self.nodes.setdefault((record.cluster, record.node), set()).update([gpu.index for gpu in record.gpus])
        time = record.time.timestamp()
        first, last = self._minutes.get(time // 60, (time, time))
        self._minutes[time // 60] = min(first, time), max(last, time)

    @property
    def hours(self) -> float:
        """Without the gaps. A kernel log has none, since its silence shows that nothing happened."""
        spans = sorted(self._minutes.values())
        pauses = [later[0] - earlier[1] for earlier, later in pairwise(spans)]
        if pauses and self.has_readings:
            is_sparse = self._records / len(self.nodes) < 2 * len(spans)
            longest = min(max(5 * median(pauses) * is_sparse, _SHORTEST_GAP_S), _LONGEST_PAUSE_S)
            pauses = [pause for pause in pauses if pause <= longest]
        return (sum(last - first for first, last in spans) + sum(pauses)) / 3600

    @property
    def has_readings(self) -> bool:
        return any(self.nodes.values())

    def __str__(self) -> str:
        gpus = plural(sum(map(len, self.nodes.values())), "GPU") if self.has_readings else "Kernel messages"
        hours = self.hours
        span = f"{hours:,.1f} hours" if hours >= 10 else f"{hours:.2f} hours"
        return f"{gpus} on {plural(len(self.nodes), 'node')}, {span}, {plural(self._records, 'record')}"
