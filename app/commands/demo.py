import logging
import math
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import starmap
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gpuvigil.broker.embedded import embedded_broker
from gpuvigil.broker.subscriber import follow
from gpuvigil.broker.topics import Topics
from gpuvigil.collectors.feed import RecordingPublisher
from gpuvigil.commands import options
from gpuvigil.commands.running import new_monitor, prepare_topics, stop_on_signal
from gpuvigil.commands.serve import SERVE_PORT
from gpuvigil.config import Settings, load_settings
from gpuvigil.display import AlertPrinter, say
from gpuvigil.listening import LOOPBACK, Address
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.timeline import as_recording

if TYPE_CHECKING:
    from gpuvigil.simulator.fleet import Fleet

GPUS, MAX_GPUS = 48, 2000
SECONDS = 60
SPEED = 30
SEED = 3
# One process runs everything, so a larger fleet is sampled less often.
GPUS_AT_1_HZ, LONGEST_STEP_S = 64, 10
PAST_S, PAST_STEP_S = 30 * 3600, 1200
MADE_UP_PRICES = {"*H100*": 2.5, "*A100*": 1.5, "*": 0.5}

HasReached = Callable[[datetime], bool]


def demo(
    seconds: Annotated[int | None, Option(min=1, metavar="N", help="How long to run. Default: about 60.")] = None,
    gpus: Annotated[int, Option(min=GPUS, max=MAX_GPUS, metavar="N", help="The size of the fleet.")] = GPUS,
    as_json: options.Json = False,
    port: options.Port = None,
    brokers: Annotated[str | None, Option(metavar="HOST:PORT", help="Use this Kafka, not the embedded one.")] = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Run a simulated fleet through the whole pipeline. Needs no GPU and no broker."""
    stop = stop_on_signal()
    with ExitStack() as stack:
        if brokers:
            # A separate topic prefix, so that subscribers to real alerts get no simulated ones.
            settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix or "gpu-demo")
        else:
            # Built without the environment, whose TLS and SASL settings are for another broker.
            settings = Settings.model_construct(brokers=stack.enter_context(embedded_broker(Topics("gpu"))))
        partitions = prepare_topics(settings, settings.topics.for_workers)
        kafka = f"Kafka at {settings.brokers}, topics {settings.topic_prefix}.*" if brokers else "embedded Kafka"
        say(f"This fleet is simulated: {gpus:,} GPUs at {SPEED} times real time, some of them about to go wrong.")
        lasts = f"{seconds} s" if seconds else "about a minute"
        say(f"collector -> {kafka} -> Faust worker -> alerts. It runs for {lasts}; Ctrl-C stops.")
        start = datetime.now(UTC).replace(microsecond=0)
        url, has_reached = stack.enter_context(_dashboard(settings, port, _past(gpus, start)))
        say(f"The dashboard is at {url}{'' if settings.gpu_hour_prices else ', with made-up prices'}.")
        printer = AlertPrinter(as_json=as_json)
        _run(settings, partitions, _fleet(gpus, start), seconds, printer, stop, has_reached, embedded=not brokers)
        say(f"The simulated fleet raised {printer.tally()}.")
        say("Next: `gpuvigil replay LOG` on a log of your own, or `gpuvigil watch` on a machine with GPUs.")
        if not (stop.is_set() or seconds or as_json) and sys.stdout.isatty():
            say(f"The dashboard stays at {url} until Ctrl-C.")
            stop.wait()


def _fleet(gpus: int, start: datetime) -> "Fleet":
    from gpuvigil.simulator.demo_faults import DEMO_FAULTS
    from gpuvigil.simulator.fleet import Fleet

    return Fleet(gpus, SEED, DEMO_FAULTS, min(math.ceil(gpus / GPUS_AT_1_HZ), LONGEST_STEP_S), start)


def _past(gpus: int, until: datetime) -> list[Summary]:
    """A quiet day and more of the same fleet, so that there are ended jobs to find, and costs to add up."""
    from gpuvigil.models.node.stage import Logged, NodeStage
    from gpuvigil.simulator.demo_faults import DEMO_FAULTS
    from gpuvigil.simulator.fleet import Fleet

    # The faults decide which hardware is drawn, so they are only put off.
    faults = [replace(each, start_s=each.start_s + 2 * PAST_S) for each in DEMO_FAULTS]
    fleet = Fleet(gpus, SEED, faults, PAST_STEP_S, until - timedelta(seconds=PAST_S), first_job=500)
    log = starmap(Logged, enumerate(as_recording(fleet.records(PAST_S), "past")))
    return [each for each in NodeStage(0, 1).process(log) if isinstance(each, Summary)]


@contextmanager
def _dashboard(settings: Settings, port: int | None, past: list[Summary]) -> Iterator[tuple[str, HasReached]]:
    """Serves the dashboard, with its history in memory. Yields its address, and how far it has seen the worker get."""
    from gpuvigil.dashboard.database import Database
    from gpuvigil.dashboard.ingest import Ingest
    from gpuvigil.dashboard.present import ReceivedSummary
    from gpuvigil.dashboard.store import Store
    from gpuvigil.web import start_dashboard

    priced = settings.model_copy(update={"gpu_hour_prices": settings.gpu_hour_prices or MADE_UP_PRICES})
    store, monitor, done = Store(Database.open(None), priced), new_monitor("demo", settings), threading.Event()
    store.add([ReceivedSummary(each, 0) for each in past])
    address = Address(LOOPBACK, SERVE_PORT if port is None else port)
    with ThreadPoolExecutor(1) as thread:
        server = start_dashboard(store, monitor, address, token=None, or_any_port=port is None)
        reading = thread.submit(Ingest(settings, store, monitor.registry).run, done, monitor.note_progress)

        def has_reached(moment: datetime) -> bool:
            # A recording ends with a ranking. If the reading has failed, there is nothing to wait for.
            return reading.done() or any(each.time >= moment for each in list(store.present.rankings.values()))

        try:
            yield server.url, has_reached
        finally:
            done.set()
            server.shutdown()
    reading.result()


def _run(
    settings: Settings,
    partitions: int,
    fleet: "Fleet",
    seconds: int | None,
    printer: AlertPrinter,
    stop: threading.Event,
    has_reached: HasReached,
    *,
    embedded: bool,
) -> None:
    """Every part runs as a thread of this process, so no process can outlive the demo.

    Without `seconds` it ends with the worker's last window, which on a busy machine comes well after its time.
    """
    from gpuvigil.plugins import load_detectors
    from gpuvigil.simulator.pacing import paced
    from gpuvigil.streams.service import run_worker
    from gpuvigil.streams.worker import WorkerOptions

    done = threading.Event()
    logging.getLogger("gpuvigil").setLevel(logging.WARNING)
    played_s = (seconds or SECONDS) * SPEED
    records = paced(fleet.records(played_s), SPEED, done)
    last_sample = fleet.start + timedelta(seconds=(played_s // fleet.step_s - 1) * fleet.step_s)
    detectors = load_detectors(settings)
    worker_options = WorkerOptions(
        lambda: prepare_topics(settings, settings.topics.for_workers),
        lambda: detectors,
        settings.max_nodes_per_partition,
        settings.session_timeout_s,
        checkpoint_interval_s=None if embedded else settings.checkpoint_interval_s,
    )
    ends_at = time.monotonic() + (seconds or math.inf)
    feed = RecordingPublisher(settings)
    with closing(follow(settings, from_beginning=embedded)) as alerts, ThreadPoolExecutor() as threads:
        next(alerts)
        publishing = threads.submit(feed.publish_recording, records, partitions)
        parts = [threads.submit(run_worker, settings, worker_options, done), publishing]
        try:
            for alert in alerts:
                if alert:
                    printer.show(alert)
                failed = any(part.done() and part.exception() for part in parts)
                is_played = not alert and publishing.done() and has_reached(last_sample)
                if failed or is_played or stop.is_set() or time.monotonic() > ends_at:
                    break
        finally:
            done.set()
        for part in parts:
            part.result()
    feed.finish()
