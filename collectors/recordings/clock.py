"""Times for the readings that have none of their own."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from gpuvigil.collectors.recordings.cells import BadLineError
from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.times import TimeReader, in_range
from gpuvigil.schemas.errors import InputError

# Plainly not the real date, and the same wherever the file is read.
UNKNOWN_START = datetime(2000, 1, 1, tzinfo=UTC).timestamp()

_MAY_BE_A_DATE = re.compile(r"\d:\d\d|^\d{10}")


class Clock:
    """A line with only a date, such as `date` prints, times what follows it. Failing that, samples are counted."""

    def __init__(self, options: ReadOptions, latest: dict[str, float], note: Callable[[str], None]) -> None:
        self.times = TimeReader(options)
        self.latest = latest  # by node, over all files, so that a series of snapshots reads in the order given
        self._options = options
        self._note = note
        self._stamp: str | None = None
        self._stamped: set[str] = set()
        try:
            self.given_start = TimeReader(options).read(options.start) if options.start else None
        except BadLineError as problem:
            raise InputError(f"--start {problem}. Write it as '2026-01-05 13:00'.") from None

    @property
    def start(self) -> float:
        if self.given_start is None:
            self._note("has no dates, so its times count from 2000-01-01. Pass --start to place it.")
        return UNKNOWN_START if self.given_start is None else self.given_start

    def take_stamp(self, line: str) -> bool:
        text = line.strip("#=-*[] \t")
        if len(text) > 64 or not _MAY_BE_A_DATE.search(text):
            return False
        try:
            # An ambiguous date is refused only if a reading comes to need it.
            with suppress(InputError):
                self.times.read(text)
        except BadLineError:
            return False
        self._stamp, self._stamped = text, set()
        return True

    def next(self, node: str, usual_interval_s: float | None) -> float:
        """The time of this node's next sample."""
        if self._stamp and node not in self._stamped:
            self._stamped.add(node)
            time = self.times.read(self._stamp)
        elif node not in self.latest:
            time = self.start
        elif self._options.interval_s:
            time = self.latest[node] + self._options.interval_s
        elif usual_interval_s:
            self._note(f"has samples with no time, taken to be {usual_interval_s:g} s apart. Or pass --interval.")
            time = self.latest[node] + usual_interval_s
        else:
            raise InputError("it has no timestamp column. Pass --interval, or name the column with --map.")
        self.latest[node] = in_range(time)
        return time


class Rounds:
    """Times a source that goes through its GPUs or series again and again: a round ends when one repeats."""

    def __init__(self, clock: Clock, usual_interval_s: float | None) -> None:
        self._clock = clock
        self._usual_interval_s = usual_interval_s
        self._rounds: dict[str, tuple[float, set[object]]] = {}

    def time_of(self, node: str, member: object) -> float:
        time, seen = self._rounds.get(node, (0.0, set()))
        if not seen or member in seen:
            time, seen = self._rounds[node] = self._clock.next(node, self._usual_interval_s), set()
        seen.add(member)
        return time
