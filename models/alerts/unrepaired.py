"""Alerts that were closed by hand, or retired with their node, while their faults awaited a repair.

Each gets a last revision when the repair is seen. One whose node returns with no repair is raised again.
"""

from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime

from gpuvigil.models.alerts.alert_table import AlertTable
from gpuvigil.models.alerts.orphans import cannot_be_found_again, is_found_again, repair_seen
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.alerts import Alert, Subject
from gpuvigil.schemas.faults import finding_of, repair_for
from gpuvigil.schemas.kinds import Resolution
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.telemetry import Gpu
from gpuvigil.schemas.units import DAY_S

# A node that has been away for longer is taken to be gone for good.
REMEMBERED_S = 365 * DAY_S


@state
class Unrepaired:
    alert: Alert = stored("alert")
    shown_at: datetime = stored("shown_at")  # when its fault was last known to hold
    # Whether the node stage still has the fault, and so will see its repair.
    is_watched: bool = stored("is_watched", default=False)
    uuids: list[str] = stored("uuids", factory=list)  # of its machine's GPUs, to tell it from another with its name
    # Summaries up to this time were written before it was closed, and say nothing of what has stood since.
    closed_after: float = stored("closed_after", default=0.0)

    def repair_in(self, heard: list[tuple[Subject, Summary]]) -> Resolution | None:
        present = {gpu.uuid for _, summary in heard for gpu in summary.gpus if gpu.uuid}
        if present and self.uuids and present.isdisjoint(self.uuids):
            return Resolution.REPLACED
        seen = repair_seen(self.alert, self.shown_at, heard)
        if seen == Resolution.REPLACED or (seen and repair_for(self.alert)):
            return seen
        return Resolution.RECOVERED if self.is_watched else None


@state
class UnrepairedAlerts(AlertTable[Unrepaired]):
    by_id: dict[str, Unrepaired] = stored("by_id", factory=dict)

    def add(self, alert: Alert, shown_at: datetime, *, is_watched: bool = False) -> None:
        self.put(Unrepaired(alert, shown_at, is_watched))

    def disregard(self, alert_id: str, undecided: Iterable[Mapping[str, list[Summary]]]) -> None:
        if each := self.by_id.get(alert_id):
            nodes = {subject.node for subject in each.alert.subjects}
            own = (summary for by_node in undecided for node in nodes for summary in by_node.get(node, ()))
            each.closed_after = max((summary.time.timestamp() for summary in own), default=0.0)

    def lose_track(self, node: str, gpus: list[Gpu]) -> None:
        """The node stage has forgotten the node, which had these GPUs."""
        for unrepaired in self.of(node):
            unrepaired.is_watched = False
            unrepaired.uuids = [gpu.uuid for gpu in gpus if gpu.uuid] or unrepaired.uuids

    def observe(self, by_node: Mapping[str, Summary], policy: Policy) -> Iterator[tuple[Unrepaired, Resolution | None]]:
        """Takes out those that have been repaired, and, with no resolution, those that must be raised again."""
        for unrepaired in list(self.by_id.values()):
            alert = unrepaired.alert
            heard = [(subject, by_node[subject.node]) for subject in alert.subjects if subject.node in by_node]
            heard = [pair for pair in heard if pair[1].time.timestamp() > unrepaired.closed_after]
            # A kind that is switched off reports nothing, whether or not its fault holds.
            if len(heard) < len(alert.subjects) or not all(
                policy.tuning_of(finding_of(alert, subject), summary).enabled for subject, summary in heard
            ):
                continue
            if any(is_found_again(alert, [*(summary.standing or ()), *summary.findings]) for _, summary in heard):
                unrepaired.is_watched = True
            elif (resolution := unrepaired.repair_in(heard)) or cannot_be_found_again(alert):
                self.pop(alert.id)
                yield unrepaired, resolution

    def drop_expired(self, now: float) -> None:
        for alert in self.alerts():
            if now - alert.time.timestamp() >= REMEMBERED_S:
                self.pop(alert.id)
