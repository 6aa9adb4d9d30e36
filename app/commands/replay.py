from pathlib import Path
from typing import Annotated

from typer import Argument

from gpuvigil.commands import options
from gpuvigil.commands.local_engine import run_engine
from gpuvigil.commands.recorded import open_recording
from gpuvigil.config import load_settings


def replay(
    files: Annotated[list[Path], Argument(help="nvidia-smi CSV, long-format DCGM CSV, or gpuvigil's JSON Lines.")],
    as_json: options.Json = False,
    cluster: options.Cluster = None,
    node: options.Node = None,
    zone: options.Zone = "UTC",
    date_order: options.Order = None,
    config: options.Config = None,
) -> None:
    """Print the alerts that recordings would have raised. Needs no broker."""
    settings = load_settings(config, cluster=cluster, node=node)
    run_engine(open_recording(files, cluster, node, zone, date_order), settings, as_json=as_json, live=False)
