"""An episode is the findings that make one alert."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.jobs import workload_of
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Finding

# Each source reports all its findings for a node at once, and at its own pace. Facts come in no fixed
# order across nodes, so they never share an alert.
Source = Literal["facts", "windows"]


class EpisodeKey(NamedTuple):
    """Of the finding that began it."""

    source: Source
    kind: Kind
    node: str
    job: str
    onset: float = 0.0


@dataclass
class Episode:
    members: dict[str, list[Finding]] = field(default_factory=dict)  # by node
    suppressed: dict[str, bool] = field(default_factory=dict)  # by node
    alert: Alert | None = None

    def findings(self) -> list[Finding]:
        return [finding for members in self.members.values() for finding in members]


def job_followed(source: Source, finding: Finding) -> str:
    """The findings of one kind on one node are one alert, but those of a workload follow its job."""
    follows = source != "facts" and finding.kind.category in ("workload", "efficiency")
    return workload_of(finding.jobs[0]) if follows and finding.jobs else ""


def key_for(source: Source, finding: Finding) -> EpisodeKey:
    job = job_followed(source, finding)
    # A rolling upgrade is one alert, whichever nodes differ just now.
    if job or finding.kind is Kind.DRIVER_DRIFT:
        return EpisodeKey(source, finding.kind, "", job)
    return EpisodeKey(source, finding.kind, finding.subject.node, "", finding.since.timestamp())
