"""SXid events: faults of a node's NVSwitches. Most are corrected errors, and raise nothing."""

from dataclasses import dataclass

from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.models.detectors.facts.xid import QUIET_S
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.telemetry import Event

SWITCHES = "switches"

_FATAL = Diagnosis(Severity.CRITICAL, Action.REBOOT, "a fatal NVSwitch fault", {})
_STOPS_A_JOB = Diagnosis(Severity.WARNING, Action.RESTART_JOB, "an NVSwitch fault that stops a job", {})
# These count whatever their line says of itself.
_SXIDS = {
    **dict.fromkeys((10003, 12020, 22003, 22011, *range(23001, 23018)), _FATAL),
    **dict.fromkeys((11004, 12028, 19084), _STOPS_A_JOB),
    10004: Diagnosis(Severity.WARNING, Action.INSPECT, "an NVSwitch overheats", {}),
}


@dataclass
class Switches:
    finding: Finding | None = None
    last_at: float = 0.0

    def findings(self) -> dict[str, Finding]:
        return {SWITCHES: self.finding} if self.finding else {}

    def observe(self, sample: Sample, *, has_lost_a_gpu: bool) -> None:
        if sample.time - self.last_at > QUIET_S:
            self.finding = None
        # A GPU that falls off the bus takes its links down, and each switch logs that.
        for event in () if has_lost_a_gpu else sample.record.events:
            if event.type == "sxid" and event.code and (diagnosis := _diagnose(event, event.code)):
                self.last_at = sample.time
                if not self.finding or diagnosis.severity.rank > self.finding.severity.rank:
                    since = self.finding.since.timestamp() if self.finding else sample.time
                    self.finding = diagnosis.as_fact(Kind.XID, sample, WHOLE_NODE, since)


def _diagnose(event: Event, code: int) -> Diagnosis | None:
    known = _FATAL if event.fatal else _SXIDS.get(code)
    where = {"switch": event.pci} if event.pci else {}
    return known and known._replace(text=f"logged SXid {code}: {known.text}", evidence={"sxids": [code], **where})
