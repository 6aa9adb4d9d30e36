import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from typing import Annotated

from typer import Option

from gpuvigil.broker.embedded import embedded_broker
from gpuvigil.broker.subscriber import follow
from gpuvigil.broker.topics import Topics
from gpuvigil.collectors.feed import Feed
from gpuvigil.commands import options
from gpuvigil.commands.running import prepare_topics, stop_on_signal
from gpuvigil.config import Settings, load_settings
from gpuvigil.display import AlertPrinter, say

GPUS = 48
SPEED = 30
SEED = 3


def demo(
    seconds: Annotated[int, Option(min=1, metavar="N", help="How long to run, in real time.")] = 60,
    as_json: options.Json = False,
    brokers: Annotated[str | None, Option(metavar="HOST:PORT", help="Use this Kafka, not the embedded one.")] = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Run a simulated fleet through the whole pipeline. Needs no GPU and no broker."""
    stop = stop_on_signal()
    with ExitStack() as stack:
        if brokers:
            # A prefix of its own keeps simulated alerts from those who follow the real ones.
            settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix or "gpu-demo")
        else:
            # Built without the environment, whose TLS and SASL settings are for another broker.
            settings = Settings.model_construct(brokers=stack.enter_context(embedded_broker(Topics("gpu"))))
        partitions = prepare_topics(settings, Topics(settings.topic_prefix).of_workers)
        kafka = f"Kafka at {settings.brokers}, topics {settings.topic_prefix}.*" if brokers else "embedded Kafka"
        say(f"This fleet is simulated: {GPUS} GPUs at {SPEED} times real time, some of them about to go wrong.")
        say(f"collector -> {kafka} -> Faust worker -> alerts. It runs for {seconds} s; Ctrl-C stops.")
        printer = AlertPrinter(as_json=as_json)
        _run(settings, partitions, seconds, printer, stop, embedded=not brokers)
    say(f"The simulated fleet raised {printer.tally()}.")
    say("Next: `gpuvigil replay LOG` on a log of your own, or `gpuvigil watch` on a machine with GPUs.")


def _run(
    settings: Settings, partitions: int, seconds: int, printer: AlertPrinter, stop: threading.Event, *, embedded: bool
) -> None:
    """Everything is a thread of this process, so nothing can be left behind."""
    from gpuvigil.models.policy import Policy
    from gpuvigil.simulator.fleet import Fleet
    from gpuvigil.simulator.pacing import paced
    from gpuvigil.simulator.story import DEMO_FAULTS
    from gpuvigil.streams.worker import WorkerOptions, run_worker

    logging.getLogger("gpuvigil").setLevel(logging.WARNING)
    fleet = Fleet(GPUS, SEED, DEMO_FAULTS, start=datetime.now(UTC).replace(microsecond=0))
    records = paced(fleet.records(seconds * SPEED), SPEED, stop)
    worker_options = WorkerOptions(
        partitions,
        Policy(settings),
        settings.max_nodes_per_partition,
        settings.session_timeout_s,
        checkpoint_interval_s=None if embedded else settings.checkpoint_interval_s,
    )
    ends_at = time.monotonic() + seconds
    feed = Feed(settings)
    with closing(follow(settings, from_beginning=embedded)) as news, ThreadPoolExecutor() as threads:
        next(news)
        parts = [
            threads.submit(run_worker, settings, worker_options, stop),
            threads.submit(feed.publish_recording, records, partitions),
        ]
        try:
            for alert in news:
                if alert:
                    printer.show(alert)
                failed = any(part.done() and part.exception() for part in parts)
                if failed or stop.is_set() or time.monotonic() > ends_at:
                    break
        finally:
            stop.set()
        for part in parts:
            part.result()
    feed.finish()
