"""Keeps each node's findings in step with the detectors' verdicts."""

from collections.abc import Sequence

import numpy as np

from gpuvigil.models.alerts.causes import causes_of
from gpuvigil.models.core.arrays import Mask, any_of
from gpuvigil.models.core.debounce import Latched
from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.detectors.base import Verdict
from gpuvigil.models.detectors.registry import DETECTORS
from gpuvigil.models.node.node import ClosedWindow
from gpuvigil.schemas.kinds import Kind, Severity


def update_findings(batch: list[ClosedWindow], verdicts: Sequence[Verdict], latched: Latched) -> None:
    held = {kind for each in batch for kind, _ in each.node.learned.findings}
    for number, is_confirmed in enumerate(any_of(latched.confirmed, (1, 2)).tolist()):
        if is_confirmed or DETECTORS[number].kind in held:
            suspected = {each.kind: mask for each, mask in zip(DETECTORS[:number], latched.suspected, strict=False)}
            own = Latched(*(field[number] for field in latched))
            _update_kind(batch, DETECTORS[number].kind, verdicts[number], own, suspected)


def _update_kind(
    batch: list[ClosedWindow], kind: Kind, verdict: Verdict, latched: Latched, suspected: dict[Kind, Mask]
) -> None:
    """`suspected` has the GPUs that the detectors before this one found faulty in this window."""
    for place, each in enumerate(batch):
        learned = each.node.learned
        if learned.findings:
            for slot in np.flatnonzero(latched.cleared[place]).tolist():
                key = learned.keys[slot]
                # What ends while its cause still holds has probably only gone out of sight.
                if not any((cause, key) in learned.findings for cause in causes_of(kind).on_the_gpu):
                    learned.findings.pop((kind, key), None)

    for place in np.flatnonzero(latched.confirmed.any(-1)).tolist():
        closed = batch[place]
        findings, keys = closed.node.learned.findings, closed.node.learned.keys
        diagnoses = {slot: verdict.explain((place, slot)) for slot in np.flatnonzero(latched.confirmed[place]).tolist()}
        suspicions = {cause: mask[place] for cause, mask in suspected.items()}
        # A symptom starts no alert, but costs none by joining one that its node has anyway.
        if any(found is kind for found, _ in findings) or not all(
            _is_symptom(kind, diagnosis, closed, slot, suspicions) for slot, diagnosis in diagnoses.items()
        ):
            for slot, diagnosis in diagnoses.items():
                earlier = findings.get((kind, keys[slot]))
                if not earlier or diagnosis.severity.rank > earlier.severity.rank:
                    since = diagnosis.onset or latched.since[place, slot]
                    finding = diagnosis.as_finding(kind, closed.node.name, closed.buffer.gpus[keys[slot]], since)
                    kept = {"since": earlier.since, "jobs": earlier.jobs} if earlier else {}
                    findings[kind, keys[slot]] = finding.model_copy(update=kept)


def _is_symptom(kind: Kind, diagnosis: Diagnosis, closed: ClosedWindow, slot: int, suspected: dict[Kind, Mask]) -> bool:
    """A cause never hides a symptom that is graver than itself."""
    causes, own_key = causes_of(kind), closed.node.learned.keys[slot]
    for (cause, key), finding in (closed.facts | closed.node.learned.findings).items():
        applies = cause in causes.on_the_node or (cause in causes.on_the_gpu and key == own_key)
        if applies and finding.severity.rank >= diagnosis.severity.rank:
            return True
    return diagnosis.severity is not Severity.CRITICAL and any(
        (cause in causes.on_the_gpu and mask[slot]) or (cause in causes.on_the_node and mask.any())
        for cause, mask in suspected.items()
    )
