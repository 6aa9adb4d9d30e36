import threading
from typing import NamedTuple

from gpuvigil.broker.publisher import Publisher
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.sinks.metrics import NotifyMetrics


class Shared(NamedTuple):
    """What the threads of `notify` have in common, for as long as it leads."""

    kafka: KafkaSettings
    publisher: Publisher
    metrics: NotifyMetrics
    stop: threading.Event
