from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpuvigil.commands import options
from gpuvigil.commands.local_engine import run_engine
from gpuvigil.commands.recorded import open_recording, read_history, read_options
from gpuvigil.config import load_settings
from gpuvigil.schemas.errors import InputError

_FILES = "Any output of nvidia-smi, dcgm-exporter scrapes, DCGM CSV, kernel logs, or gpuvigil's JSON Lines."


def replay(
    files: Annotated[list[Path] | None, Argument(metavar="FILE...", help=_FILES)] = None,
    prometheus: Annotated[str | None, Option(metavar="URL", help="Read DCGM's history there instead.")] = None,
    since: Annotated[str | None, Option(metavar="TIME", help="Its start, as 7d or a date. Default: 1d.")] = None,
    until: Annotated[str | None, Option(metavar="TIME", help="Its end. Default: now.")] = None,
    selector: Annotated[str | None, Option(metavar="LABELS", help="Which series, as in 'cluster=\"a\"'.")] = None,
    as_json: options.Json = False,
    cluster: options.Cluster = None,
    node: options.Node = None,
    zone: options.Zone = "UTC",
    date_order: options.Order = None,
    columns: options.Columns = None,
    renames: options.Renames = None,
    start: options.Start = None,
    interval: options.Interval = None,
    config: options.Config = None,
) -> None:
    """Print the alerts that recordings, or the history in Prometheus, would have raised. Needs no broker."""
    settings = load_settings(config, cluster=cluster, node=node, interval_s=interval)
    reading = read_options(
        cluster=cluster,
        node=node,
        zone=zone,
        date_order=date_order,
        columns=columns,
        renames=renames,
        start=start,
        interval_s=interval,
    )
    if bool(files) == bool(prometheus):
        raise InputError("Name the files to replay, or else pass --prometheus. See --help.")
    if prometheus:
        records = read_history(prometheus, since or "1d", until, selector, reading, settings)
    elif since or until or selector:
        raise InputError("--since, --until and --selector go with --prometheus.")
    else:
        records = open_recording(files or (), reading)
    run_engine(records, settings, as_json=as_json, live=False)
