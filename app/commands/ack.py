from typing import Annotated

from typer import Argument

from gpuvigil.commands import options
from gpuvigil.config import Settings, load_settings
from gpuvigil.display import say
from gpuvigil.flags import as_input_error
from gpuvigil.on_call import alerts_so_far, find_alert, operator, print_json, require_prefix

AlertId = Annotated[str, Argument(metavar="ALERT", help="The alert's id, or the start of it.")]


def ack(
    alert_id: AlertId,
    reason: options.Reason = "",
    by: options.By = None,
    as_json: options.Json = False,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Tell your colleagues that you are looking into an alert."""
    settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix)
    _write(settings, alert_id, by, reason, is_ack=True, as_json=as_json)


def note(
    alert_id: AlertId,
    text: Annotated[str, Argument(metavar="TEXT")],
    by: options.By = None,
    as_json: options.Json = False,
    brokers: options.Brokers = None,
    topic_prefix: options.TopicPrefix = None,
    config: options.Config = None,
) -> None:
    """Add a note to an alert's history."""
    settings = load_settings(config, brokers=brokers, topic_prefix=topic_prefix)
    _write(settings, alert_id, by, text, is_ack=False, as_json=as_json)


def _write(settings: Settings, alert_id: str, by: str | None, text: str, *, is_ack: bool, as_json: bool) -> None:
    require_prefix(alert_id)
    with alerts_so_far(settings) as (known, _), as_input_error():
        alert = find_alert(alert_id, known)
        written = operator(settings, by, text).note(alert, is_ack=is_ack)
    print_json([written] * as_json)
    say(f"{'Acknowledged' if is_ack else 'Noted'} as {written.by}: {alert.summary}.")
