"""Which alerts and GPUs an operator asks for."""

from collections.abc import Iterable

from pydantic import Field

from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import Model, Time
from gpuvigil.schemas.jobs import workload_of
from gpuvigil.schemas.kinds import Severity
from gpuvigil.schemas.node_names import NodeNames, node_set
from gpuvigil.schemas.summaries import Finding


class Filter(Model):
    cluster: str | None = Field(None, description="Only this cluster. Default: all.")
    node: NodeNames | None = Field(None, description="A shell pattern or a Slurm host list.")
    job: str | None = Field(None, description="A job's id.")
    kind: list[str] = Field([], description="A kind or a category. It may be repeated.")
    severity: Severity | None = Field(None, description="This one or worse.")

    def takes_node(self, node: str) -> bool:
        return not self.node or node_set(self.node).has(node)

    def takes_jobs(self, jobs: Iterable[str]) -> bool:
        return not self.job or any(self.job in (job, workload_of(job)) for job in jobs)

    def takes_fault(self, fault: Alert | Finding) -> bool:
        is_of_the_kind = not self.kind or fault.kind in self.kind or fault.category in self.kind
        return is_of_the_kind and (not self.severity or fault.severity.rank >= self.severity.rank)


class AlertFilter(Filter):
    since: Time | None = Field(None, description="The earliest onset, in seconds since 1970 or as a date and time.")

    def takes(self, alert: Alert) -> bool:
        return (
            self.cluster in (None, alert.cluster)
            and any(self.takes_node(subject.node) for subject in alert.subjects)
            and self.takes_jobs(alert.jobs)
            and self.takes_fault(alert)
            and (not self.since or alert.started_at >= self.since)
        )


def gravest_first(alert: Alert) -> tuple[bool, int, float]:
    """Then the newest. Suppressed ones come last."""
    return alert.suppressed, -alert.severity.rank, -alert.started_at.timestamp()
