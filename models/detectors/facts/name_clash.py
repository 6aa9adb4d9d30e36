"""Several machines that report under one name. The node stage tells them apart, and lists the others here."""

from gpuvigil.models.core.diagnosis import Diagnosis, Findings
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FactDetector
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.alerts import Evidence
from gpuvigil.schemas.kinds import Action, Kind, Severity

LISTED = 32


@state
class NameClash(FactDetector):
    aliases: list[str] = stored("aliases", factory=list)
    since: float | None = stored("since", default=None)

    def observe(self, sample: Sample, earlier: Findings, policy: Policy) -> Findings:
        if not self.aliases:
            self.since = None
            return {}
        self.since, machines = self.since or sample.time, len(self.aliases) + 1
        text = f"is the name of {machines} machines with different GPUs; alerts call the second {self.aliases[0]}"
        evidence: Evidence = {"machines": machines, "aliases": self.aliases[:LISTED]}
        diagnosis = Diagnosis(Severity.WARNING, Action.INSPECT, text, evidence)
        return {
            (Kind.NAME_CLASH, WHOLE_NODE): diagnosis.as_finding(Kind.NAME_CLASH, sample.record.node, None, self.since)
        }
