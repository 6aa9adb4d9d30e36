"""Forwards the pipeline's heartbeat to a dead man's switch, as long as every partition has a recent one."""

import logging
import time
from contextlib import closing, suppress

from pydantic import ValidationError

from gpuvigil.broker.reader import TopicReader
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.health import Heartbeat
from gpuvigil.sinks.context import NotifyContext
from gpuvigil.sinks.http import RefusedError, UnavailableError
from gpuvigil.sinks.receivers.webhook import DeadMan

log = logging.getLogger(__name__)

MAX_AGE_S = 180.0


def forward_heartbeats(receiver: DeadMan, context: NotifyContext) -> None:
    """A heartbeat that cannot be delivered is not retried, since the next one follows soon."""
    is_up = context.metrics.receiver_up.labels(receiver.name)
    latest: dict[int, Heartbeat] = {}
    forwarded, retry_at = None, 0.0
    with closing(TopicReader(context.kafka, Topics(context.kafka.topic_prefix).health, context.stop)) as reader:
        reader.start(reader.offsets_at(time.time() - MAX_AGE_S))
        while not context.stop.is_set():
            for stored in reader.read():
                with suppress(ValidationError):
                    beat = Heartbeat.model_validate_json(stored.value)
                    latest[beat.partition] = max(beat, latest.get(beat.partition, beat), key=lambda each: each.time)
            oldest = min(latest.values(), key=lambda each: each.time, default=None)
            if not oldest or len(latest) < oldest.partitions or oldest.time == forwarded:
                continue
            if time.time() - oldest.time.timestamp() < MAX_AGE_S and time.monotonic() >= retry_at:
                forwarded = oldest.time
                try:
                    receiver.send_heartbeat(oldest)
                except (RefusedError, UnavailableError) as error:
                    is_up.set(0)
                    retry_at = time.monotonic() + getattr(error, "retry_after_s", 0)
                    log.warning("Cannot pass the heartbeat to %s: %s.", receiver.name, error)
                else:
                    is_up.set(1)
                    context.metrics.delivered.labels(receiver.name).inc()
