"""What a detector says about one GPU, and how that becomes a finding."""

from typing import NamedTuple

from gpuvigil.models.core.inventory import Gpus, Sample, subject_of
from gpuvigil.schemas.alerts import Evidence
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Action, Severity
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.telemetry import Gpu

Findings = dict[tuple[str, str], Finding]  # a node's, by kind and GPU key


class Diagnosis(NamedTuple):
    severity: Severity
    action: Action
    text: str  # completes "GPU 3 on n17 ..."
    evidence: Evidence
    onset: float | None = None  # if the fault began before its score showed it
    category: str | None = None  # for a site's own kinds
    runbook: str | None = None  # if that of its kind and action does not fit

    def as_finding(self, kind: str, node: str, gpu: Gpu | None, since: float) -> Finding:
        return Finding(
            kind=kind,
            subject=subject_of(node, gpu),
            jobs=(gpu.jobs or []) if gpu else [],
            since=utc(max(since, 0)),
            severity=self.severity,
            action=self.action,
            text=self.text,
            evidence=self.evidence,
            runbook=self.runbook,
            site_category=self.category,
        )

    def as_fact(self, kind: str, sample: Sample, key: str, since: float) -> Finding:
        finding = self.as_finding(kind, sample.record.node, sample.gpus.get(key), since)
        return finding.model_copy(update={"subject": sample.subject(key), "jobs": sample.jobs_on(key)})


def with_present_subjects(findings: Findings, gpus: Gpus) -> Findings:
    """A finding follows its GPU to another index."""
    return {
        (kind, key): finding.model_copy(update={"subject": subject})
        if key in gpus and (subject := subject_of(finding.subject.node, gpus[key])).gpu != finding.subject.gpu
        else finding
        for (kind, key), finding in findings.items()
    }


def measured(**values: float | None) -> Evidence:
    """Evidence with sensible precision, and without the values that are unknown."""
    return {
        name: round(value) if abs(value) >= 100 or value % 1 == 0 else float(f"{value:.3g}")
        for name, value in values.items()
        if value is not None and abs(value) < float("inf")
    }


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h" if seconds < 72 * 3600 else f"{seconds / 86_400:.0f} days"
