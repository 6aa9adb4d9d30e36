from contextlib import closing
from itertools import islice
from typing import Annotated

from typer import Option

from gpuvigil.broker.subscriber import follow
from gpuvigil.commands import options
from gpuvigil.commands.running import listen, new_monitor, stop_on_signal, until
from gpuvigil.config import load_settings
from gpuvigil.display import AlertPrinter, say


def alerts(
    from_beginning: Annotated[bool, Option("--from-beginning", help="Start with the oldest alert kept.")] = False,
    as_json: options.Json = False,
    count: options.Count = None,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    address: options.Listen = None,
    config: options.Config = None,
) -> None:
    """Follow the alerts topic."""
    settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix, listen=address)
    printer = AlertPrinter(as_json=as_json)
    with closing(follow(settings, from_beginning=from_beginning)) as updates:
        next(updates)  # It is connected now, or has raised.
        stop, monitor = stop_on_signal(), new_monitor("alerts", settings)
        listen(monitor, settings)
        earlier = "" if from_beginning else " For earlier alerts, pass --from-beginning."
        say(f"Following {settings.topics.alerts}.{earlier} Ctrl-C stops.")
        for alert in islice(monitor.watching(until(stop, updates), "alerts_read", "Alerts that were shown."), count):
            printer.show(alert)
