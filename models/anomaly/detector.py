"""`anomaly`: a GPU that both of its cohort's models find strange, for minutes on end."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuvigil.models.anomaly.cohort import Cohort
from gpuvigil.models.anomaly.signals import SIGNALS
from gpuvigil.models.arrays import Floats, known, otherwise
from gpuvigil.models.diagnosis import Diagnosis, measured
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding, Summary
from gpuvigil.schemas.telemetry import Gpu

STRANGE = 4.0
# Longer than the named detectors take, so that they speak first.
FIRE_S = 360.0
FIRE_SAMPLES = 24
CLEAR_S = 900.0


class _Member(NamedTuple):
    summary: Summary
    gpu: Gpu


@dataclass
class _Suspect:
    since: float
    strange_s: float = 0.0
    strange_samples: int = 0
    ordinary_s: float = 0.0
    finding: Finding | None = None


@dataclass
class Anomalies:
    cohorts: dict[str, Cohort] = field(default_factory=dict)
    suspects: dict[str, dict[str, _Suspect]] = field(default_factory=dict)  # by node, then GPU

    def judge(self, summaries: list[Summary]) -> dict[str, list[Finding]]:
        """Scores every GPU first, and only then learns. Returns the findings that hold, by node."""
        members: dict[str, list[_Member]] = defaultdict(list)
        points: dict[str, list[Floats]] = defaultdict(list)
        for summary in summaries:
            self._drop_explained(summary)
            explained = {finding.subject.gpu for finding in summary.findings}
            for gpu, point in _points(summary):
                if gpu.index not in explained:
                    members[gpu.model or ""].append(_Member(summary, gpu))
                    points[gpu.model or ""].append(point)
        for model in members:
            self._judge_cohort(self._cohort(model), members[model], np.array(points[model]))
        self.suspects = {node: suspects for node, suspects in self.suspects.items() if suspects}
        return {
            node: [suspect.finding for suspect in suspects.values() if suspect.finding]
            for node, suspects in self.suspects.items()
        }

    def _cohort(self, model: str) -> Cohort:
        if model not in self.cohorts or self.cohorts[model].signals != list(SIGNALS):
            self.cohorts[model] = Cohort()
        return self.cohorts[model]

    def _drop_explained(self, summary: Summary) -> None:
        if suspects := self.suspects.get(summary.node):
            explained = {finding.subject.gpu for finding in summary.findings}
            unexplained = {_key(gpu) for gpu in summary.gpus if gpu.index not in explained}
            self.suspects[summary.node] = {key: each for key, each in suspects.items() if key in unexplained}

    def _judge_cohort(self, cohort: Cohort, members: list[_Member], points: Floats) -> None:
        score = cohort.distance(points) / STRANGE
        for place, member in enumerate(members):
            # The trees cost far more than the PCA, so they vote only where their vote can matter.
            if score[place] >= 1 and cohort.trees_agree(points[place]):
                self._suspect(member, points[place])
            elif member.summary.node in self.suspects:
                self._reprieve(member, ordinary=score[place] < 0.7)
        cohort.learn(points, sound=score < 0.7)

    def _suspect(self, member: _Member, point: Floats) -> None:
        summary, gpu = member
        suspects = self.suspects.setdefault(summary.node, {})
        suspect = suspects.setdefault(_key(gpu), _Suspect(summary.start.timestamp()))
        suspect.strange_s += summary.seconds
        suspect.strange_samples += summary.samples
        suspect.ordinary_s = 0
        if not suspect.finding and suspect.strange_s >= FIRE_S and suspect.strange_samples >= FIRE_SAMPLES:
            suspect.finding = _diagnose(point).as_finding(Kind.ANOMALY, summary.node, gpu, suspect.since)

    def _reprieve(self, member: _Member, *, ordinary: bool) -> None:
        summary, gpu = member
        suspects = self.suspects[summary.node]
        if suspect := suspects.get(_key(gpu)):
            suspect.strange_s -= summary.seconds * (2 if ordinary else 0.5)
            suspect.ordinary_s += summary.seconds * ordinary
            if suspect.ordinary_s >= CLEAR_S if suspect.finding else suspect.strange_s <= 0:
                del suspects[_key(gpu)]


def _key(gpu: Gpu) -> str:
    return gpu.uuid or str(gpu.index)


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
