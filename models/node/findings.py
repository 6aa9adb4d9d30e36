"""Starts, escalates and ends each node's findings, from the detectors' debounced scores."""

import numpy as np

from gpuvigil.models.alerts.causes import causes_of, still_explains
from gpuvigil.models.core.arrays import Mask, any_of
from gpuvigil.models.core.diagnosis import Diagnosis, with_present_subjects
from gpuvigil.models.detectors.base import Verdict
from gpuvigil.models.node.debouncing import Outcome
from gpuvigil.models.node.node import ClosedWindow
from gpuvigil.models.node.scoring import Scored
from gpuvigil.schemas.kinds import Action, Severity
from gpuvigil.schemas.summaries import Finding


def update_findings(batch: list[ClosedWindow], kinds: list[str], scored: Scored) -> None:
    for each in batch:
        if each.owner.windows.findings:
            each.owner.windows.findings = with_present_subjects(each.owner.windows.findings, each.buffer.gpus)
    held = {kind for each in batch for kind, _ in each.owner.windows.findings}
    for number, fires in enumerate(any_of(scored.outcome.fires, (1, 2)).tolist()):
        if fires or kinds[number] in held:
            suspected = dict(zip(kinds[:number], scored.outcome.faulty, strict=False))
            own = Outcome(*(field[number] for field in scored.outcome))
            _update_kind(batch, kinds[number], scored.verdicts[number], own, suspected)


def _update_kind(
    batch: list[ClosedWindow], kind: str, verdict: Verdict, outcome: Outcome, suspected: dict[str, Mask]
) -> None:
    """`suspected` has the GPUs that the detectors before this one found faulty in this window."""
    for place, each in enumerate(batch):
        windows = each.owner.windows
        if windows.findings:
            for slot in np.flatnonzero(outcome.resolves[place]).tolist():
                key = windows.keys[slot]
                # A symptom that ends while its cause still holds is probably only masked, so it stays.
                if not any((cause, key) in windows.findings for cause in causes_of(kind).on_the_gpu):
                    windows.findings.pop((kind, key), None)

    for place in np.flatnonzero(outcome.fires.any(-1)).tolist():
        closed = batch[place]
        findings, keys = closed.owner.windows.findings, closed.owner.windows.keys
        diagnoses = {slot: verdict.explain((place, slot)) for slot in np.flatnonzero(outcome.fires[place]).tolist()}
        own_suspected = {cause: mask[place] for cause, mask in suspected.items()}
        # A symptom starts no alert of its own. It is still added if its node has an alert of that kind.
        if any(found == kind for found, _ in findings) or not all(
            _is_symptom(kind, diagnosis, closed, slot, own_suspected) for slot, diagnosis in diagnoses.items()
        ):
            for slot, diagnosis in diagnoses.items():
                earlier = findings.get((kind, keys[slot]))
                if not earlier or _is_worse(diagnosis, earlier):
                    since = diagnosis.onset or np.fmin(outcome.since[place, slot], closed.buffer.times[0])
                    finding = diagnosis.as_finding(kind, closed.node, closed.buffer.gpus[keys[slot]], since)
                    kept = {"since": earlier.since, "jobs": earlier.jobs} if earlier else {}
                    findings[kind, keys[slot]] = finding.model_copy(update=kept)


def _is_worse(diagnosis: Diagnosis, earlier: Finding) -> bool:
    now, before = ((each.severity.rank, each.action == Action.REPLACE) for each in (diagnosis, earlier))
    return now > before


def _is_symptom(kind: str, diagnosis: Diagnosis, closed: ClosedWindow, slot: int, suspected: dict[str, Mask]) -> bool:
    """A cause never inhibits a symptom that is more severe than itself."""
    causes, own_key = causes_of(kind), closed.owner.windows.keys[slot]
    for (cause, key), finding in (closed.facts | closed.owner.windows.findings).items():
        applies = cause in causes.on_the_node or (cause in causes.on_the_gpu and key == own_key)
        applies &= still_explains(finding, diagnosis.action, closed.time, on_its_gpu=key == own_key)
        if applies and finding.severity.rank >= diagnosis.severity.rank:
            return True
    return diagnosis.severity is not Severity.CRITICAL and any(
        (cause in causes.on_the_gpu and mask[slot]) or (cause in causes.on_the_node and mask.any())
        for cause, mask in suspected.items()
    )
