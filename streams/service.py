"""Runs `process`: a worker, and a new one whenever a topic has grown or was made anew, or Kafka has timed out."""

import asyncio
import logging
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from aiokafka.errors import KafkaError, KafkaTimeoutError, RequestTimedOutError

from gpuvigil.broker.registry import registry_for
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.broker.topics import Topics
from gpuvigil.broker.watch import TopicWatch
from gpuvigil.schemas.base import collect_garbage_rarely
from gpuvigil.schemas.errors import GpuvigilError, UnreachableError
from gpuvigil.streams.metrics import WorkerMetrics
from gpuvigil.streams.open_alerts import keep_open_alerts
from gpuvigil.streams.optional_topics import OptionalTopic
from gpuvigil.streams.watchdog import Watchdog
from gpuvigil.streams.worker import SHUTDOWN_S, Worker, WorkerOptions

log = logging.getLogger(__name__)

# Whoever deleted a topic gets this long to make it anew, with the settings that they want.
REMAKE_AFTER_S = 60.0


def run_worker(settings: KafkaSettings, options: WorkerOptions, stop: threading.Event) -> None:
    """Returns once `stop` is set."""
    topics, has_ended = Topics(settings.topic_prefix), threading.Event()
    open_alerts, features = (
        OptionalTopic(settings, name, options.prepare_topics) for name in (topics.open_alerts, topics.features)
    )
    in_use = [open_alerts, *[features] * options.publish_features]
    metrics = WorkerMetrics(topics, in_use)
    if options.registry:
        options.registry.register(metrics)
    if registry := registry_for(settings):
        registry.register([*topics.for_workers, *(topic.name for topic in in_use)])
    for topic in in_use:
        topic.connect()

    def owns_first_partition() -> bool:
        return any(partition.name == "node/0" for partition in [*metrics.owned()])

    tasks = [partial(keep_open_alerts, settings, open_alerts, owns_first_partition, has_ended)]
    tasks += [partial(topic.keep_ready, has_ended) for topic in in_use]
    threads = [threading.Thread(target=task, daemon=True) for task in tasks]
    for thread in threads:
        thread.start()
    try:
        _run_workers(settings, options, metrics, features, stop)
    finally:
        has_ended.set()
        for thread in threads:
            thread.join(SHUTDOWN_S)


def _run_workers(
    settings: KafkaSettings,
    options: WorkerOptions,
    metrics: WorkerMetrics,
    features: OptionalTopic,
    stop: threading.Event,
) -> None:
    topics = Topics(settings.topic_prefix)
    watch = TopicWatch(settings, [*topics.of_stages, topics.alerts])
    watchdog = Watchdog(options.stuck_after_s) if options.stuck_after_s else None
    prepare = partial(options.prepare_topics, topics.for_workers)

    async def main() -> None:
        with tempfile.TemporaryDirectory(prefix="gpuvigil-") as datadir:
            await Worker(settings, options, watch, metrics, watchdog, features, datadir).run(stop)

    collect_garbage_rarely()
    while _await_topics(watch, prepare, stop):
        found, cause = dict(watch.topics), "The topics have changed."
        try:
            asyncio.run(main())
        except UnreachableError as error:
            cause = str(error)
        except (KafkaTimeoutError, RequestTimedOutError):
            cause = "A broker did not answer in time."
        except (GpuvigilError, KafkaError) as error:
            # The watch is a few seconds late, so a failure may be the first sign that a topic has changed.
            watch.refresh()
            if not watch.differs_from(found):
                _give_up(error)
        finally:
            metrics.is_kafka_up = False
            if watchdog:
                watchdog.cancel()
        if not stop.is_set():
            log.warning("%s Starting again from the checkpoints.", cause)
            # It may be one of the other topics that has gone.
            if watch.refresh():
                prepare()


def _give_up(error: Exception) -> NoReturn:
    if isinstance(error, KafkaError):
        raise GpuvigilError(
            f"Kafka failed the worker: {error}. Check the broker, and the ACLs that `gpuvigil topics --print` lists."
        ) from error
    raise error


def _await_topics(watch: TopicWatch, prepare: Callable[[], object], stop: threading.Event) -> bool:
    remake_at, told = time.monotonic() + REMAKE_AFTER_S, set[str]()
    while not stop.is_set():
        if watch.refresh():
            return True
        for name in sorted(watch.missing - told):
            log.warning("%s has been deleted. Waiting for it to be made anew.", name)
        told |= watch.missing
        if watch.missing and time.monotonic() > remake_at:
            prepare()
        stop.wait(0.5)
    return False
