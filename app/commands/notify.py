from functools import partial
from typing import Annotated

from typer import Option

from gpuvigil.commands import options
from gpuvigil.config import load_settings
from gpuvigil.reloading import Reloading
from gpuvigil.sinks.settings import NotifySettings, ReceiverType

Urls = list[str] | None


def notify(
    alertmanager: Annotated[Urls, Option(metavar="URL", help="Send all alerts there. Repeat it for each peer.")] = None,
    webhook: Annotated[Urls, Option(metavar="URL", help="Post all alerts there, as JSON.")] = None,
    dead_man: Annotated[Urls, Option(metavar="URL", help="Call this every 30 s while the pipeline works.")] = None,
    test: Annotated[bool, Option("--test", help="Send one alert to each receiver, and exit. Needs no broker.")] = False,
    cluster: Annotated[str | None, Option(metavar="NAME", help="The cluster that actions are for.")] = None,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    create_topics: options.CreateTopics = None,
    address: options.Listen = None,
    config: options.Config = None,
) -> None:
    """Deliver alerts to Alertmanager, Slack, PagerDuty or a webhook, and act on them if the config says so."""
    from gpuvigil.notify import receivers_of, run_works, send_test_alert, works_of

    flags = {"brokers": brokers, "topic_prefix": topic_prefix, "create_topics": create_topics, "cluster": cluster}
    load = partial(load_settings, config, listen=address, **flags)
    urls: dict[ReceiverType, Urls] = {"alertmanager": alertmanager, "webhook": webhook, "dead_man": dead_man}
    if test:
        settings = load().model_copy(update={"actions": None})
        send_test_alert(receivers_of(urls, settings), settings)
    else:
        run_works(Reloading(config, load, partial(works_of, urls), [*NotifySettings.model_fields, "url"]))
