"""A node that has stopped reporting. The node stage measures how long it has been quiet."""

from gpuvigil.models.core.diagnosis import Diagnosis, Findings
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.models.core.stored import state
from gpuvigil.models.detectors.base import FactDetector
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.kinds import Action, Kind, Severity

SILENT = Kind.NODE_SILENT, WHOLE_NODE


@state
class NodeSilent(FactDetector):
    def observe(self, sample: Sample, earlier: Findings, policy: Policy) -> Findings:
        if not sample.is_overdue:
            return {}
        diagnosis = Diagnosis(Severity.WARNING, Action.INSPECT, "has stopped reporting", {"gpus": len(sample.gpus)})
        return {SILENT: diagnosis.as_fact(Kind.NODE_SILENT, sample, WHOLE_NODE, sample.time)}
