"""Which alerts an operator asks for."""

from pydantic import Field

from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import Model, Time
from gpuvigil.schemas.jobs import workload_of
from gpuvigil.schemas.kinds import Severity
from gpuvigil.schemas.node_names import NodeNames, node_set


class AlertFilter(Model):
    cluster: str | None = Field(None, description="Only this cluster. Default: all.")
    node: NodeNames | None = Field(None, description="A shell pattern or a Slurm host list.")
    job: str | None = Field(None, description="A job's id.")
    kind: list[str] = Field([], description="A kind or a category. It may be repeated.")
    severity: Severity | None = Field(None, description="This one or worse.")
    since: Time | None = Field(None, description="The earliest onset, in seconds since 1970 or as a date and time.")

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
