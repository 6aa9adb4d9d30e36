"""What long-running commands share."""

import signal
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from gpuvigil.broker.topics import TopicAdmin, Topics
from gpuvigil.config import Settings
from gpuvigil.display import say

Item = TypeVar("Item")


def stop_on_signal() -> threading.Event:
    """Set by Ctrl-C or SIGTERM, for an orderly end. A second signal ends the process at once."""
    stop = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM)

    def handle(*_: object) -> None:
        for number in signals:
            signal.signal(number, signal.SIG_DFL)
        # The interrupted code may hold the event's lock.
        threading.Thread(target=stop.set).start()

    for number in signals:
        signal.signal(number, handle)
    return stop


def until(stop: threading.Event, items: Iterable[Item]) -> Iterator[Item]:
    for item in items:
        yield item
        if stop.is_set():
            return


class HealthFile:
    """Touched while the command makes progress, for a supervisor to check its age."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._due = 0.0

    def touch(self) -> None:
        if self._path and time.monotonic() >= self._due:
            self._due = time.monotonic() + 1
            self._path.touch()

    def watching(self, items: Iterable[Item]) -> Iterator[Item]:
        for item in items:
            self.touch()
            yield item


def prepare_topics(settings: Settings, *, telemetry_only: bool = False) -> int:
    """Returns the number of telemetry partitions."""
    topics = Topics(settings.topic_prefix)
    needed = [topics.telemetry] if telemetry_only else list(topics.configs())
    admin = TopicAdmin(settings)
    if settings.create_topics and (created := admin.create_missing(needed, settings.partitions, settings.replicas)):
        say(f"Created {', '.join(created)}.")
    admin.require(needed)
    return admin.partitions(topics.telemetry)
