"""Open alerts whose findings were lost with a stage's state. Nothing says that their faults are over.

One goes on under its id if its fault is found again. Otherwise it ends when its nodes have reported for a while,
unless only a repair can end it.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.alerts import Alert, Subject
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
    # By node, whether it is in maintenance or has just booted.
    suppressed: dict[str, bool] = stored("suppressed", factory=dict)

    def is_suppressed(self, silences: list[Silence]) -> bool:
        subjects = self.alert.subjects
        covered = [[self.suppressed.get(each.node, False) for each in subjects]]
        covered += [each.covered(self.alert) for each in silences]
        return all(map(any, zip(*covered, strict=True)))


@state
class Orphans:
    by_id: dict[str, Orphan] = stored("by_id", factory=dict)

    def add(self, alert: Alert, silences: list[Silence]) -> None:
        if alert.id not in self.by_id or alert.revision > self.by_id[alert.id].alert.revision:
            orphan = self.by_id[alert.id] = Orphan(alert)
            # Until its nodes report, what no silence explains is taken for maintenance.
            if alert.suppressed and not orphan.is_suppressed(silences):
                orphan.suppressed = {each.node: True for each in alert.subjects}

    def take(self, alert_id: str) -> Alert | None:
        return orphan.alert if (orphan := self.by_id.pop(alert_id, None)) else None

    def take_for(self, findings: list[Finding]) -> Alert | None:
        """One that waits for a repair is not given to a lesser fault, which would end it by going quiet."""
        for each in self.by_id.values():
            fits = not _needs_repair(each.alert) or any(finding.action in REPAIRS for finding in findings)
            if fits and is_about(each.alert, findings):
                return self.take(each.alert.id)
        return None

    def observe(self, by_node: Mapping[str, Summary], time: datetime, policy: Policy) -> Iterator[Ending]:
        now = time.timestamp()
        for orphan in list(self.by_id.values()):
            alert = orphan.alert
            heard = [(subject, by_node[subject.node]) for subject in alert.subjects if subject.node in by_node]
            if not heard:
                continue
            orphan.heard_at = orphan.heard_at or now
            exposed = {each.node for each, summary in heard if not policy.suppresses(each, alert.jobs, summary)}
            orphan.suppressed |= {each.node: each.node not in exposed for each, _ in heard}
            if _needs_repair(alert):
                repairs = [_repair(alert, *each) for each in heard]
                resolution = repairs[0] if all(repairs) else None
            elif alert.kind == Kind.NODE_SILENT and len(heard) == len(alert.subjects):
                resolution = Resolution.RECOVERED
            else:
                resolution = Resolution.FORGOTTEN if now - orphan.heard_at >= GRACE_S else None
            if resolution:
                del self.by_id[alert.id]
                yield alert, time, resolution

    def retire(self, node: str, time: datetime) -> Iterator[Ending]:
        for alert in self.alerts():
            if all(subject.node == node for subject in alert.subjects):
                del self.by_id[alert.id]
                yield alert, time, Resolution.RETIRED

    def revise_suppression(self, silences: list[Silence], time: datetime) -> list[Alert]:
        changed = [each for each in self.by_id.values() if each.is_suppressed(silences) != each.alert.suppressed]
        for orphan in changed:
            alert = orphan.alert
            update = {"suppressed": not alert.suppressed, "revision": alert.revision + 1, "time": max(time, alert.time)}
            orphan.alert = alert.model_copy(update=update)
        return [each.alert for each in changed]

    def alerts(self) -> list[Alert]:
        return [each.alert for each in self.by_id.values()]


def is_about(alert: Alert, findings: Iterable[Finding]) -> bool:
    places = {place_of(subject) for subject in alert.subjects}
    return any(each.kind == alert.kind and place_of(each.subject) in places for each in findings)


def place_of(subject: Subject) -> tuple[str, str | int | None]:
    return subject.node, subject.uuid or subject.pci or subject.gpu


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
