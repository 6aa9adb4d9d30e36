"""What long-running commands share."""

import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from gpuvigil.broker.admin import TopicAdmin
from gpuvigil.config import Settings
from gpuvigil.display import say
from gpuvigil.net.listening import LOOPBACK, Address
from gpuvigil.net.monitor import STALE_AFTER_S, Monitor

Item = TypeVar("Item")


def stop_on_signal() -> threading.Event:
    """Returns an event that Ctrl-C or SIGTERM sets, for a clean shutdown. A second signal ends the process at once."""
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


def new_monitor(command: str, settings: Settings) -> Monitor:
    return Monitor(command, settings.health_file, max(STALE_AFTER_S, 3 * settings.interval_s))


def listen(monitor: Monitor, settings: Settings, default_port: int | None = None) -> None:
    """A service listens on its default port, or on a free one if that is busy.

    Other commands listen only with --listen.
    """
    if isinstance(settings.listen, Address):
        monitor.listen(settings.listen, or_any_port=False)
    elif default_port and not settings.listen:
        monitor.listen(Address(LOOPBACK, default_port), or_any_port=True)


def prepare_topics(settings: Settings, needed: Sequence[str]) -> int:
    """Creates or checks the topics, and returns the number of partitions of the first."""
    admin = TopicAdmin(settings, settings.topics)
    if settings.create_topics and (created := admin.create_missing(needed, settings.partitions, settings.replicas)):
        say(f"Created {', '.join(created)}.")
    admin.require(needed)
    return admin.partitions(needed[0])
