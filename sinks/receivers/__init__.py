"""The services that alerts are delivered to."""

from gpuvigil.sinks.receivers.alertmanager import Alertmanager
from gpuvigil.sinks.receivers.base import Receiver
from gpuvigil.sinks.receivers.pagerduty import PagerDuty
from gpuvigil.sinks.receivers.slack import Slack
from gpuvigil.sinks.receivers.webhook import DeadMan, Webhook
from gpuvigil.sinks.settings import ReceiverSettings, ReceiverType

_TYPES: dict[ReceiverType, type[Receiver]] = {
    "alertmanager": Alertmanager,
    "dead_man": DeadMan,
    "pagerduty": PagerDuty,
    "slack": Slack,
    "webhook": Webhook,
}


def receiver_for(settings: ReceiverSettings, dashboard_url: str | None) -> Receiver:
    return _TYPES[settings.type](settings, dashboard_url)
