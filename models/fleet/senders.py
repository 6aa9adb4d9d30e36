"""Which of the node stage's states speaks for each node, and when the node was last heard of.

A node is learned afresh if its checkpoint is lost, or if its records reach a new partition with no handover. Its old
partition may then go on calling it silent.
"""

from datetime import datetime
from typing import NamedTuple

from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Facts, NodeReport


class Sender(NamedTuple):
    known_since: float | None
    alive_at: float  # by the time of its reports
    heard_in: int  # the live window


@state
class Senders:
    by_node: dict[str, Sender] = stored("by_node", factory=dict)

    def is_outdated(self, report: NodeReport) -> bool:
        return self.is_afresh(report) and (_is_absence(report) or report.time.timestamp() < self._alive_at(report))

    def is_afresh(self, report: NodeReport) -> bool:
        sender = self.by_node.get(report.node)
        return sender is not None and sender.known_since != _seconds(report.known_since)

    def note(self, report: NodeReport, window: int) -> None:
        if isinstance(report, Facts) and report.retired:
            self.by_node.pop(report.node, None)
        else:
            alive_at = self._alive_at(report) if _is_absence(report) else report.time.timestamp()
            self.by_node[report.node] = Sender(_seconds(report.known_since), alive_at, window)

    def _alive_at(self, report: NodeReport) -> float:
        return self.by_node[report.node].alive_at if report.node in self.by_node else 0.0


def _is_absence(report: NodeReport) -> bool:
    return isinstance(report, Facts) and bool(
        report.retired or any(finding.kind == Kind.NODE_SILENT for finding in report.findings)
    )


def _seconds(time: datetime | None) -> float | None:
    return time.timestamp() if time else None
