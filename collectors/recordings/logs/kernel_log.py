"""Kernel logs, as dmesg, journalctl and syslog write them."""

import json
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple, Self

from gpuvigil.collectors.host.kernel_messages import KernelMessages, is_from_nvidia, read_kmsg_record
from gpuvigil.collectors.host.pcie_errors import is_about_pcie
from gpuvigil.collectors.recordings.cells import BadLineError
from gpuvigil.collectors.recordings.logs.months import english_month
from gpuvigil.collectors.recordings.section import File, Section
from gpuvigil.collectors.recordings.times import in_range
from gpuvigil.collectors.rows import LogLine
from gpuvigil.schemas.units import DAY_S

# A log with no events still yields a record this often, so that the engine's time advances and alerts resolve.
HEARTBEAT_S = 600.0

_CLOCK = r"\d\d:\d\d:\d\d(?:[.,]\d+)?"
_OFFSET = r"(?:Z|[-+]\d\d:?\d\d)"
_LETTER = r"(?:[a-z]|[^\x00-\x7f])"
# In any language: "kwi", "janv." or "4月".
_NAME = rf"\d{{0,2}}{_LETTER}(?:{_LETTER}|\.){{0,15}}"
# Prefixes to ignore: those of quoted text, of `dmesg -x`, of `dmesg -r` and of the syslog protocol.
_PREFIX = re.compile(r"[> \t]*(?:[a-z]+\d? *:[a-z]+ *: |<\d{1,3}>(?:1 )?)?", re.I)
_PROGRAM = re.compile(r" (?P<host>[\w.-]{1,255}) (?P<program>[^\s:]{1,100})(?::| - - -)(?: |$)")
_JOURNAL_NOTE = re.compile(r"-- .* --")


class _TimestampFormat(NamedTuple):
    pattern: re.Pattern[str]
    # Other programs use this timestamp format too, so the line must also show that it is from the kernel.
    is_common: bool = False


def _timestamp_format(pattern: str, *, is_common: bool = False) -> _TimestampFormat:
    return _TimestampFormat(re.compile(pattern, re.I | re.A), is_common)


_TIMESTAMP_FORMATS = (
    _timestamp_format(r"\[ *(?P<uptime>\d{1,9}\.\d{3,9})\]"),
    _timestamp_format(r"\[ *\+(?P<later>\d{1,9}\.\d{3,9})\]"),
    _timestamp_format(rf"\[{_NAME} +(?P<month>{_NAME}) +(?P<day>\d\d? {_CLOCK}) (?P<year>\d{{4}})\]"),
    _timestamp_format(rf"\[ ?(?P<month>{_NAME}) ?(?P<day>\d\d? \d\d:\d\d)\]"),
    _timestamp_format(rf"(?P<date>\d{{4}}-\d\d-\d\dT\d\d:\d\d:\d\d,\d{{6}}{_OFFSET})"),
    _timestamp_format(
        rf"(?:{_NAME} )?(?P<date>\d{{4}}-\d\d-\d\d[T ]{_CLOCK}{_OFFSET}?(?: [A-Z]{{3,4}}(?= \S+ \S+:))?)",
        is_common=True,
    ),
    _timestamp_format(rf"(?P<month>{_NAME}) +(?P<day>\d\d? {_CLOCK})", is_common=True),
    _timestamp_format(r"(?P<date>\d{10}\.\d{6})", is_common=True),
)


class _Line(NamedTuple):
    stamp: dict[str, str]
    host: str | None
    is_kernel: bool
    text: str


def _split(line: str) -> _Line | None:
    if line.startswith("{"):
        return _from_journal(line)
    line = _PREFIX.sub("", line, count=1)
    if record := read_kmsg_record(line):
        return _Line({"uptime": str(record.uptime_s)}, None, record.is_kernel, record.text)
    for pattern, is_common in _TIMESTAMP_FORMATS:
        if stamp := pattern.match(line):
            text = line[stamp.end() :]
            source = _PROGRAM.match(text)
            # After dmesg's own stamps, "nvidia 0000:01:00.0:" is a message, not a host and a program.
            if source and (source["program"].lower() == "kernel" or (is_common and not is_from_nvidia(text[:30]))):
                return _Line(stamp.groupdict(), source["host"], source["program"].lower() == "kernel", text)
            return None if is_common and not _is_of_interest(text) else _Line(stamp.groupdict(), None, True, text)
    return _Line({}, None, True, line) if _is_of_interest(line) else None


def _is_of_interest(text: str) -> bool:
    return is_from_nvidia(text) or is_about_pcie(text)


def _from_journal(line: str) -> _Line | None:
    """`journalctl -o json`."""
    if "__REALTIME_TIMESTAMP" in line:
        with suppress(ValueError, KeyError, RecursionError):
            entry = json.loads(line)
            host = str(entry.get("_HOSTNAME", "")).encode(errors="replace").decode()[:255]
            is_kernel = entry.get("_TRANSPORT", "kernel") == "kernel"
            return _Line({"date": str(entry["__REALTIME_TIMESTAMP"])}, host, is_kernel, str(entry["MESSAGE"]))
    return None


class KernelLog(Section):
    @classmethod
    def opened_by(cls, line: str, file: File) -> Self | None:
        return cls(file) if _split(line) or _JOURNAL_NOTE.fullmatch(line) else None

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._messages: dict[str, KernelMessages] = defaultdict(KernelMessages)
        self._last_yielded_at: dict[str, float] = {}
        self._ends: dict[str, float] = {}
        self._time: float | None = None
        self._booted_at: float | None = None

    def read(self, line: str) -> Sequence[LogLine]:
        if not (parts := _split(line)):
            if not line.strip("> \t") or _JOURNAL_NOTE.fullmatch(line) or line.startswith(("SUBSYSTEM=", "DEVICE=")):
                return ()
            raise BadLineError("it is no line of a kernel log")
        if not parts.is_kernel:
            return ()
        node, time = parts.host or self._file.node, in_range(self._time_of(parts))
        self._time, self._ends[node] = time, max(time, self._ends.get(node, time))
        events = self._messages[node].events(parts.text, time)
        if not events and abs(time - self._last_yielded_at.get(node, -HEARTBEAT_S)) < HEARTBEAT_S:
            return ()
        self._last_yielded_at[node] = time
        lines = [LogLine(time, node, event.model_dump(exclude_none=True)) for event in events]
        return lines or [LogLine(time, node, None)]

    def close(self) -> Sequence[LogLine]:
        return [LogLine(time, node, None) for node, time in self._ends.items()]

    def _time_of(self, line: _Line) -> float:
        clock, stamp = self._file.clock, line.stamp
        if "date" in stamp:
            return clock.times.read(stamp["date"])
        if "month" in stamp:
            date = f"{english_month(stamp['month'])} {stamp['day']}"
            return clock.times.read(f"{stamp['year']} {date}") if "year" in stamp else self._in_likeliest_year(date)
        if "uptime" not in stamp:
            return (clock.start if self._time is None else self._time) + float(stamp.get("later", 0))
        if self._booted_at is None or "Linux version" in line.text:
            self._booted_at = clock.start if self._time is None else self._time
        return self._booted_at + float(stamp["uptime"])

    def _in_likeliest_year(self, text: str) -> float:
        """Picks the first year that puts the date after --start, or else the last that puts it before the file was
        saved.
        """
        clock, saved_at = self._file.clock, self._file.saved_at
        start = clock.given_start
        year = datetime.fromtimestamp(saved_at + DAY_S if start is None else start, UTC).year
        # Five years always include a 29 February.
        for candidate in range(year, year - 5, -1) if start is None else range(year, year + 5):
            with suppress(BadLineError):
                time = clock.times.read(f"{candidate} {text}")
                if start is None and time <= saved_at + DAY_S:
                    self._file.note(f"has dates with no year, taken to be {candidate}. Pass --start if that is wrong.")
                    return time
                if start is not None and time >= start - DAY_S:
                    return time
        raise BadLineError(f"{text!r} is no date")
