"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from gpuvigil.collectors.recordings.options import DateOrder
from gpuvigil.schemas.errors import InputError

Config = Annotated[Path | None, Option(envvar="GPUVIGIL_CONFIG", metavar="FILE", help="A TOML file of settings.")]
Brokers = Annotated[str | None, Option(metavar="HOST:PORT", help="Kafka's address. Default: 127.0.0.1:9092.")]
TopicPrefix = Annotated[str | None, Option(metavar="NAME", help="What topic names start with. Default: gpu.")]
CreateTopics = Annotated[
    bool | None, Option("--create-topics/--no-create-topics", help="Create missing topics. Default: yes.")
]
Listen = Annotated[
    str | None, Option("--listen", metavar="[HOST:]PORT", help="Where to serve /metrics and /healthz, or off.")
]
Port = Annotated[int | None, Option(min=0, max=65535, metavar="N", help="The dashboard's port. Default: 9643.")]
History = Annotated[Path | None, Option(metavar="FILE", help="The history's file. Default: in state_dir.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line, and nothing else.")]
Cluster = Annotated[str | None, Option(metavar="NAME", help="The cluster's name in alerts.")]
Url = Annotated[
    str | None, Option("--url", metavar="URL", help="The address of `gpuvigil serve`. Default: the local one.")
]
OnlyCluster = Annotated[str | None, Option(metavar="NAME", help="Only this cluster. Default: all.")]
By = Annotated[str | None, Option(metavar="NAME", help="Who does it, for the history. Default: your login.")]
Reason = Annotated[str, Option(metavar="TEXT", help="Why, for the history.")]
Node = Annotated[
    str | None, Option(metavar="NAME", help="The node's name. Default: the host's, or a recording's file name.")
]
Interval = Annotated[
    float | None, Option(metavar="SECONDS", help="Time between samples: live, or in a recording that has no times.")
]
Count = Annotated[int | None, Option(min=1, metavar="N", help="Stop after N records.")]
Zone = Annotated[str, Option("--tz", metavar="ZONE", help="The zone of recorded times that name none.")]
Order = Annotated[DateOrder | None, Option(help="How to read a recorded date such as 01/02/2026.")]
Columns = Annotated[
    str | None, Option(metavar="NAMES", help="The columns of a CSV with no header, as they were given to --query-gpu.")
]
Renames = Annotated[
    list[str] | None, Option("--map", metavar="OLD=NEW", help="What a column means, as in 'T1=temperature.gpu'.")
]
Start = Annotated[
    str | None, Option(metavar="TIME", help="When a recording with no dates began. For dmesg, when the node booted.")
]
Dcgm = Annotated[
    list[str] | None, Option(metavar="URL...", help="Scrape these dcgm-exporters instead of reading this node.")
]
DcgmTargets = Annotated[
    str | None, Option(metavar="FILE|URL", help="Scrape those in this list of file_sd or http_sd, as it changes.")
]
DcgmPods = Annotated[bool, Option("--dcgm-pods", help="Scrape dcgm-exporter's pods in Kubernetes, as they change.")]
# typer gives an option one value, so those after the first arrive as arguments.
More = Annotated[list[str] | None, Argument(hidden=True, metavar="MORE")]


def continued(flag: str, values: list[str] | None, more: list[str] | None) -> list[str]:
    if more and not values:
        raise InputError(f"Unexpected argument. Put {flag} before it, or see --help.")
    return [*(values or ()), *(more or ())]
