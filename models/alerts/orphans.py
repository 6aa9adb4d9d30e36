"""Open alerts whose findings were lost with a stage's state. Nothing says that their faults are over.

One goes on under its id if its fault is found again. Otherwise it ends when its nodes have reported for a while,
unless only a repair can end it.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple

from gpuvigil.models.alerts.alert_table import AlertTable
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.alerts import Alert, Subject, place_of
from gpuvigil.schemas.faults import covers_repair, repair_for
from gpuvigil.schemas.kinds import Action, Kind, Resolution
from gpuvigil.schemas.operations import Silence
from gpuvigil.schemas.summaries import Finding, NodeReport, Summary
from gpuvigil.schemas.telemetry import Gpu

# Long enough for nearly every detector to fire again.
GRACE_S = 1800.0


class Ending(NamedTuple):
    alert: Alert
    time: datetime
    resolution: Resolution
    shown_at: datetime  # when its fault was last known to hold


class NodeSeen(NamedTuple):
    """What decides whether a node is in maintenance or has just booted."""

    labels: dict[str, str] | None
    booted_at: datetime | None
    gpus: list[Gpu]


@state
class Orphan:
    alert: Alert = stored("alert")
    shown_at: datetime = stored("shown_at")
    heard_at: float | None = stored("heard_at", default=None)  # when one of its nodes first reported again
    nodes: dict[str, NodeSeen] = stored("nodes", factory=dict)

    def hear(self, summaries: Iterable[Summary]) -> None:
        self.nodes |= {summary.node: NodeSeen(summary.labels, summary.booted_at, summary.gpus) for summary in summaries}

    def is_suppressed(self, silences: list[Silence], time: datetime, policy: Policy) -> bool:
        alert = self.alert
        covered = [[self._is_in_maintenance(subject, time, policy) for subject in alert.subjects]]
        covered += [silence.covered(alert) for silence in silences]
        return all(map(any, zip(*covered, strict=True)))

    def _is_in_maintenance(self, subject: Subject, time: datetime, policy: Policy) -> bool:
        """A node in maintenance may send nothing, so its last report stands in for one at this time."""
        alert = self.alert
        seen = self.nodes.get(subject.node) or _as_in_alert(alert, None)
        report = NodeReport.model_construct(cluster=alert.cluster, node=subject.node, time=time, **seen._asdict())
        # An alert does not name its GPU's model.
        return policy.suppresses(subject, alert.jobs, report, of_any_model=alert.suppressed and not seen.gpus)


@state
class Orphans(AlertTable[Orphan]):
    by_id: dict[str, Orphan] = stored("by_id", factory=dict)

    def add(self, alert: Alert, silences: list[Silence]) -> None:
        if alert.id not in self.by_id or alert.revision > self.by_id[alert.id].alert.revision:
            orphan = self.put(Orphan(alert, alert.time))
            # Until its nodes report, a suppression that no silence explains may be that of a boot.
            if alert.suppressed and not any(all(silence.covered(alert)) for silence in silences):
                orphan.nodes = {subject.node: _as_in_alert(alert, alert.time) for subject in alert.subjects}

    def take(self, alert_id: str) -> Alert | None:
        return orphan.alert if (orphan := self.pop(alert_id)) else None

    def take_for(self, findings: list[Finding]) -> Alert | None:
        """Does not attach a lesser finding to an alert that awaits a repair, which would then end with that finding."""
        nearby = {orphan.alert.id: orphan.alert for finding in findings for orphan in self.of(finding.subject.node)}
        found = [alert for alert in nearby.values() if is_found_again(alert, findings)]
        return self.take(min(found, key=lambda alert: alert.started_at).id) if found else None

    def observe(self, by_node: Mapping[str, Summary], time: datetime) -> Iterator[Ending]:
        now = time.timestamp()
        for orphan in list(self.by_id.values()):
            alert = orphan.alert
            heard = [(subject, by_node[subject.node]) for subject in alert.subjects if subject.node in by_node]
            if not heard:
                continue
            orphan.heard_at = orphan.heard_at or now
            orphan.hear(summary for _, summary in heard)
            if cannot_be_found_again(alert):
                resolution = repair_seen(alert, orphan.shown_at, heard)
            elif alert.kind == Kind.NODE_SILENT and len(heard) == len(alert.subjects):
                resolution = Resolution.RECOVERED
            else:
                resolution = Resolution.FORGOTTEN if now - orphan.heard_at >= GRACE_S else None
            if resolution:
                self.pop(alert.id)
                yield Ending(alert, time, resolution, orphan.shown_at)

    def retire(self, node: str, time: datetime) -> Iterator[Ending]:
        for orphan in self.of(node):
            if all(subject.node == node for subject in orphan.alert.subjects):
                self.pop(orphan.alert.id)
                yield Ending(orphan.alert, time, Resolution.RETIRED, orphan.shown_at)

    def revise_suppression(self, silences: list[Silence], time: datetime, policy: Policy) -> list[Alert]:
        orphans = self.by_id.values()
        changed = [
            orphan for orphan in orphans if orphan.is_suppressed(silences, time, policy) != orphan.alert.suppressed
        ]
        for orphan in changed:
            alert = orphan.alert
            update = {"suppressed": not alert.suppressed, "revision": alert.revision + 1, "time": max(time, alert.time)}
            orphan.alert = alert.model_copy(update=update)
        return [orphan.alert for orphan in changed]


def is_found_again(alert: Alert, findings: Iterable[Finding]) -> bool:
    """Whether one of these is the alert's fault, and asks for no lesser repair."""
    places = {place_of(subject) for subject in alert.subjects}
    return any(
        finding.kind == alert.kind and place_of(finding.subject) in places and covers_repair(finding, alert)
        for finding in findings
    )


def cannot_be_found_again(alert: Alert) -> bool:
    """Memory errors show in every sample. The other faults that need a repair may have been logged only once."""
    return bool(repair_for(alert)) and alert.kind != Kind.MEMORY_ERRORS


def repair_seen(alert: Alert, shown_at: datetime, heard: Iterable[tuple[Subject, Summary]]) -> Resolution | None:
    """How the alert ends, if every one of its subjects has been repaired since that time."""
    repairs = [_repair(alert, shown_at, *each) for each in heard]
    return repairs[0] if all(repairs) else None


def _as_in_alert(alert: Alert, booted_at: datetime | None) -> NodeSeen:
    labels = {name: values[0] for name, values in alert.labels.items() if len(values) == 1}
    return NodeSeen(labels, booted_at, [])


def _repair(alert: Alert, shown_at: datetime, subject: Subject, summary: Summary) -> Resolution | None:
    answering = [gpu for gpu in summary.gpus if not gpu.status]
    own = [gpu for gpu in answering if (gpu.uuid == subject.uuid if subject.uuid else gpu.index == subject.gpu)]
    if not own and (subject.uuid or subject.gpu is not None):
        has_its_slot = any(gpu.pci == subject.pci if subject.pci else gpu.index == subject.gpu for gpu in answering)
        return Resolution.REPLACED if has_its_slot else None
    # Where the source has no boot time, a lost GPU that answers again shows the reboot.
    has_rebooted = summary.booted_at > shown_at if summary.booted_at else bool(own) and alert.kind == Kind.GPU_LOST
    return Resolution.RECOVERED if has_rebooted and alert.action != Action.REPLACE else None
