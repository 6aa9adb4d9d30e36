"""A program's driver library differs from the kernel module, so the program cannot use any GPU.

After an upgrade with no reboot, every new program fails. The same message comes from one container with libraries of
its own, on a healthy node. So where the GPUs answer, it pages only if the collector can no longer start NVML either.
"""

import re

from gpuvigil.models.core.diagnosis import Diagnosis, Findings
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FactDetector
from gpuvigil.models.detectors.facts.driver_stalled import LOG_QUIET_S, DriverStalledSettings
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.alerts import Evidence
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.telemetry import Event, EventType, Resolve

_REBOOT = (
    "Run nvidia-smi on the host. If it reports a version mismatch, the driver was changed while its module was loaded: "
    "drain the node and reboot it. If it works, a container brings driver libraries of its own: remove them."
)
_FIX_THE_IMAGE = (
    "Find the program in the kernel log's API mismatch lines. Restart it if it has run since before a driver upgrade, "
    "or remove the driver libraries from its container image. Reboot only if nvidia-smi fails on the host too."
)


@state
class VersionMismatch(FactDetector):
    finding: Finding | None = stored("finding", default=None)
    last_at: float = stored("last_at", default=0.0)

    def observe(self, sample: Sample, earlier: Findings, policy: Policy) -> Findings:
        if not (self.finding or sample.record.events):
            return {}
        is_quiet = sample.time - self.last_at > LOG_QUIET_S and sample.record.driver_status != "unavailable"
        # A node that was drained for this runs no program that could log it again.
        is_certain = self.finding and self.finding.severity is Severity.CRITICAL
        if (is_quiet and not is_certain) or sample.has_reloaded_driver_since(self.last_at):
            self.finding = None
        for event in sample.record.events:
            if event.type == EventType.API_MISMATCH:
                self.last_at = sample.time
                since = self.finding.since.timestamp() if self.finding else sample.time
                settings = policy.settings(DriverStalledSettings, sample.record, None)
                diagnosis = _diagnose(event, sample, sample.time - since, settings)
                if not self.finding or diagnosis.severity.rank > self.finding.severity.rank:
                    self.finding = diagnosis.as_fact(Kind.DRIVER_STALLED, sample, WHOLE_NODE, since)
        return {(Kind.DRIVER_STALLED, WHOLE_NODE): self.finding} if self.finding else {}

    def dismiss(self, command: Resolve, key: str) -> None:
        if command.alert.kind == Kind.DRIVER_STALLED and key == WHOLE_NODE:
            self.finding = None


def _diagnose(event: Event, sample: Sample, lasted_s: float, settings: DriverStalledSettings) -> Diagnosis:
    library, module = event.library_version or "", event.module_version or ""
    versions = {"library_version": library, "module_version": module}
    evidence: Evidence = {"status": "api_mismatch", **{name: each for name, each in versions.items() if each}}
    difference = f"library ({library or 'unknown'}) differs from the kernel module ({module or 'unknown'})"
    has_answers, is_older = bool(sample.gpus), bool(module) and _numbers(library) < _numbers(module)
    if event.fatal or sample.record.driver_status == "unavailable" or not (has_answers or is_older):
        severity = Severity.CRITICAL
    elif not is_older:
        # A source that started before an upgrade still gets answers, so someone has to look.
        text = f"ran a program whose NVIDIA {difference}"
        return Diagnosis(Severity.WARNING, Action.CHECK_JOB, text, evidence, runbook=_REBOOT)
    elif not has_answers and lasted_s >= settings.fire_after_s:
        severity = Severity.WARNING  # it may be a downgrade
    else:
        text = f"ran a program whose older NVIDIA {difference}"
        return Diagnosis(Severity.INFO, Action.CHECK_JOB, text, evidence, runbook=_FIX_THE_IMAGE)
    return Diagnosis(severity, Action.REBOOT, f"needs a reboot: the NVIDIA {difference}", evidence, runbook=_REBOOT)


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)]
