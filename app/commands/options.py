"""The flags that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

from gpuvigil.collectors.recordings.rows import DateOrder

Config = Annotated[Path | None, Option(envvar="GPUVIGIL_CONFIG", metavar="FILE", help="A TOML file of settings.")]
Brokers = Annotated[str | None, Option(metavar="HOST:PORT", help="Kafka's address. Default: 127.0.0.1:9092.")]
TopicPrefix = Annotated[str | None, Option(metavar="NAME", help="What topic names start with. Default: gpu.")]
CreateTopics = Annotated[
    bool | None, Option("--create-topics/--no-create-topics", help="Create missing topics. Default: yes.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object a line, and nothing else.")]
Cluster = Annotated[str | None, Option(metavar="NAME", help="The cluster's name in alerts.")]
Node = Annotated[
    str | None, Option(metavar="NAME", help="The node's name. Default: the host's, or a recording's file name.")
]
Interval = Annotated[float | None, Option(metavar="SECONDS", help="Time between samples. Default: 1.")]
Count = Annotated[int | None, Option(min=1, metavar="N", help="Stop after N records.")]
Zone = Annotated[str, Option("--tz", metavar="ZONE", help="The zone of recorded times that name none.")]
Order = Annotated[DateOrder | None, Option(help="How to read a recorded date such as 01/02/2026.")]
