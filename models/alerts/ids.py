"""Gives each alert an id that no other has had. A subscriber would drop a second alert that reused one."""

import hashlib
from collections.abc import Callable
from datetime import UTC, datetime
from typing import NamedTuple

from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.alerts import Alert, Subject
from gpuvigil.schemas.kinds import Resolution
from gpuvigil.schemas.units import DAY_S

REMEMBERED_S = 2 * DAY_S
CLOSED_BY_COMMAND = (Resolution.BY_HAND, Resolution.FALSE_ALARM, Resolution.VERIFIED)
# After these endings a fault may go on unseen with the same onset, and so be given the same id much later.
OUTLIVED = (Resolution.SWITCHED_OFF, *CLOSED_BY_COMMAND)
OUTLIVED_REMEMBERED_S = 365 * DAY_S


class Ended(NamedTuple):
    revision: int
    until: float


@state
class Ids:
    ended: dict[str, Ended] = stored("ended", factory=dict)
    # Last revisions, to send again if the alerts topic is made anew.
    recent: dict[str, Alert] = stored("recent", factory=dict)

    def new(self, cluster: str, kind: str, subject: Subject, onset: datetime, is_open: Callable[[str], bool]) -> str:
        """It follows from the fault alone, so that a worker that repeats its work gives the same."""
        alert_id = _hash("\0".join([cluster, kind, subject.node, str(subject.gpu), onset.astimezone(UTC).isoformat()]))
        while alert_id in self.ended or is_open(alert_id):
            if ended := self.ended.get(alert_id):
                self.ended[alert_id] = ended._replace(until=max(ended.until, onset.timestamp() + OUTLIVED_REMEMBERED_S))
            alert_id = _hash(alert_id)
        return alert_id

    def end(self, alert: Alert) -> Alert:
        kept_s = OUTLIVED_REMEMBERED_S if alert.resolution in OUTLIVED else REMEMBERED_S
        self.ended[alert.id] = Ended(alert.revision, alert.time.timestamp() + kept_s)
        self.recent[alert.id] = alert
        return alert

    def drop_expired(self, now: float) -> None:
        self.ended = {alert_id: ended for alert_id, ended in self.ended.items() if now < ended.until}
        self.recent = {key: alert for key, alert in self.recent.items() if now - alert.time.timestamp() < REMEMBERED_S}


def _hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
