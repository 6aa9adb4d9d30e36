"""Tells a fleet stage that has lost its state, or some of its input, which alerts subscribers have seen."""

import logging
import threading
import time
from contextlib import closing

from gpuvigil.broker.reader import TopicReader, decoded
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.broker.topics import Topics
from gpuvigil.models.alerts.ids import REMEMBERED_S
from gpuvigil.schemas.alerts import UNREPAIRED, Alert
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.schemas.kinds import Resolution
from gpuvigil.schemas.summaries import Published

log = logging.getLogger(__name__)

# The faults of these may go on, and must not be told again under their old ids.
_MAY_STILL_HOLD = (Resolution.BY_HAND, Resolution.FALSE_ALARM, Resolution.SWITCHED_OFF)


def published_alerts(settings: KafkaSettings, stop: threading.Event) -> list[Published]:
    topic, latest = Topics(settings.topic_prefix).alerts, dict[str, tuple[Published, float]]()
    try:
        with closing(TopicReader(settings, topic, stop)) as reader:
            for stored, each in decoded(reader.to_the_end(), _as_published):
                if each.alert.id not in latest or each.alert.revision > latest[each.alert.id][0].alert.revision:
                    latest[each.alert.id] = each, stored.written_at
    except GpuvigilError as error:
        log.warning("%s Until then, an alert that was open when a checkpoint was lost has to be closed by hand.", error)
        return []
    return [
        published for published, written_at in latest.values() if _matters(published.alert, time.time() - written_at)
    ]


def _as_published(value: bytes) -> Published:
    alert = Alert.model_validate_json(value)
    return Published(cluster=alert.cluster, alert=alert)


def _matters(alert: Alert, age_s: float) -> bool:
    may_hold = alert.state == "firing" or alert.resolution in _MAY_STILL_HOLD or UNREPAIRED in alert.evidence
    return not alert.recorded and (may_hold or age_s < REMEMBERED_S)
