"""A driver that hangs or has gone, for one GPU or for the whole node."""

from dataclasses import dataclass, field

from gpuvigil.models.core.diagnosis import Diagnosis, duration
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding

STALLED_S = 45.0
# Long enough for the driver to be upgraded.
UNAVAILABLE_S = 300.0
RECORDS = 2
RECOVERY_S = 120.0
# A stuck firmware processor lets the odd call through.
LULL_S = 15.0


@dataclass
class Stall:
    since: float
    last_at: float
    records: int = 0
    finding: Finding | None = None


@dataclass
class Stalls:
    stalls: dict[str, Stall] = field(default_factory=dict)

    def findings(self) -> dict[str, Finding]:
        return {key: stall.finding for key, stall in self.stalls.items() if stall.finding}

    def forget(self, keys: set[str]) -> None:
        self.stalls = {key: stall for key, stall in self.stalls.items() if key not in keys}

    def observe(self, sample: Sample) -> None:
        status = sample.record.driver_status
        if status == "released":
            return
        stalled = [WHOLE_NODE] if status else [key for key, gpu in sample.gpus.items() if gpu.status == "stalled"]
        for key in [] if status else self.stalls.keys() - stalled:
            stall = self.stalls[key]
            if sample.time - stall.last_at > (RECOVERY_S if stall.finding else LULL_S):
                del self.stalls[key]
        for key in stalled:
            stall = self.stalls.setdefault(key, Stall(sample.time, sample.time))
            stall.last_at, stall.records = sample.time, stall.records + 1
            lasted_s = sample.time - stall.since
            is_gone = status == "unavailable"
            if not stall.finding and stall.records >= RECORDS and lasted_s >= (UNAVAILABLE_S if is_gone else STALLED_S):
                trouble = "no working NVIDIA driver" if is_gone else "driver calls that hang"
                text = f"has had {trouble} for {duration(lasted_s)}"
                action = Action.REBOOT if status else Action.RESET_GPU
                diagnosis = Diagnosis(Severity.CRITICAL, action, text, {"status": status or "stalled"})
                stall.finding = diagnosis.as_fact(Kind.DRIVER_STALLED, sample, key, stall.since)
