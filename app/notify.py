"""Sets up the receivers and actions of `notify` from its config and flags, and runs them."""

import secrets
from collections.abc import Sequence
from datetime import UTC, datetime

from pydantic import SecretStr

from gpuvigil.broker.publisher import Publisher
from gpuvigil.config import Settings
from gpuvigil.display import plural, say
from gpuvigil.reloading import Reloading
from gpuvigil.running import listen, new_monitor, prepare_topics, stop_on_signal
from gpuvigil.schemas.alerts import Alert, Subject
from gpuvigil.schemas.errors import GpuvigilError, InputError, UnreachableError
from gpuvigil.schemas.kinds import Action, Severity
from gpuvigil.sinks.actions.runner import action_work
from gpuvigil.sinks.context import NotifyContext, Work
from gpuvigil.sinks.deliveries import warn_of_no_log
from gpuvigil.sinks.metrics import NotifyMetrics
from gpuvigil.sinks.receivers import receiver_for
from gpuvigil.sinks.receivers.base import Receiver
from gpuvigil.sinks.service import receiver_work, run_notify
from gpuvigil.sinks.settings import ReceiverSettings, ReceiverType, numbered_name

NOTIFY_PORT = 9642


UrlFlags = dict[ReceiverType, list[str] | None]


def receivers_of(urls: UrlFlags, settings: Settings) -> list[Receiver]:
    receivers = [
        receiver_for(receiver, settings.url) for receiver in (*settings.receivers, *_from_flags(urls, settings))
    ]
    if not (receivers or settings.actions):
        raise InputError(
            "There is no receiver. Pass --alertmanager or --webhook, or see docs/operate/notifications.md."
        )
    return receivers


def _from_flags(urls: UrlFlags, settings: Settings) -> list[ReceiverSettings]:
    taken, from_flags = {receiver.name for receiver in settings.receivers}, []
    for kind, given in urls.items():
        for number, url in enumerate(given or (), 1):
            name = numbered_name(kind, number)
            if name in taken:
                raise InputError(f"The config has a receiver named {name} too. Rename it, or leave the flag out.")
            secret = settings.webhook_secret if kind == "webhook" else None
            from_flags.append(ReceiverSettings(name=name, type=kind, url=SecretStr(url or "-"), secret=secret))
    return from_flags


def works_of(urls: UrlFlags, settings: Settings) -> list[Work]:
    receivers, topics, actions = receivers_of(urls, settings), settings.topics, settings.actions
    works = [action_work(actions, settings.cluster)] if actions else []
    prepare_topics(settings, [topics.alerts, topics.health, topics.dead_letters, *[topics.actions] * bool(actions)])
    keeps_log = bool(receivers) and _has_deliveries_topic(settings)
    mode = "off" if not actions else f"{'a dry run' if actions.dry_run else 'ON'} for cluster {settings.cluster}"
    say(f"Receivers: {', '.join(receiver.name for receiver in receivers) or 'none'}. Actions are {mode}.")
    return [*(receiver_work(receiver, keeps_log=keeps_log) for receiver in receivers), *works]


def _has_deliveries_topic(settings: Settings) -> bool:
    """Pages must go on where someone else has yet to create it."""

    try:
        prepare_topics(settings, [settings.topics.deliveries])
    except UnreachableError:
        raise
    except GpuvigilError as error:
        warn_of_no_log(error)
        return False
    return True


def run_works(works: Reloading[list[Work]]) -> None:
    stop, settings = stop_on_signal(), works.settings
    monitor = new_monitor("notify", settings)
    context = NotifyContext(settings, Publisher(settings), NotifyMetrics(monitor.registry), stop)
    listen(monitor, settings, NOTIFY_PORT)
    works.watch(monitor.registry, stop)
    run_notify(works.current, context, settings.session_timeout_s, monitor.note_progress)


def send_test_alert(receivers: Sequence[Receiver], settings: Settings) -> None:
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
