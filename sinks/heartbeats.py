"""Reads the pipeline's heartbeat, and forwards it to a dead man's switch while every partition has a recent one."""

import logging
import time
from contextlib import suppress
from datetime import datetime

from pydantic import ValidationError

from gpuvigil.broker.connection import StoppedError
from gpuvigil.broker.reader import TopicReader
from gpuvigil.broker.topics import Topics
from gpuvigil.net.http import RefusedError, UnavailableError
from gpuvigil.schemas.health import Heartbeat, slowest
from gpuvigil.sinks.context import NotifyContext
from gpuvigil.sinks.receivers.webhook import DeadMan

log = logging.getLogger(__name__)

MAX_AGE_S = 180.0
# So many records from the end of each partition hold the last heartbeats, however old those are.
TAIL_RECORDS = 64


class Heartbeats:
    def __init__(self, context: NotifyContext) -> None:
        self._stop = context.stop
        self._reader = reader = TopicReader(context.kafka, Topics(context.kafka.topic_prefix).health, context.stop)
        reader.start({partition: max(first, end - TAIL_RECORDS) for partition, (first, end) in reader.bounds().items()})
        self.latest: dict[int, Heartbeat] = {}

    @property
    def has_caught_up(self) -> bool:
        return self._reader.has_caught_up

    @property
    def judged_until(self) -> float | None:
        """None if no worker has ever sent one."""
        oldest = slowest(self.latest.values()) or min(self.latest.values(), key=lambda beat: beat.time, default=None)
        return oldest.time.timestamp() if oldest else None

    def read(self, timeout_s: float = 0.2) -> None:
        for stored in self._reader.read(timeout_s):
            with suppress(ValidationError):
                beat = Heartbeat.model_validate_json(stored.value)
                self.latest[beat.partition] = max(beat, self.latest.get(beat.partition, beat), key=lambda e: e.time)

    def catch_up(self) -> None:
        while not self.has_caught_up:
            if self._stop.is_set():
                raise StoppedError
            self.read()

    def close(self) -> None:
        self._reader.close()


class HeartbeatForwarder:
    """A heartbeat that cannot be delivered is not retried, since the next one follows soon."""

    def __init__(self, receiver: DeadMan, context: NotifyContext) -> None:
        self._receiver, self._metrics, self._heartbeats = receiver, context.metrics, Heartbeats(context)
        self._forwarded: datetime | None = None
        self._retry_at = 0.0

    def step(self) -> None:
        self._heartbeats.read()
        beat, name = slowest(self._heartbeats.latest.values()), self._receiver.name
        if not beat or beat.time == self._forwarded:
            return
        if time.time() - beat.time.timestamp() < MAX_AGE_S and time.monotonic() >= self._retry_at:
            self._forwarded = beat.time
            try:
                self._receiver.send_heartbeat(beat)
            except (RefusedError, UnavailableError) as error:
                self._metrics.receiver_up.labels(name).set(0)
                self._retry_at = time.monotonic() + getattr(error, "retry_after_s", 0)
                log.warning("Cannot pass the heartbeat to %s: %s.", name, error)
            else:
                self._metrics.receiver_up.labels(name).set(1)
                self._metrics.delivered.labels(name).inc()

    def close(self) -> None:
        self._heartbeats.close()
