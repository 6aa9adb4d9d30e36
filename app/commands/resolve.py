import threading
import time
from collections.abc import Iterator
from contextlib import closing
from datetime import UTC, datetime
from typing import Annotated

from typer import Argument, Option

from gpuvigil.broker.publisher import Publisher
from gpuvigil.broker.subscriber import follow
from gpuvigil.broker.topics import TopicAdmin
from gpuvigil.commands import options
from gpuvigil.commands.running import until
from gpuvigil.config import Settings, load_settings
from gpuvigil.display import AlertPrinter, say
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.schemas.telemetry import Resolve, routing_key

MIN_PREFIX_LENGTH = 4


def resolve(
    alert_id: Annotated[str, Argument(metavar="ALERT", help="The alert's id, or the start of it.")],
    relearn: Annotated[bool, Option("--relearn", help="Also accept the present behaviour as normal.")] = False,
    false_alarm: Annotated[bool, Option("--false-alarm", "--false", help="Record that the alert was wrong.")] = False,
    wait: Annotated[float, Option(min=0, metavar="SECONDS", help="How long to wait for a worker to confirm.")] = 30,
    as_json: options.Json = False,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Close an alert by hand."""
    if len(alert_id) < MIN_PREFIX_LENGTH:
        raise InputError(f"Give at least {MIN_PREFIX_LENGTH} characters of the id, as `gpuvigil alerts` shows it.")
    settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix)
    topics = settings.topics
    TopicAdmin(settings).require([topics.alerts, topics.telemetry])

    caught_up = threading.Event()
    with closing(follow(settings, from_beginning=True, on_caught_up=caught_up.set)) as updates:
        alert = _find(alert_id.lower(), until(caught_up, updates))
        if alert.state == "resolved" and not (relearn or false_alarm):
            say(f"Alert {alert.id} is resolved already ({alert.resolution}).")
            return
        _send(settings, alert, false_alarm=false_alarm, relearn=relearn)
        AlertPrinter(as_json=as_json).show(_confirmation(alert, updates, wait))


def _find(prefix: str, history: Iterator[Alert | None]) -> Alert:
    matches = {alert.id: alert for alert in history if alert and alert.id.startswith(prefix)}
    if not matches:
        raise InputError(f"No alert has the id {prefix}. `gpuvigil alerts --from-beginning` lists them.")
    if len(matches) > 1:
        raise InputError(f"{len(matches)} alerts begin with {prefix}. Give more of the id.")
    return matches.popitem()[1]


def _send(settings: Settings, alert: Alert, *, false_alarm: bool, relearn: bool) -> None:
    publisher, now = Publisher(settings), datetime.now(UTC)
    for node in dict.fromkeys(subject.node for subject in alert.subjects):
        # Only the first node's command is forwarded to the fleet stage, so only it needs the whole alert.
        first, *rest = alert.subjects
        own = [first, *(subject for subject in rest if node in (subject.node, first.node))]
        part = alert.model_copy(update={"subjects": own})
        command = Resolve(time=now, node=node, alert=part, false_alarm=false_alarm, relearn=relearn)
        publisher.send(settings.topics.telemetry, command.encode(), routing_key(node))
    if publisher.flush(settings.connect_timeout_s):
        raise GpuvigilError("Kafka did not take the command. Check the broker, and try again.")


def _confirmation(alert: Alert, updates: Iterator[Alert | None], wait_s: float) -> Alert:
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline:
        later = next(updates)
        if later and (later.id, later.state) == (alert.id, "resolved"):
            return later
    raise GpuvigilError(
        "No worker has confirmed. The command is queued, and takes effect when `gpuvigil process` runs."
    )
