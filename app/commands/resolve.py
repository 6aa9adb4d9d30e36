import time
from collections.abc import Iterator
from typing import Annotated

from typer import Argument, Option

from gpuvigil.broker.admin import TopicAdmin
from gpuvigil.commands import options
from gpuvigil.config import load_settings
from gpuvigil.display import AlertPrinter, say
from gpuvigil.flags import as_input_error
from gpuvigil.on_call import alerts_so_far, find_alert, operator, require_prefix
from gpuvigil.schemas.alerts import UNREPAIRED, Alert
from gpuvigil.schemas.errors import GpuvigilError


def resolve(
    alert_id: Annotated[str, Argument(metavar="ALERT", help="The alert's id, or the start of it.")],
    relearn: Annotated[bool, Option("--relearn", help="Also accept the present behaviour as normal.")] = False,
    false_alarm: Annotated[bool, Option("--false-alarm", "--false", help="Record that the alert was wrong.")] = False,
    repaired: Annotated[bool, Option("--repaired", help="Vouch for a repair that gpuvigil cannot see.")] = False,
    reason: options.Reason = "",
    by: options.By = None,
    wait: Annotated[float, Option(min=0, metavar="SECONDS", help="How long to wait for a worker to confirm.")] = 30,
    as_json: options.Json = False,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Close an alert by hand."""
    require_prefix(alert_id)
    settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix)
    TopicAdmin(settings).require([settings.topics.alerts, settings.topics.telemetry])
    with alerts_so_far(settings) as (known, updates):
        alert = find_alert(alert_id, known)
        if alert.state == "resolved" and not (relearn or false_alarm or repaired):
            say(f"Alert {alert.id} is resolved already ({alert.resolution}).")
            return
        with as_input_error():
            operator(settings, by, reason).resolve(
                alert, false_alarm=false_alarm, relearn=relearn, repaired=repaired or None
            )
        AlertPrinter(as_json=as_json).show(closed := _confirmation(alert, updates, wait))
    if UNREPAIRED in closed.evidence:
        say("No repair has been seen, so the node stays unfit and out until one is. To vouch for one, add --repaired.")


def _confirmation(alert: Alert, updates: Iterator[Alert | None], wait_s: float) -> Alert:
    deadline = time.monotonic() + wait_s
    while time.monotonic() < deadline:
        later = next(updates)
        if later and (later.id, later.state) == (alert.id, "resolved"):
            return later
    raise GpuvigilError(
        "No worker has confirmed. The command is queued, and takes effect when `gpuvigil process` runs."
    )
