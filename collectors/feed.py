"""Sends a recording to Kafka."""

import secrets
import time
from collections.abc import Iterable

from gpuvigil.broker.publisher import Publisher, partition_of
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.schemas.telemetry import Telemetry, Tick
from gpuvigil.schemas.timeline import as_recording


class RecordingPublisher:
    def __init__(self, settings: KafkaSettings) -> None:
        self._publisher = Publisher(settings)
        self._topic = Topics(settings.topic_prefix).telemetry
        self._timeout_s = settings.connect_timeout_s

    def publish_recording(self, records: Iterable[Telemetry], partitions: int) -> None:
        """Publishes as fast as the broker accepts the records, and to the same partitions even if more are added."""
        for entry in as_recording(records, recording=secrets.token_hex(8)):
            if isinstance(entry, Tick):
                value = entry.model_copy(update={"partitions": partitions}).encode()
                for partition in range(partitions):
                    self._publisher.send(self._topic, value, partition=partition)
            else:
                self._publisher.send(self._topic, entry.encode(), entry.node, partition_of(entry.node, partitions))

    def finish(self) -> None:
        """Waits for delivery, for as long as the broker makes progress."""
        outstanding, progressed_at = None, time.monotonic()
        while left := self._publisher.flush(0.5):
            if left != outstanding:
                outstanding, progressed_at = left, time.monotonic()
            elif time.monotonic() - progressed_at > self._timeout_s:
                raise GpuvigilError(f"Kafka stopped answering, so {left} records were not delivered. Check the broker.")
