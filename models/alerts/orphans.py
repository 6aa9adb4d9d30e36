"""Open alerts whose findings were lost with a stage's state. Nothing says that their faults are over.

One goes on under its id if its fault is found again. Otherwise it ends when its nodes have reported for a while,
unless only a repair can end it.
"""

from collections.abc import Iterable, Iterator
from datetime import datetime

from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.alerts import Alert, Subject
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import REPAIRS, Action, Kind, Resolution
from gpuvigil.schemas.operations import Silence
from gpuvigil.schemas.summaries import Finding, Summary

# Long enough for nearly every detector to fire again.
GRACE_S = 1800.0
# These are logged once, so they cannot be found again.
_LOGGED = (Kind.XID, Kind.GPU_LOST, Kind.DRIVER_STALLED)

Ending = tuple[Alert, datetime, Resolution]


@state
class Orphan:
    alert: Alert = stored("alert")
    heard_at: float | None = stored("heard_at", default=None)  # when one of its nodes first reported again


@state
class Orphans:
    by_id: dict[str, Orphan] = stored("by_id", factory=dict)

    def add(self, alert: Alert) -> None:
        if alert.id not in self.by_id or alert.revision > self.by_id[alert.id].alert.revision:
            self.by_id[alert.id] = Orphan(alert)

    def take(self, alert_id: str) -> Alert | None:
        return orphan.alert if (orphan := self.by_id.pop(alert_id, None)) else None

    def take_for(self, findings: list[Finding]) -> Alert | None:
        """One that waits for a repair is not given to a lesser fault, which would end it by going quiet."""
        for each in self.by_id.values():
            fits = not _needs_repair(each.alert) or any(finding.action in REPAIRS for finding in findings)
            if fits and is_about(each.alert, findings):
                return self.take(each.alert.id)
        return None

    def observe(self, summaries: Iterable[Summary], now: float) -> Iterator[Ending]:
        by_node = {summary.node: summary for summary in summaries} if self.by_id else {}
        for orphan in list(self.by_id.values()):
            alert = orphan.alert
            heard = [(subject, by_node[subject.node]) for subject in alert.subjects if subject.node in by_node]
            if not heard:
                continue
            orphan.heard_at = orphan.heard_at or now
            if _needs_repair(alert):
                repairs = [_repair(alert, *each) for each in heard]
                resolution = repairs[0] if all(repairs) else None
            elif alert.kind == Kind.NODE_SILENT and len(heard) == len(alert.subjects):
                resolution = Resolution.RECOVERED
            else:
                resolution = Resolution.FORGOTTEN if now - orphan.heard_at >= GRACE_S else None
            if resolution:
                del self.by_id[alert.id]
                yield alert, utc(now), resolution

    def retire(self, node: str, time: datetime) -> Iterator[Ending]:
        for alert in self.alerts():
            if all(subject.node == node for subject in alert.subjects):
                del self.by_id[alert.id]
                yield alert, time, Resolution.RETIRED

    def apply_silences(self, before: list[Silence], silences: list[Silence], time: datetime) -> list[Alert]:
        """One that the change does not touch stays as it is, since maintenance may be what suppresses it."""
        revised = [
            alert.model_copy(
                update={"suppressed": is_silenced, "revision": alert.revision + 1, "time": max(time, alert.time)}
            )
            for alert in self.alerts()
            if (is_silenced := _is_silenced(alert, silences)) not in (alert.suppressed, _is_silenced(alert, before))
        ]
        for alert in revised:
            self.by_id[alert.id].alert = alert
        return revised

    def alerts(self) -> list[Alert]:
        return [each.alert for each in self.by_id.values()]


def is_about(alert: Alert, findings: Iterable[Finding]) -> bool:
    places = {place_of(subject) for subject in alert.subjects}
    return any(each.kind == alert.kind and place_of(each.subject) in places for each in findings)


def place_of(subject: Subject) -> tuple[str, str | int | None]:
    return subject.node, subject.uuid or subject.pci or subject.gpu


def _is_silenced(alert: Alert, silences: list[Silence]) -> bool:
    return any(all(each.covered(alert)) for each in silences)


def _needs_repair(alert: Alert) -> bool:
    return alert.kind in _LOGGED and alert.action in REPAIRS


def _repair(alert: Alert, subject: Subject, summary: Summary) -> Resolution | None:
    answering = [gpu for gpu in summary.gpus if not gpu.status]
    own = [gpu for gpu in answering if (gpu.uuid == subject.uuid if subject.uuid else gpu.index == subject.gpu)]
    if not own and (subject.uuid or subject.gpu is not None):
        has_its_slot = any(gpu.pci == subject.pci if subject.pci else gpu.index == subject.gpu for gpu in answering)
        return Resolution.REPLACED if has_its_slot else None
    has_rebooted = summary.booted_at is not None and summary.booted_at > alert.time
    return Resolution.RECOVERED if has_rebooted and alert.action != Action.REPLACE else None
