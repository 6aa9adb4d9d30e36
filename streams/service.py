"""Runs `process`: a worker, and a new one whenever a topic has grown or has been made anew."""

import asyncio
import logging
import tempfile
import threading
import time

from aiokafka.errors import KafkaError

from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.broker.topics import Topics
from gpuvigil.broker.watch import TopicWatch
from gpuvigil.schemas.base import collect_garbage_rarely
from gpuvigil.schemas.errors import GpuvigilError, UnreachableError
from gpuvigil.streams.metrics import WorkerMetrics
from gpuvigil.streams.watchdog import Watchdog
from gpuvigil.streams.worker import Worker, WorkerOptions

log = logging.getLogger(__name__)

# Whoever deleted a topic gets this long to make it anew, with the settings that they want.
REMAKE_AFTER_S = 60.0


def run_worker(settings: KafkaSettings, options: WorkerOptions, stop: threading.Event) -> None:
    """Returns once `stop` is set."""
    topics = Topics(settings.topic_prefix)
    watch, metrics = TopicWatch(settings, [*topics.of_stages, topics.alerts]), WorkerMetrics(topics)
    watchdog = Watchdog(options.stuck_after_s) if options.stuck_after_s else None
    if options.registry:
        options.registry.register(metrics)

    async def main() -> None:
        with tempfile.TemporaryDirectory(prefix="gpuvigil-") as datadir:
            await Worker(settings, options, watch, metrics, watchdog, datadir).run(stop)

    collect_garbage_rarely()
    while _await_topics(watch, options, stop):
        try:
            asyncio.run(main())
        except UnreachableError as error:
            log.warning("%s", error)
        except KafkaError as error:
            raise GpuvigilError(
                f"Kafka failed the worker: {error}. "
                "Check the broker, and the ACLs that `gpuvigil topics --print` lists."
            ) from error
        finally:
            metrics.is_kafka_up = False
            if watchdog:
                watchdog.cancel()
        if not stop.is_set():
            log.info("The topics have changed. Starting again from the checkpoints.")
            _prepare_if_whole(watch, options)


def _prepare_if_whole(watch: TopicWatch, options: WorkerOptions) -> None:
    """It may be one of the other topics that has gone."""
    if watch.refresh():
        options.prepare_topics()


def _await_topics(watch: TopicWatch, options: WorkerOptions, stop: threading.Event) -> bool:
    remake_at, told = time.monotonic() + REMAKE_AFTER_S, set[str]()
    while not stop.is_set():
        if watch.refresh():
            return True
        for name in sorted(watch.missing - told):
            log.warning("%s has been deleted. Waiting for it to be made anew.", name)
        told |= watch.missing
        if watch.missing and time.monotonic() > remake_at:
            options.prepare_topics()
        stop.wait(0.5)
    return False
