import secrets
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Annotated

from pydantic import SecretStr
from typer import Option

from gpuvigil.broker.publisher import Publisher
from gpuvigil.commands import options
from gpuvigil.commands.running import listen, new_monitor, prepare_topics, stop_on_signal
from gpuvigil.config import Settings, load_settings
from gpuvigil.display import plural, say
from gpuvigil.reloading import Reloading
from gpuvigil.schemas.alerts import Alert, Subject
from gpuvigil.schemas.errors import GpuvigilError, InputError, UnreachableError
from gpuvigil.schemas.kinds import Action, Severity
from gpuvigil.sinks.settings import NotifySettings, ReceiverSettings, ReceiverType, numbered_name

if TYPE_CHECKING:
    from gpuvigil.sinks.context import Work
    from gpuvigil.sinks.receivers.base import Receiver

NOTIFY_PORT = 9642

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
    flags = {"brokers": brokers, "topic_prefix": topic_prefix, "create_topics": create_topics, "cluster": cluster}
    load = partial(load_settings, config, listen=address, **flags)
    urls: dict[ReceiverType, Urls] = {"alertmanager": alertmanager, "webhook": webhook, "dead_man": dead_man}
    if test:
        settings = load().model_copy(update={"actions": None})
        _send_test_alert(_receivers(urls, settings), settings)
    else:
        _serve(Reloading(config, load, partial(_works, urls), [*NotifySettings.model_fields, "url"]))


def _receivers(urls: dict[ReceiverType, Urls], settings: Settings) -> list["Receiver"]:
    from gpuvigil.sinks.receivers import receiver_for

    receivers = [receiver_for(each, settings.url) for each in (*settings.receivers, *_from_flags(urls, settings))]
    if not (receivers or settings.actions):
        raise InputError("There is no receiver. Pass --alertmanager or --webhook, or see docs/notifications.md.")
    return receivers


def _from_flags(urls: dict[ReceiverType, Urls], settings: Settings) -> list[ReceiverSettings]:
    taken, from_flags = {each.name for each in settings.receivers}, []
    for kind, given in urls.items():
        for number, url in enumerate(given or (), 1):
            name = numbered_name(kind, number)
            if name in taken:
                raise InputError(f"The config has a receiver named {name} too. Rename it, or leave the flag out.")
            secret = settings.webhook_secret if kind == "webhook" else None
            from_flags.append(ReceiverSettings(name=name, type=kind, url=SecretStr(url or "-"), secret=secret))
    return from_flags


def _works(urls: dict[ReceiverType, Urls], settings: Settings) -> list["Work"]:
    from gpuvigil.sinks.actions.runner import action_work
    from gpuvigil.sinks.service import receiver_work

    receivers, topics, actions = _receivers(urls, settings), settings.topics, settings.actions
    works = [action_work(actions, settings.cluster)] if actions else []
    prepare_topics(settings, [topics.alerts, topics.health, topics.dead_letters, *[topics.actions] * bool(actions)])
    keeps_log = bool(receivers) and _has_deliveries_topic(settings)
    mode = "off" if not actions else f"{'a dry run' if actions.dry_run else 'ON'} for cluster {settings.cluster}"
    say(f"Receivers: {', '.join(each.name for each in receivers) or 'none'}. Actions are {mode}.")
    return [*(receiver_work(each, keeps_log=keeps_log) for each in receivers), *works]


def _has_deliveries_topic(settings: Settings) -> bool:
    """Pages must go on where someone else has yet to create it."""
    from gpuvigil.sinks.deliveries import warn_of_no_log

    try:
        prepare_topics(settings, [settings.topics.deliveries])
    except UnreachableError:
        raise
    except GpuvigilError as error:
        warn_of_no_log(error)
        return False
    return True


def _serve(works: Reloading[list["Work"]]) -> None:
    from gpuvigil.sinks.context import NotifyContext
    from gpuvigil.sinks.metrics import NotifyMetrics
    from gpuvigil.sinks.service import run_notify

    stop, settings = stop_on_signal(), works.settings
    monitor = new_monitor("notify", settings)
    context = NotifyContext(settings, Publisher(settings), NotifyMetrics(monitor.registry), stop)
    listen(monitor, settings, NOTIFY_PORT)
    works.watch(monitor.registry, stop)
    run_notify(works.current, context, settings.session_timeout_s, monitor.note_progress)


def _send_test_alert(receivers: Sequence["Receiver"], settings: Settings) -> None:
    now, failed = datetime.now(UTC), 0
    alert = Alert(
        id=secrets.token_hex(8),
        revision=0,
        state="firing",
        kind="test",
        category="test",
        severity=Severity.INFO,
        time=now,
        started_at=now,
        cluster=settings.cluster,
        subjects=[Subject(node=settings.node)],
        summary=f"This is a test of gpuvigil notify on {settings.node}. No GPU is at fault.",
        action=Action.WATCH,
        runbook="There is nothing to do but close it.",
    )
    for receiver in receivers:
        try:
            receiver.send(alert, None)
            say(f"{receiver.name}: delivered.")
        except GpuvigilError as error:
            failed += 1
            say(f"{receiver.name}: failed: {error}.")
    if failed:
        raise GpuvigilError(f"{failed} of {plural(len(receivers), 'receiver')} did not take the test.")
