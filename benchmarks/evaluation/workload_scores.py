"""Scores gpuvigil on other people's training runs, by repository."""

import random
from collections import Counter
from collections.abc import Collection, Sequence
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.evaluation.cases import Label
from benchmarks.evaluation.laid_over import FAULTS, lay_over
from benchmarks.evaluation.workloads import THINNED_TO_S, Run, replay_apart, thinned
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Severity


class Raised(NamedTuple):
    """One alert, with all its revisions."""

    run: str
    kind: str
    severity: Severity  # the highest that it reached
    verdict: str  # true, unclear or false

    @property
    def is_false_warning(self) -> bool:
        return self.verdict == "false" and self.severity != Severity.INFO


class Trial(NamedTuple):
    run: str
    fault: str
    delay_s: float | None  # None: no warning of the right kind, on the faulty GPUs alone, came in time


def _names_only(alerts: Sequence[Alert], label: Label) -> bool:
    gpus = {subject.gpu for alert in alerts for subject in alert.subjects}
    return alerts[0].kind in label.right_kinds and gpus <= label.gpus


def _by_id(alerts: Sequence[Alert]) -> list[list[Alert]]:
    firing = [alert for alert in alerts if alert.state == "firing"]
    return [[alert for alert in firing if alert.id == each] for each in dict.fromkeys(alert.id for alert in firing)]


def judged(run: Run, alerts: Sequence[Alert]) -> list[Raised]:
    """An alert that no label covers is false."""

    def verdict(revisions: list[Alert]) -> str:
        if any(_names_only(revisions, label) for label in run.faults):
            return "true"
        return "unclear" if any(_names_only(revisions, label) for label in run.unclear) else "false"

    return [
        Raised(run.name, own[0].kind, max((each.severity for each in own), key=lambda each: each.rank), verdict(own))
        for own in _by_id(alerts)
    ]


def as_recorded(runs: Sequence[Run], registry: Registry | None = None) -> list[Raised]:
    alerts = replay_apart([run.records for run in runs], registry)
    return [each for run, own in zip(runs, alerts, strict=True) for each in judged(run, own)]


def missed(runs: Sequence[Run], raised: Sequence[Raised]) -> list[str]:
    found = {each.run for each in raised if each.verdict == "true" and each.severity != Severity.INFO}
    return [run.name for run in runs if run.faults and run.name not in found]


def with_faults(
    runs: Sequence[Run], seed: int, names: Collection[str] = FAULTS, registry: Registry | None = None
) -> list[Trial]:
    laid = [(run, *each) for name in names for run in runs if (each := lay_over(run, name, seed))]
    trials = []
    for (run, _, label), alerts in zip(laid, replay_apart([records for _, records, _ in laid], registry), strict=True):
        warnings = (
            each for own in _by_id(alerts) if _names_only(own, label) for each in own if each.severity != "info"
        )
        delays = [delay for each in warnings if (delay := each.time.timestamp() - label.start) >= 0]
        trials.append(
            Trial(run.name, label.row, min((each for each in delays if each <= label.end - label.start), default=None))
        )
    return trials


def when_thinned(runs: Sequence[Run], seed: int) -> tuple[Counter[int], list[tuple[int, Raised]]]:
    """How many healthy runs were thinned to each interval, and what they raised. No run is made denser than it is."""
    rng = random.Random(seed)
    sound = [run for run in runs if not (run.faults or run.unclear)]
    paces = {run.name: median(np.diff([each.time.timestamp() for each in run.records])) for run in sound}
    chosen = [(run, step_s) for run in sound for step_s in THINNED_TO_S if step_s > 1.2 * paces[run.name]]
    alerts = replay_apart([list(thinned(run.records, step_s, rng.random())) for run, step_s in chosen])
    raised = [(step_s, each) for (run, step_s), own in zip(chosen, alerts, strict=True) for each in judged(run, own)]
    return Counter(step_s for _, step_s in chosen), raised
