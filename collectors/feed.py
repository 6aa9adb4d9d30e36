"""Sends telemetry to Kafka, whatever its source."""

import logging
import secrets
import time
from collections.abc import Iterable
from datetime import UTC, datetime

from gpuvigil.broker.publisher import Publisher
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.schemas.telemetry import MAX_EVENTS, Event, Telemetry, Tick
from gpuvigil.schemas.timeline import as_recording

log = logging.getLogger(__name__)


class Feed:
    def __init__(self, settings: KafkaSettings) -> None:
        self._publisher = Publisher(settings)
        self._topic = Topics(settings.topic_prefix).telemetry
        self._patience_s = settings.connect_timeout_s

    def publish_live(self, records: Iterable[Telemetry]) -> None:
        """Never blocks sampling. When an outage fills the queue, readings are dropped and events held."""
        held: list[Event] = []
        dropped = 0
        for record in records:
            held = [*held, *record.events][:MAX_EVENTS]
            stamped = record.model_copy(update={"sent_at": datetime.now(UTC), "events": held})
            if self._publisher.offer(self._topic, stamped.encode(), record.node):
                if dropped:
                    log.warning("Kafka takes records again. %d were dropped.", dropped)
                held, dropped = [], 0
            else:
                if not dropped:
                    log.warning("The queue for Kafka is full. Dropping readings until it answers.")
                dropped += 1

    def publish_recording(self, records: Iterable[Telemetry], partitions: int) -> None:
        """As fast as the broker takes it."""
        for entry in as_recording(records, recording=secrets.token_hex(8)):
            value = entry.encode()
            if isinstance(entry, Tick):
                for partition in range(partitions):
                    self._publisher.send(self._topic, value, partition=partition)
            else:
                self._publisher.send(self._topic, value, entry.node)

    def finish(self) -> None:
        """Waits for as long as the broker makes progress."""
        outstanding, progressed_at = None, time.monotonic()
        while left := self._publisher.flush(0.5):
            if left != outstanding:
                outstanding, progressed_at = left, time.monotonic()
            elif time.monotonic() - progressed_at > self._patience_s:
                raise GpuvigilError(f"Kafka stopped answering, so {left} records were not delivered. Check the broker.")
