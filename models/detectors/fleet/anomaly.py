"""A GPU that both of its cohort's models find anomalous, for several minutes."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, known, otherwise
from gpuvigil.models.core.debounce import Hold
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FleetDetector, FleetWindow
from gpuvigil.models.detectors.fleet.suspects import Suspect
from gpuvigil.models.features.signals import SIGNALS
from gpuvigil.models.online.cohort import Cohort
from gpuvigil.models.policy import Policy
from gpuvigil.models.settings import HoldSettings, Seconds
from gpuvigil.schemas.alerts import Subject
from gpuvigil.schemas.kinds import BUILT_IN_KINDS, Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding, NodeReport, Summary
from gpuvigil.schemas.telemetry import Gpu

HOLD_SAMPLES = 36
NORMAL_BELOW = 0.7


class AnomalyHoldSettings(HoldSettings):
    kind = Kind.ANOMALY

    fire_after_s: Seconds = 300  # longer than the other detectors take, so that they name a fault first
    resolve_after_s: Seconds = 900

    @property
    def hold(self) -> Hold:
        """The models' scores are noisy, so windows that are not anomalous cancel less than they do elsewhere."""
        return Hold(
            fire_s=self.fire_after_s,
            fire_samples=HOLD_SAMPLES,
            resolve_s=self.resolve_after_s,
            resolve_samples=HOLD_SAMPLES,
            sound_below=NORMAL_BELOW,
            sound_cancels=2,
            borderline_cancels=0.5,
            fire_slack=0,
            resolve_slack=0,
        )


class _Member(NamedTuple):
    summary: Summary
    gpu: Gpu


@state
class Anomaly(FleetDetector):
    cohorts: dict[str, Cohort] = stored("cohorts", factory=dict)  # by GPU model
    suspects: dict[str, dict[str, Suspect]] = stored("suspects", factory=dict)  # by node, then GPU

    def observe_summaries(self, summaries: Sequence[Summary], window: FleetWindow) -> None:
        """Scores every GPU first, and only then learns."""
        members: dict[str, list[_Member]] = defaultdict(list)
        points: dict[str, list[Floats]] = defaultdict(list)
        for summary in summaries:
            explained = {finding.subject.gpu for finding in summary.findings if finding.kind in BUILT_IN_KINDS}
            if suspects := self.suspects.get(summary.node):
                unexplained = {_key(gpu.uuid, gpu.index) for gpu in summary.gpus if gpu.index not in explained}
                self.suspects[summary.node] = {key: each for key, each in suspects.items() if key in unexplained}
            for gpu, point in _points(summary):
                if gpu.index not in explained:
                    members[gpu.model or ""].append(_Member(summary, gpu))
                    points[gpu.model or ""].append(point)
        for model in members:
            self._score_cohort(self._cohort(model), members[model], np.array(points[model]), window.policy)
        self.suspects = {node: suspects for node, suspects in self.suspects.items() if suspects}

    def findings(self, reports: Sequence[NodeReport], window: FleetWindow) -> Iterable[Finding]:
        return (finding for report in reports for finding in self._findings_on(report.node))

    def dismiss(self, kind: str, subject: Subject, *, relearn: bool) -> None:
        """With `relearn` it stays a suspect, so that its alert stays closed until the GPU has been normal again."""
        if kind == Kind.ANOMALY and not relearn:
            self.suspects.get(subject.node, {}).pop(_key(subject.uuid, subject.gpu), None)

    def forget(self, node: str) -> None:
        self.suspects.pop(node, None)

    def _findings_on(self, node: str) -> list[Finding]:
        return [suspect.finding for suspect in self.suspects.get(node, {}).values() if suspect.finding]

    def _cohort(self, model: str) -> Cohort:
        if model not in self.cohorts or self.cohorts[model].signals != list(SIGNALS):
            self.cohorts[model] = Cohort()
        return self.cohorts[model]

    def _score_cohort(self, cohort: Cohort, members: list[_Member], points: Floats, policy: Policy) -> None:
        scores, alerts = cohort.score(points), 0
        for member, point, score in zip(members, points, scores.tolist(), strict=True):
            summary, gpu = member
            score *= policy.tuning(Kind.ANOMALY, summary, gpu).gain
            # River costs far more than the PCA, so it is asked only where its answer can matter.
            if score >= 1 and not cohort.river_agrees(point, policy.config.anomaly):
                score = NORMAL_BELOW
            if score >= 1 or _key(gpu.uuid, gpu.index) in self.suspects.get(summary.node, ()):
                had_none = not self._findings_on(summary.node)
                self._debounce(member, point, score, policy)
                alerts += had_none and bool(self._findings_on(summary.node))
        gpu_days = sum(member.summary.seconds for member in members) / 86_400
        cohort.adapt_threshold(alerts, gpu_days * policy.config.anomaly.alerts_per_100_gpu_days / 100)
        cohort.learn(points, sound=scores < NORMAL_BELOW)

    def _debounce(self, member: _Member, point: Floats, score: float, policy: Policy) -> None:
        summary, gpu = member
        suspects, key = self.suspects.setdefault(summary.node, {}), _key(gpu.uuid, gpu.index)
        suspect = suspects.setdefault(key, Suspect(summary.start.timestamp()))
        hold = policy.settings(AnomalyHoldSettings, summary, gpu).hold
        fires, is_over = suspect.update(score, summary.seconds, summary.samples, hold)
        if fires:
            suspect.finding = _diagnose(point).as_finding(Kind.ANOMALY, summary.node, gpu, suspect.since)
        elif is_over:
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
