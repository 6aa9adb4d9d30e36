"""Which alerts an operator asks for."""

from datetime import datetime

from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import Model
from gpuvigil.schemas.jobs import workload_of
from gpuvigil.schemas.kinds import Severity
from gpuvigil.schemas.node_names import NodeNames, node_set


class AlertFilter(Model):
    cluster: str | None = None
    node: NodeNames | None = None
    job: str | None = None
    kind: list[str] = []  # or categories
    severity: Severity | None = None  # the least
    since: datetime | None = None  # of its onset

    def takes(self, alert: Alert) -> bool:
        return (
            self.cluster in (None, alert.cluster)
            and (not self.node or any(node_set(self.node).has(subject.node) for subject in alert.subjects))
            and (not self.job or any(self.job in (job, workload_of(job)) for job in alert.jobs))
            and (not self.kind or alert.kind in self.kind or alert.category in self.kind)
            and (not self.severity or alert.severity.rank >= self.severity.rank)
            and (not self.since or alert.started_at >= self.since)
        )


def gravest_first(alert: Alert) -> tuple[bool, int, float]:
    """Then the newest. Suppressed ones come last."""
    return alert.suppressed, -alert.severity.rank, -alert.started_at.timestamp()
