import sys
from collections.abc import Iterable
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Annotated

from typer import Option

from gpuvigil.collectors.feed import Feed
from gpuvigil.collectors.nvml.source import nvml_records
from gpuvigil.commands import options
from gpuvigil.commands.recorded import Coverage, open_recording
from gpuvigil.commands.running import HealthFile, prepare_topics, stop_on_signal, until
from gpuvigil.config import Settings, load_settings
from gpuvigil.display import plural, say
from gpuvigil.schemas.telemetry import Telemetry


def collect(
    files: Annotated[
        list[Path] | None, Option("--from", metavar="FILE", help="Publish a recording instead. May be repeated.")
    ] = None,
    stdout: Annotated[bool, Option("--stdout", help="Print the records as JSON Lines, with no broker.")] = False,
    count: options.Count = None,
    interval: options.Interval = None,
    cluster: options.Cluster = None,
    node: options.Node = None,
    zone: options.Zone = "UTC",
    date_order: options.Order = None,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    create_topics: options.CreateTopics = None,
    config: options.Config = None,
) -> None:
    """Publish this node's GPUs to Kafka."""
    settings = load_settings(
        config,
        brokers=brokers,
        topic_prefix=topic_prefix,
        create_topics=create_topics,
        cluster=cluster,
        node=node,
        interval_s=interval,
    )
    if not files:
        _collect_live(settings, count, stdout=stdout)
        return
    records = islice(open_recording(files, cluster, node, zone, date_order), count)
    if stdout:
        _print(records)
    else:
        publish_recording(settings, until(stop_on_signal(), records))


def _collect_live(settings: Settings, count: int | None, *, stdout: bool) -> None:
    with closing(nvml_records(settings.cluster, settings.node, settings.labels, settings.interval_s)) as source:
        first = next(source)
        records = HealthFile(settings.health_file).watching(islice(chain([first], source), count))
        if stdout:
            _print(until(stop_on_signal(), records))
            return
        prepare_topics(settings, telemetry_only=True)
        feed, stop = Feed(settings), stop_on_signal()
        say(f"Publishing {plural(len(first.gpus), 'GPU')} of {settings.node} to {settings.brokers}.")
        feed.publish_live(until(stop, records))
    feed.finish()


def publish_recording(settings: Settings, records: Iterable[Telemetry]) -> None:
    partitions = prepare_topics(settings, telemetry_only=True)
    feed, coverage = Feed(settings), Coverage()
    feed.publish_recording(HealthFile(settings.health_file).watching(coverage.counting(records)), partitions)
    feed.finish()
    say(f"Published {coverage}.")


def _print(records: Iterable[Telemetry]) -> None:
    for record in records:
        sys.stdout.buffer.write(record.encode() + b"\n")
        sys.stdout.flush()
