from itertools import islice
from pathlib import Path
from typing import Annotated

from typer import Option

from gpuvigil.collect.publishing import collect_live, print_records, publish_recording
from gpuvigil.collect.sources import Targets
from gpuvigil.commands import options
from gpuvigil.config import load_settings
from gpuvigil.flags import read_options
from gpuvigil.replay.recorded import open_recording
from gpuvigil.running import stop_on_signal, until
from gpuvigil.schemas.errors import InputError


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
        collect_live(settings, targets, count, stdout=stdout)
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
        print_records(records)
    else:
        publish_recording("collect", settings, until(stop_on_signal(), records))
