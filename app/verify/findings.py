"""What the detectors find in a few records of one node."""

from collections.abc import Sequence

from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.schemas.alerts import Subject, name_of
from gpuvigil.schemas.faults import makes_unfit
from gpuvigil.schemas.summaries import Finding, NodeReport
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.timeline import as_recording


def faults_in(records: Sequence[Telemetry], registry: Registry) -> list[Finding]:
    """Those that make the node unfit. A boot or a maintenance window excuses nothing here."""
    faults: dict[tuple[str, Subject], Finding] = {}
    outputs = NodeStage(registry=registry).process(Logged(*each) for each in enumerate(as_recording(records, "check")))
    for report in (report for report in outputs if isinstance(report, NodeReport)):
        for finding in report.findings:
            tuning = registry.policy.tuning_of(finding, report)
            ruled = finding.model_copy(update={"severity": tuning.severity or finding.severity})
            if tuning.enabled and makes_unfit(ruled):
                faults[finding.kind, finding.subject] = ruled
    return list(faults.values())


def in_words(finding: Finding) -> str:
    return f"{name_of(finding.subject)} {finding.text}"
