"""Parses and checks the values of flags that several commands share."""

import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, tzinfo
from pathlib import Path
from zoneinfo import ZoneInfo

from pydantic import ValidationError

from gpuvigil.collectors.recordings.options import DateOrder, ReadOptions
from gpuvigil.schemas.base import first_problem
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.site_metrics import SiteMetric

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400}
_DURATION = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])")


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


def check_html_path(path: Path) -> None:
    """Checks the --html path before the replay starts, and refuses to overwrite a recording named there by mistake."""
    if path.is_dir() or not path.absolute().parent.is_dir():
        raise InputError(f"Cannot write {path}. --html takes the name of a file, in a folder that exists.")
    if path.is_file() and path.stat().st_size and path.suffix.lower() not in (".html", ".htm"):
        raise InputError(
            f"--html would overwrite {path}, which is no HTML file. Name the page first, then the recordings."
        )


@contextmanager
def as_input_error() -> Iterator[None]:
    """For records that are built from flags."""
    try:
        yield
    except ValidationError as error:
        raise InputError(f"Bad value: {first_problem(error)}. See --help.") from None
