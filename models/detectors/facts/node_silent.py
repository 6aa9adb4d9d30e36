"""A node that has stopped reporting. The node stage measures how long it has been quiet."""

from gpuvigil.models.core.diagnosis import Diagnosis, Findings
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.models.core.stored import state
from gpuvigil.models.detectors.base import FactDetector
from gpuvigil.models.policy import Policy
from gpuvigil.models.settings import DetectorSettings
from gpuvigil.schemas.kinds import Action, Kind, Severity

SILENT = Kind.NODE_SILENT, WHOLE_NODE


class NodeSilentSettings(DetectorSettings):
    kind = Kind.NODE_SILENT

    ephemeral: bool = False


@state
class NodeSilent(FactDetector):
    def observe(self, sample: Sample, earlier: Findings, policy: Policy) -> Findings:
        if not sample.is_overdue:
            return {}
        severity, text = Severity.WARNING, "has stopped reporting"
        if sample.record.goodbye is False:
            text += ", and did not say goodbye"
        elif is_ephemeral(sample, policy):
            # A cloud may take back a busy machine, and from here that looks like a crash.
            severity, text = Severity.INFO, "went away while it had work"
        diagnosis = Diagnosis(severity, Action.INSPECT, text, {"gpus": len(sample.gpus)})
        return {SILENT: diagnosis.as_fact(Kind.NODE_SILENT, sample, WHOLE_NODE, sample.time)}


def is_ephemeral(sample: Sample, policy: Policy) -> bool:
    return policy.settings(NodeSilentSettings, sample.record, next(iter(sample.gpus.values()), None)).ephemeral
