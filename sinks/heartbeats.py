"""Passes the pipeline's heartbeat on to a dead-man receiver, for as long as all of the pipeline beats."""

import logging
import time
from contextlib import closing, suppress

from pydantic import ValidationError

from gpuvigil.broker.reader import TopicReader
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.health import Heartbeat
from gpuvigil.sinks.http import RefusedError, UnavailableError
from gpuvigil.sinks.receivers.webhook import DeadMan
from gpuvigil.sinks.shared import Shared

log = logging.getLogger(__name__)

FRESH_S = 180.0


def forward_heartbeats(receiver: DeadMan, shared: Shared) -> None:
    """A beat that fails is not repeated: the next is on its way."""
    is_up = shared.metrics.receiver_up.labels(receiver.name)
    latest: dict[int, Heartbeat] = {}
    passed_on, quiet_until = None, 0.0
    with closing(TopicReader(shared.kafka, Topics(shared.kafka.topic_prefix).health, shared.stop)) as reader:
        reader.start(reader.offsets_at(time.time() - FRESH_S))
        while not shared.stop.is_set():
            for stored in reader.read():
                with suppress(ValidationError):
                    beat = Heartbeat.model_validate_json(stored.value)
                    latest[beat.partition] = max(beat, latest.get(beat.partition, beat), key=lambda each: each.time)
            slowest = min(latest.values(), key=lambda each: each.time, default=None)
            if not slowest or len(latest) < slowest.partitions or slowest.time == passed_on:
                continue
            if time.time() - slowest.time.timestamp() < FRESH_S and time.monotonic() >= quiet_until:
                passed_on = slowest.time
                try:
                    receiver.beat(slowest)
                except (RefusedError, UnavailableError) as error:
                    is_up.set(0)
                    quiet_until = time.monotonic() + getattr(error, "retry_after_s", 0)
                    log.warning("Cannot pass the heartbeat to %s: %s.", receiver.name, error)
                else:
                    is_up.set(1)
                    shared.metrics.delivered.labels(receiver.name).inc()
