"""Timeouts of a GPU's firmware processor (GSP) that the kernel logs with no Xid."""

from gpuvigil.models.core.diagnosis import Diagnosis, Findings
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FactDetector
from gpuvigil.models.detectors.facts.driver_stalled import LOG_QUIET_S
from gpuvigil.models.detectors.facts.repair import Repair
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.kinds import REPAIRS, Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.telemetry import MAX_GPUS_PER_NODE, EventType, Resolve

_NO_ANSWER = Diagnosis(
    Severity.CRITICAL, Action.RESET_GPU, "logged a timeout of GPU firmware (GSP)", {"status": "gsp_timeout"}
)
# Some drivers log these for GPUs that go on working.
_LATE_HEARTBEAT = Diagnosis(
    Severity.INFO, Action.WATCH, "logged a late heartbeat from GPU firmware (GSP)", {"status": "gsp_heartbeat"}
)
_CAUSES = (Kind.GPU_LOST, Kind.XID, Kind.DRIVER_STALLED)


@state
class GspTimeouts(FactDetector):
    findings: dict[str, Finding] = stored("findings", factory=dict)
    last_at: dict[str, float] = stored("last_at", factory=dict)
    repairs: dict[str, Repair] = stored("repairs", factory=dict)

    def observe(self, sample: Sample, earlier: Findings, policy: Policy) -> Findings:
        if not (self.findings or sample.record.events):
            return {}
        for key, last_at in list(self.last_at.items()):
            repair = self.repairs.setdefault(key, Repair())
            repair.observe(sample, key, last_at)
            is_quiet = sample.time - last_at > LOG_QUIET_S and self.findings[key].action not in REPAIRS
            if is_quiet or repair.was_reset or (sample.has_readings and not sample.still_has(sample.current_key(key))):
                self._end(key)
        for event in sample.record.events:
            if event.type == EventType.GSP_TIMEOUT:
                self._add(sample, sample.key_of(event), _LATE_HEARTBEAT if event.fatal is False else _NO_ANSWER)
        for key, finding in list(self.findings.items()):
            if _is_explained(key, finding, earlier):
                self._end(key)
        return {(Kind.DRIVER_STALLED, key): finding for key, finding in self.findings.items()}

    def dismiss(self, command: Resolve, key: str) -> None:
        if command.alert.kind == Kind.DRIVER_STALLED:
            self._end(key)

    def _add(self, sample: Sample, key: str, diagnosis: Diagnosis) -> None:
        before = self.findings.get(key)
        if not before and len(self.findings) > MAX_GPUS_PER_NODE:
            return
        if not before or diagnosis.severity.rank > before.severity.rank:
            since = before.since.timestamp() if before else sample.time
            self.findings[key] = diagnosis.as_fact(Kind.DRIVER_STALLED, sample, key, since)
        if diagnosis.severity is self.findings[key].severity:
            self.last_at[key] = sample.time

    def _end(self, key: str) -> None:
        self.findings.pop(key, None)
        self.last_at.pop(key, None)
        self.repairs.pop(key, None)


def _is_explained(key: str, finding: Finding, earlier: Findings) -> bool:
    """Most of these lines have no address, so a critical fault of any GPU explains one on the whole node."""
    return any(
        (other_key == key and other.kind in _CAUSES and other.severity.rank >= finding.severity.rank)
        or (key == WHOLE_NODE and other.severity is Severity.CRITICAL)
        for (_, other_key), other in earlier.items()
    )
