import threading
from typing import NamedTuple

from gpuvigil.broker.publisher import Publisher
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.sinks.metrics import NotifyMetrics


class NotifyContext(NamedTuple):
    """What the threads of `notify` share while this copy is the leader."""

    kafka: KafkaSettings
    publisher: Publisher
    metrics: NotifyMetrics
    stop: threading.Event
