"""SXid events: faults of a node's NVSwitches. Most are corrected errors, and raise nothing."""

from gpuvigil.models.core.diagnosis import Diagnosis, Findings
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FactDetector
from gpuvigil.models.detectors.facts.repair import Repair
from gpuvigil.models.detectors.facts.xid import XidSettings
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.kinds import REPAIRS, Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.telemetry import Event, Resolve

# In place of a GPU's key, so that an Xid on the whole node is a finding of its own.
SWITCHES = "switches"

_FATAL = Diagnosis(Severity.CRITICAL, Action.REBOOT, "a fatal NVSwitch fault", {})
_STOPS_A_JOB = Diagnosis(Severity.WARNING, Action.RESTART_JOB, "an NVSwitch fault that stops a job", {})
# These raise an alert even if their log line does not call them fatal.
_SXIDS = {
    **dict.fromkeys((10003, 12020, 22003, 22011, *range(23001, 23018)), _FATAL),
    **dict.fromkeys((11004, 12028, 19084), _STOPS_A_JOB),
    10004: Diagnosis(Severity.WARNING, Action.INSPECT, "an NVSwitch overheats", {}),
}


@state
class Sxids(FactDetector):
    finding: Finding | None = stored("finding", default=None)
    last_at: float = stored("last_at", default=0.0)
    repair: Repair = stored("repair", factory=Repair)

    def observe(self, sample: Sample, earlier: Findings, policy: Policy) -> Findings:
        if not (self.finding or sample.record.events):
            return {}
        if self.finding and self._is_over(self.finding, sample, policy):
            self.finding = None
        has_lost_a_gpu = any(kind == Kind.GPU_LOST for kind, _ in earlier)
        # A GPU that falls off the bus takes its links down, and each switch logs that.
        for event in () if has_lost_a_gpu else sample.record.events:
            if event.type == "sxid" and event.code and (diagnosis := _diagnose(event, event.code)):
                self.last_at = sample.time
                if not self.finding or diagnosis.severity.rank > self.finding.severity.rank:
                    since = self.finding.since.timestamp() if self.finding else sample.time
                    self.finding = diagnosis.as_fact(Kind.XID, sample, WHOLE_NODE, since)
        if self.last_at >= sample.time:
            self.repair.observe(sample, WHOLE_NODE, self.last_at)
        return {(Kind.XID, SWITCHES): self.finding} if self.finding else {}

    def dismiss(self, command: Resolve, key: str) -> None:
        if command.alert.kind in (Kind.XID, Kind.APP_FAULT) and key == WHOLE_NODE:
            self.finding = None

    def _is_over(self, finding: Finding, sample: Sample, policy: Policy) -> bool:
        if finding.action in REPAIRS:
            self.repair.observe(sample, WHOLE_NODE, self.last_at)
            return self.repair.is_done(finding.action)
        return sample.time - self.last_at > policy.settings(XidSettings, sample.record, None).resolve_after_s


def _diagnose(event: Event, code: int) -> Diagnosis | None:
    known = _FATAL if event.fatal else _SXIDS.get(code)
    where = {"switch": event.pci} if event.pci else {}
    return known and known._replace(text=f"logged SXid {code}: {known.text}", evidence={"sxids": [code], **where})
