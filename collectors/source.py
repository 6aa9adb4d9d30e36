"""Wraps a source other than NVML, so that its errors and delays do not affect the other sources."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

log = logging.getLogger(__name__)

RETRY_S = 60.0

Value = TypeVar("Value")


class SourceError(Exception):
    """The source is there, but cannot be read."""


class AbsentError(SourceError):
    """This node does not have the source, which is not a fault."""


class Source(Generic[Value]):
    """For reads that never block."""

    def __init__(self, name: str, read: Callable[[], Value], *, is_on: bool = True) -> None:
        self.name = name
        self.latest: Value | None = None
        self.problem: SourceError | None = None if is_on else AbsentError("it is switched off")
        self._read = read
        self._due_at = 0.0 if is_on else float("inf")

    def poll(self) -> Value | None:
        """Returns a new value, or None if there is none."""
        return self._attempt() if time.monotonic() >= self._due_at else None

    def _attempt(self) -> Value | None:
        try:
            self.latest, self.problem = self._read(), None
        except Exception as error:
            self.latest = None
            self._due_at = max(self._due_at, time.monotonic() + RETRY_S)
            self._set_problem(
                error if isinstance(error, SourceError) else SourceError(" ".join(str(error).split())[:300])
            )
        return self.latest

    def _set_problem(self, problem: SourceError) -> None:
        if not isinstance(problem, AbsentError) and str(problem) != str(self.problem):
            log.warning("Not reading %s: %s.", self.name, problem)
        self.problem = problem


class SlowSource(Source[Value]):
    """Reads in a thread, once a period."""

    def __init__(self, name: str, read: Callable[[], Value], period_s: float, *, is_on: bool = True) -> None:
        super().__init__(name, read, is_on=is_on)
        self._period_s = period_s
        self._thread: threading.Thread | None = None
        self._started_at = 0.0

    def poll(self) -> Value | None:
        now, value = time.monotonic(), None
        if self._thread and not self._thread.is_alive():
            self._thread, value = None, self.latest
        if self._thread and now - self._started_at > RETRY_S:
            self.latest = None
            self._set_problem(SourceError("it does not answer"))
        elif not self._thread and now >= self._due_at:
            self._started_at, self._due_at = now, now + self._period_s
            self._thread = threading.Thread(target=self._attempt, daemon=True)
            self._thread.start()
        return value

    def wait(self, deadline: float) -> None:
        """Starts a read if one is due, and waits for it until the deadline."""
        if not self._thread:
            self.poll()
        if self._thread:
            self._thread.join(max(deadline - time.monotonic(), 0))


def read_text(path: Path) -> str:
    """Empty if it cannot be read: a process may have ended, or a device may refuse."""
    try:
        return path.read_bytes().decode(errors="replace").strip()
    except OSError:
        return ""
