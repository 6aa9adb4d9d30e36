from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpuvigil.commands import options
from gpuvigil.config import load_settings
from gpuvigil.flags import check_html_path, period, read_options
from gpuvigil.replay.local_run import LocalRun
from gpuvigil.replay.recorded import open_recording, read_history
from gpuvigil.schemas.errors import InputError

_FILES = "Output of nvidia-smi or DCGM, kernel logs, bug reports, other CSV or JSON Lines, or archives of these."


def replay(
    files: Annotated[list[Path] | None, Argument(metavar="FILE...", help=_FILES)] = None,
    prometheus: Annotated[str | None, Option(metavar="URL", help="Read DCGM's history there instead.")] = None,
    brokers: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Read the telemetry in this Kafka instead.")
    ] = None,
    since: Annotated[str | None, Option(metavar="TIME", help="Its start, as 7d or a date. Default: 1d.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Its end. Default: now.")] = None,
    selector: Annotated[str | None, Option(metavar="LABELS", help="Which series, as in 'cluster=\"a\"'.")] = None,
    tenant: Annotated[str | None, Option("--prometheus-tenant", metavar="NAME", help="For Mimir or Thanos.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Also write a page with a picture of each alert.")] = None,
    as_json: options.Json = False,
    cluster: options.Cluster = None,
    node: options.Node = None,
    zone: options.Zone = "UTC",
    date_order: options.Order = None,
    columns: options.Columns = None,
    renames: options.Renames = None,
    start: options.Start = None,
    interval: options.Interval = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Print the alerts that recordings, or the history in Prometheus or Kafka, would have raised."""
    settings = load_settings(
        config,
        cluster=cluster,
        node=node,
        interval_s=interval,
        brokers=brokers,
        topic_prefix=topic_prefix,
        prometheus_tenant=tenant,
    )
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
    if html:
        check_html_path(html)
    from_kafka = bool(brokers or (since and not files and not prometheus))
    if bool(files) + bool(prometheus) + from_kafka != 1:
        raise InputError("Name the files to replay, or else pass --prometheus or --brokers. See --help.")
    if (files and (since or until)) or (selector and not prometheus):
        raise InputError("--since and --until go with --prometheus or --brokers, and --selector with --prometheus.")
    if from_kafka:
        from gpuvigil.replay.backtest import back_test

        start_s, end_s = period(since or "1d", until, reading)
        back_test(settings, start_s, end_s + (not until), as_json=as_json, html=html)
    elif prometheus:
        history = read_history(prometheus, since or "1d", until, selector, reading, settings)
        LocalRun(settings, ["dcgm"], as_json=as_json, html=html).play(history)
    else:
        recording = open_recording(files or (), reading)
        LocalRun(settings, recording.formats, as_json=as_json, html=html).play(recording)
