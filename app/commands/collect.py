import sys
import threading
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain, islice, tee
from pathlib import Path
from typing import Annotated

from typer import Option

from gpuvigil.collectors.feed import RecordingPublisher
from gpuvigil.collectors.spool import Spool
from gpuvigil.collectors.spool_publisher import SpoolPublisher
from gpuvigil.commands import options
from gpuvigil.commands.live import Targets, counted, exporters, this_node
from gpuvigil.commands.recorded import RecordCounts, open_recording, read_options
from gpuvigil.commands.running import listen, new_monitor, prepare_topics, stop_on_signal, until
from gpuvigil.config import Settings, load_settings
from gpuvigil.display import plural, say
from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.schemas.telemetry import Telemetry

COLLECT_PORT = 9640
SHUTDOWN_TIMEOUT_S = 2.0


def collect(
    more: options.More = None,
    dcgm: options.Dcgm = None,
    dcgm_targets: options.DcgmTargets = None,
    dcgm_pods: options.DcgmPods = False,
    goodbye: Annotated[
        bool | None, Option("--say-goodbye", help="When stopped, say that this node has left on purpose.")
    ] = None,
    files: Annotated[list[Path] | None, Option("--from", metavar="FILE...", help="Publish recordings instead.")] = None,
    stdout: Annotated[bool, Option("--stdout", help="Print the records as JSON Lines, with no broker.")] = False,
    count: options.Count = None,
    interval: options.Interval = None,
    cluster: options.Cluster = None,
    node: options.Node = None,
    zone: options.Zone = "UTC",
    date_order: options.Order = None,
    columns: options.Columns = None,
    renames: options.Renames = None,
    start: options.Start = None,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    create_topics: options.CreateTopics = None,
    address: options.Listen = None,
    config: options.Config = None,
) -> None:
    """Publish this node's GPUs to Kafka. SIGUSR1 releases the driver for a while, and SIGUSR2 reopens it."""
    settings = load_settings(
        config,
        brokers=brokers,
        topic_prefix=topic_prefix,
        create_topics=create_topics,
        cluster=cluster,
        node=node,
        interval_s=interval,
        say_goodbye=goodbye,
        listen=address,
    )
    if files and (dcgm or dcgm_targets or dcgm_pods):
        raise InputError("Pass --dcgm or --from, not both.")
    if not files:
        targets = Targets(options.continued("--dcgm or --from", dcgm, more), dcgm_targets, dcgm_pods).checked()
        _collect_live(settings, targets, count, stdout=stdout)
        return
    reading = read_options(
        cluster=cluster,
        node=node,
        zone=zone,
        date_order=date_order,
        columns=columns,
        renames=renames,
        start=start,
        interval_s=interval,
        site_metrics=settings.metrics,
    )
    records = islice(open_recording([*files, *map(Path, more or ())], reading), count)
    if stdout:
        _print(records)
    else:
        publish_recording("collect", settings, until(stop_on_signal(), records))


def _collect_live(settings: Settings, targets: Targets, count: int | None, *, stdout: bool) -> None:
    stop = stop_on_signal()
    saves = not stdout
    with (
        exporters(targets, settings, stop, saves_xids=saves)
        if targets
        else this_node(settings, stop, saves_cursor=saves) as source
    ):
        monitor = new_monitor("collect", settings)
        records: Iterator[Telemetry] = islice(counted(source, monitor), count)
        # Events that were missed may come before the first readings.
        records, ahead = tee(records)
        if not (first := next((each for each in ahead if each.gpus or not each.events), None)):
            return
        del ahead
        records = chain(records, _goodbye(first, stop))
        if stdout:
            listen(monitor, settings)
            _print(records)
            return
        spool = Spool(settings.state_dir, settings.topic_prefix, round(settings.spool_mb * 1e6))
        publisher = SpoolPublisher(settings, spool, lambda: _prepare_topic(settings))
        monitor.registry.register(publisher)
        listen(monitor, settings, default_port=COLLECT_PORT)
        what = targets or f"{plural(len(first.gpus), 'GPU')} of {settings.node}"
        say(f"Publishing {what} to {settings.brokers}.")
        for record in records:
            publisher.send(record)
    is_asked_to_stop = stop.is_set() and spool.path
    if left := publisher.finish(SHUTDOWN_TIMEOUT_S if is_asked_to_stop else settings.connect_timeout_s):
        outcome = f"they wait in {spool.path} for the next start" if spool.path else "they are lost"
        if not is_asked_to_stop:
            raise GpuvigilError(f"Kafka has not taken {plural(left, 'record')}: {outcome}. Check the broker.")
        say(f"Kafka has not taken {plural(left, 'record')}: {outcome}.")


def _goodbye(first: Telemetry, stop: threading.Event) -> Iterator[Telemetry]:
    """The last record of a collector that has promised one, if it was told to stop."""
    if first.goodbye is False and stop.is_set():
        yield Telemetry(cluster=first.cluster, node=first.node, time=datetime.now(UTC), gpus=[], goodbye=True)


def publish_recording(command: str, settings: Settings, records: Iterator[Telemetry]) -> None:
    partitions = _prepare_topic(settings)
    feed, coverage, monitor = RecordingPublisher(settings), RecordCounts(), new_monitor(command, settings)
    listen(monitor, settings)
    feed.publish_recording(counted(coverage.counting(records), monitor), partitions)
    feed.finish()
    say(f"Published {coverage}.")


def _prepare_topic(settings: Settings) -> int:
    return prepare_topics(settings, [settings.topics.telemetry])


def _print(records: Iterable[Telemetry]) -> None:
    for record in records:
        sys.stdout.buffer.write(record.encode() + b"\n")
        sys.stdout.flush()
