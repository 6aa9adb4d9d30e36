"""Decides whether a node has passed a trial."""

from collections.abc import Iterator, Sequence
from typing import Literal

from pydantic import BaseModel

from gpuvigil.models.detectors.registry import Registry
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.answers import NodeFitness, UnderLoad
from gpuvigil.schemas.faults import is_only_logged, repair_for
from gpuvigil.schemas.kinds import Action, Kind
from gpuvigil.schemas.summaries import Finding
from gpuvigil.verify.findings import faults_in, in_words
from gpuvigil.verify.trial import Trial
from gpuvigil.verify.under_load import shortfalls, under_load

Result = Literal["passed", "failed", "inconclusive"]

_REPAIRS = {Action.RESET_GPU: "reset", Action.REBOOT: "reboot", Action.REPLACE: "new GPU"}


class Verdict(BaseModel):
    cluster: str
    node: str
    result: Result
    reasons: list[str]
    gpus: list[UnderLoad] = []
    closed: list[str] = []  # alert ids


def judge(
    node: NodeFitness, trial: Trial, sound: Sequence[UnderLoad], registry: Registry, min_loaded_s: float
) -> Verdict:
    """`node` is as it stands after the trial, whose command may have made the repair."""

    def verdict(result: Result, reasons: list[str], gpus: Sequence[UnderLoad] = ()) -> Verdict:
        return Verdict(cluster=node.cluster, node=node.node, result=result, reasons=reasons, gpus=list(gpus))

    samples = [record for record in trial.records if record.gpus]
    counts_errors = any("ecc_uncorrected_total" in record.metrics for record in samples)
    failures = [
        *missing_repairs(node, counts_errors=counts_errors),
        *trial.failures,
        *map(in_words, faults_in(trial.records, registry)),
    ]
    doubts = [each for each in (trial.trouble, trial.doubt) if each]
    if not samples:
        return verdict("failed", failures) if failures else verdict("inconclusive", doubts)
    if (count := len(samples[-1].gpus)) < len(node.gpus):
        failures.append(f"it has {count} GPUs, and had {len(node.gpus)}")
    measured = [under_load(samples, gpu) for gpu in samples[-1].gpus]
    loaded = [own for own, seconds in measured if seconds >= min_loaded_s]
    failures += [reason for own in loaded for reason in shortfalls(own, loaded, sound)]
    # A program that never loaded a GPU has failed for reasons of its own, as when ssh is refused.
    if failures or (trial.trouble and loaded):
        return verdict("failed", [*failures, *filter(None, [trial.trouble])], loaded)
    if short := [str(own.gpu) for own, seconds in measured if seconds < min_loaded_s]:
        seconds = min(seconds for _, seconds in measured)
        doubts.append(f"GPU {', '.join(short)} had too little load: as little as {seconds:.0f} s of {min_loaded_s:g}")
    if doubts:
        return verdict("inconclusive", doubts, loaded)
    with_past = sum(any((measured.gpu, measured.model) == (own.gpu, own.model) for measured in sound) for own in loaded)
    return verdict(
        "passed", [f"{len(loaded)} GPUs held their load; {with_past} had a sound past to compare with"], loaded
    )


def missing_repairs(node: NodeFitness, *, counts_errors: bool = True) -> Iterator[str]:
    """The repairs that were asked for and have not been seen, where no load can stand in for that.

    A GPU can carry a load while it awaits its reset. Only one whose fault shows in its readings proves itself that way.
    """
    faults: list[Alert | Finding] = [*node.faults, *node.standing]
    for fault in faults:
        repair = repair_for(fault)
        is_unseen = is_only_logged(fault) or (fault.kind == Kind.MEMORY_ERRORS and not counts_errors)
        if repair and (is_unseen or repair is Action.REPLACE):
            text = fault.summary if isinstance(fault, Alert) else in_words(fault)
            yield f"{text}, and no {_REPAIRS[repair]} has been seen since"
