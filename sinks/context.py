import threading
from collections.abc import Callable
from typing import NamedTuple, Protocol

from gpuvigil.broker.publisher import Publisher
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.sinks.metrics import NotifyMetrics


class NotifyContext(NamedTuple):
    """What the threads of `notify` share."""

    kafka: KafkaSettings
    publisher: Publisher
    metrics: NotifyMetrics
    stop: threading.Event


class Task(Protocol):
    def step(self) -> None:
        """Does what there is to do, or waits a moment. May raise `StoppedError`."""

    def close(self) -> None: ...


class Work(NamedTuple):
    """What one copy of `notify` does at a time: the deliveries to a receiver, or a cluster's actions."""

    name: str
    id: str  # the same in the copies that may stand in for each other
    start: Callable[[NotifyContext], Task]
