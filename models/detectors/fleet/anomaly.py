"""`anomaly`: a GPU that both of its cohort's models find strange, for minutes on end."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, known, otherwise
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.features.signals import SIGNALS
from gpuvigil.models.online.cohort import Cohort
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.alerts import Subject
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding, Summary
from gpuvigil.schemas.telemetry import Gpu

# Longer than the named detectors take, so that they speak first.
FIRE_S = 300.0
FIRE_SAMPLES = 36
CLEAR_S = 900.0
ORDINARY_BELOW = 0.7


class _Member(NamedTuple):
    summary: Summary
    gpu: Gpu


@dataclass
class _Suspect:
    since: float
    strange_s: float = 0.0
    strange_samples: float = 0.0
    ordinary_s: float = 0.0
    finding: Finding | None = None


@dataclass
class Anomalies:
    cohorts: dict[str, Cohort] = field(default_factory=dict)
    suspects: dict[str, dict[str, _Suspect]] = field(default_factory=dict)  # by node, then GPU

    def judge(self, summaries: list[Summary], policy: Policy) -> None:
        """Scores every GPU first, and only then learns."""
        members: dict[str, list[_Member]] = defaultdict(list)
        points: dict[str, list[Floats]] = defaultdict(list)
        for summary in summaries:
            explained = {finding.subject.gpu for finding in summary.findings}
            if suspects := self.suspects.get(summary.node):
                open_to_doubt = {_key(gpu.uuid, gpu.index) for gpu in summary.gpus if gpu.index not in explained}
                self.suspects[summary.node] = {key: each for key, each in suspects.items() if key in open_to_doubt}
            for gpu, point in _points(summary):
                if gpu.index not in explained:
                    members[gpu.model or ""].append(_Member(summary, gpu))
                    points[gpu.model or ""].append(point)
        for model in members:
            self._judge_cohort(self._cohort(model), members[model], np.array(points[model]), policy)
        self.suspects = {node: suspects for node, suspects in self.suspects.items() if suspects}

    def findings_on(self, node: str) -> list[Finding]:
        return [suspect.finding for suspect in self.suspects.get(node, {}).values() if suspect.finding]

    def forget(self, subject: Subject) -> None:
        self.suspects.get(subject.node, {}).pop(_key(subject.uuid, subject.gpu), None)

    def _cohort(self, model: str) -> Cohort:
        if model not in self.cohorts or self.cohorts[model].signals != list(SIGNALS):
            self.cohorts[model] = Cohort()
        return self.cohorts[model]

    def _judge_cohort(self, cohort: Cohort, members: list[_Member], points: Floats, policy: Policy) -> None:
        strangeness = cohort.strangeness(points)
        alerts = 0
        for member, point, score in zip(members, points, strangeness.tolist(), strict=True):
            summary, gpu = member
            tuning = policy.tuning(Kind.ANOMALY, summary.node, gpu.model, summary.labels)
            score *= tuning.sensitivity * tuning.enabled
            # River costs far more than the PCA, so it votes only where its vote can matter.
            if score >= 1 and cohort.river_agrees(point, policy.anomaly):
                was_quiet = not self.findings_on(summary.node)
                self._suspect(member, point)
                alerts += was_quiet and bool(self.findings_on(summary.node))
            elif summary.node in self.suspects:
                self._reprieve(member, ordinary=score < ORDINARY_BELOW)
        gpu_days = sum(member.summary.seconds for member in members) / 86_400
        cohort.account(alerts, gpu_days * policy.anomaly.alerts_per_100_gpu_days / 100)
        cohort.learn(points, sound=strangeness < ORDINARY_BELOW)

    def _suspect(self, member: _Member, point: Floats) -> None:
        summary, gpu = member
        suspects = self.suspects.setdefault(summary.node, {})
        suspect = suspects.setdefault(_key(gpu.uuid, gpu.index), _Suspect(summary.start.timestamp()))
        suspect.strange_s += summary.seconds
        suspect.strange_samples += summary.samples
        suspect.ordinary_s = 0
        if not suspect.finding and suspect.strange_s >= FIRE_S and suspect.strange_samples >= FIRE_SAMPLES:
            suspect.finding = _diagnose(point).as_finding(Kind.ANOMALY, summary.node, gpu, suspect.since)

    def _reprieve(self, member: _Member, *, ordinary: bool) -> None:
        summary, gpu = member
        suspects, key = self.suspects[summary.node], _key(gpu.uuid, gpu.index)
        if suspect := suspects.get(key):
            weight = 2 if ordinary else 0.5
            suspect.strange_s -= weight * summary.seconds
            suspect.strange_samples -= weight * summary.samples
            suspect.ordinary_s += summary.seconds * ordinary
            is_over = suspect.ordinary_s >= max(CLEAR_S, FIRE_SAMPLES * summary.seconds / max(summary.samples, 1))
            if is_over if suspect.finding else suspect.strange_s <= 0:
                del suspects[key]


def _key(uuid: str | None, index: int | None) -> str:
    return uuid or str(index)


def _points(summary: Summary) -> list[tuple[Gpu, Floats]]:
    """The GPUs that were under load. A signal that a GPU lacks counts as being as expected."""
    if summary.features.keys().isdisjoint(SIGNALS):
        return []
    blank = [None] * len(summary.gpus)
    values = np.array([summary.features.get(name, blank) for name in SIGNALS], dtype=float).T
    points = np.clip(otherwise(values, 0), -100, 100)
    return [(summary.gpus[place], points[place]) for place in np.flatnonzero(known(values).any(-1)).tolist()]


def _diagnose(point: Floats) -> Diagnosis:
    ranked = sorted(zip(SIGNALS, point.tolist(), strict=True), key=lambda signal: -abs(signal[1]))
    moved = {name: value for name, value in ranked[:3] if abs(value) >= 0.4 * abs(ranked[0][1])}
    text = "behaves unlike its cohort: " + ", ".join(SIGNALS[name][value < 0] for name, value in moved.items())
    sizes = {name.removeprefix("signal."): value for name, value in moved.items()}
    return Diagnosis(Severity.INFO, Action.WATCH, text, {"features": list(sizes)} | measured(**sizes))
