from functools import partial
from typing import Annotated

from typer import Option

from gpuvigil.commands import options
from gpuvigil.config import load_settings
from gpuvigil.net.listening import LOOPBACK, Address
from gpuvigil.serve.address import SERVE_PORT


def serve(
    port: options.Port = None,
    host: Annotated[str, Option(metavar="ADDRESS", help="Any other than loopback needs a token.")] = LOOPBACK,
    new_token: Annotated[bool, Option("--new-token", help="Generate a token, and print it in the address.")] = False,
    history: options.History = None,
    otlp: Annotated[str | None, Option(metavar="URL", help="Also send the metrics there, by OTLP over HTTP.")] = None,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    create_topics: options.CreateTopics = None,
    config: options.Config = None,
) -> None:
    """Keep the fleet's history, and serve the dashboard, its API and per-GPU metrics."""
    from gpuvigil.serve.service import run_serve

    load = partial(
        load_settings,
        config,
        brokers=brokers,
        topic_prefix=topic_prefix,
        create_topics=create_topics,
        history_file=history,
        otlp_url=otlp,
    )
    run_serve(config, load, Address(host.strip("[]"), SERVE_PORT if port is None else port), new_token=new_token)
