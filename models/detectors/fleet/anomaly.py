"""A GPU that its cohort's models find anomalous, for several minutes."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from gpuvigil.models.anomaly.cohort import LOWEST_THRESHOLD, Cohort
from gpuvigil.models.core.arrays import Floats, any_of, known
from gpuvigil.models.core.debounce import Hold
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FleetDetector, FleetWindow
from gpuvigil.models.detectors.fleet.suspects import Suspect
from gpuvigil.models.features.other_nodes import with_other_nodes
from gpuvigil.models.features.rolling import feature_of
from gpuvigil.models.features.signals import EXPECTED, NOT_EXPLAINED_BY, OBSERVED, SIGNAL, Signal, all_signals
from gpuvigil.models.policy import Policy
from gpuvigil.models.settings import HoldSettings, Seconds
from gpuvigil.schemas.alerts import Evidence, Subject, gpu_key, key_of
from gpuvigil.schemas.kinds import BUILT_IN_KINDS, Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding, NodeReport, Summary
from gpuvigil.schemas.telemetry import Gpu, Resolve

HOLD_SAMPLES = 12
NORMAL_BELOW = 0.7
# Anomalies in the same signal that begin this close together are one incident.
SAME_INCIDENT_S = 1800.0
_EXPLAINING = frozenset(BUILT_IN_KINDS) - NOT_EXPLAINED_BY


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
    place: int
    gpu: Gpu


@state
class Anomaly(FleetDetector):
    cohorts: dict[str, Cohort] = stored("cohorts", factory=dict)  # by GPU model
    suspects: dict[str, dict[str, Suspect]] = stored("suspects", factory=dict)  # by node, then GPU

    def observe_summaries(self, summaries: Sequence[Summary], window: FleetWindow) -> None:
        """Scores every GPU under load first, and only then learns."""
        signals = all_signals(tuple(window.policy.config.metrics))
        summaries = with_other_nodes(summaries, window.groups, window.fleet)
        shown = set[str]().union(*(summary.features for summary in summaries))
        names = [SIGNAL + name for name in signals if SIGNAL + name in shown]
        values = _values_of(summaries, names)
        for model, members in self._members(summaries, any_of(known(values)).tolist()).items():
            cohort = self.cohorts.get(model) or self.cohorts.setdefault(model, Cohort())
            points = cohort.points_of(names, values[list(members)], (SIGNAL + name for name in signals))
            self._score_cohort(cohort, list(members.values()), points, signals, window.policy)
        self.suspects = {node: suspects for node, suspects in self.suspects.items() if suspects}

    def findings(self, reports: Sequence[NodeReport], window: FleetWindow) -> Iterable[Finding]:
        return self._findings_on(report.node for report in reports)

    def dismiss(self, command: Resolve, subject: Subject) -> None:
        """One that is accepted stays a suspect, so that its alert stays closed until the GPU has been normal again."""
        if command.alert.kind == Kind.ANOMALY and not command.accepts:
            self.suspects.get(subject.node, {}).pop(key_of(subject), None)

    def forget(self, node: str) -> None:
        self.suspects.pop(node, None)

    def _findings_on(self, nodes: Iterable[str]) -> list[Finding]:
        return [
            suspect.finding for node in nodes for suspect in self.suspects.get(node, {}).values() if suspect.finding
        ]

    def _members(self, summaries: Sequence[Summary], is_loaded: list[bool]) -> dict[str, dict[int, _Member]]:
        """By model, and then by their row among all the summaries' GPUs."""
        members: dict[str, dict[int, _Member]] = defaultdict(dict)
        rows = count()
        for summary in summaries:
            explained = self._drop_explained(summary)
            for place, gpu in enumerate(summary.gpus):
                if is_loaded[row := next(rows)] and gpu.index not in explained:
                    members[gpu.model or ""][row] = _Member(summary, place, gpu)
        return members

    def _drop_explained(self, summary: Summary) -> set[int | None]:
        """Returns the GPUs that have a named fault. They are suspects no more, nor are any that have left."""
        explained = {finding.subject.gpu for finding in summary.findings if finding.kind in _EXPLAINING}
        if suspects := self.suspects.get(summary.node):
            unexplained = {
                gpu_key(summary.node, gpu.uuid, gpu.index) for gpu in summary.gpus if gpu.index not in explained
            }
            self.suspects[summary.node] = {key: suspect for key, suspect in suspects.items() if key in unexplained}
        return explained

    def _score_cohort(
        self, cohort: Cohort, members: list[_Member], points: Floats, signals: Mapping[str, Signal], policy: Policy
    ) -> None:
        scores, incidents = cohort.score(points, policy.config.anomaly, signals), 0
        for row, (member, score) in enumerate(zip(members, scores.tolist(), strict=True)):
            summary, _, gpu = member
            if policy.has_rules:
                score *= policy.tuning(Kind.ANOMALY, summary, gpu).gain
            if score < cohort.threshold and gpu_key(summary.node, gpu.uuid, gpu.index) not in self.suspects.get(
                summary.node, ()
            ):
                continue
            if suspect := self._debounce(member, score, cohort.threshold, policy):
                diagnosis = _diagnose(member, dict(zip(cohort.signals, points[row].tolist(), strict=True)), signals)
                finding = diagnosis.as_finding(Kind.ANOMALY, summary.node, gpu, suspect.since)
                incidents += not any(_same_incident(finding, each) for each in self._findings_on(self.suspects))
                suspect.finding = finding
        gpu_days = sum(member.summary.seconds for member in members) / 86_400
        cohort.learn(points, sound=scores < NORMAL_BELOW * cohort.threshold)
        cohort.adapt_threshold(incidents, gpu_days * policy.config.anomaly.alerts_per_100_gpu_days / 100)

    def _debounce(self, member: _Member, score: float, threshold: float, policy: Policy) -> Suspect | None:
        """Returns the suspect if it should now fire."""
        summary, gpu = member.summary, member.gpu
        suspects, key = self.suspects.setdefault(summary.node, {}), gpu_key(summary.node, gpu.uuid, gpu.index)
        suspect = suspects.setdefault(key, Suspect(summary.start.timestamp()))
        # An alert ends when its GPU is normal again, and not because the threshold has risen past it.
        score /= LOWEST_THRESHOLD if suspect.finding else threshold
        hold = policy.settings(AnomalyHoldSettings, summary, gpu).hold
        fires, is_over = suspect.update(score, summary.seconds, summary.samples, hold)
        if is_over:
            del suspects[key]
        return suspect if fires else None


def _values_of(summaries: Sequence[Summary], names: Sequence[str]) -> Floats:
    """A row for each GPU, and a column for each signal."""
    columns: list[list[float | None]] = [[] for _ in names]
    for summary in summaries:
        features, blank = summary.features, [None] * len(summary.gpus)
        for column, name in zip(columns, names, strict=True):
            column += features.get(name, blank)
    return np.array(columns, dtype=float).reshape(len(names), sum(len(summary.gpus) for summary in summaries)).T


def _same_incident(one: Finding, other: Finding) -> bool:
    is_close = abs((one.since - other.since).total_seconds()) <= SAME_INCIDENT_S
    return is_close and one.evidence.get("metric") == other.evidence.get("metric")


def _diagnose(member: _Member, point: Mapping[str, float], signals: Mapping[str, Signal]) -> Diagnosis:
    """It tells of up to three metrics, each by its furthest signal."""
    ranked = sorted(((name.removeprefix(SIGNAL), size) for name, size in point.items()), key=lambda each: -abs(each[1]))
    moved: dict[str, float] = {}
    for name, size in ranked:
        is_told = any(signals[each].metric == signals[name].metric for each in moved)
        if abs(size) >= 0.4 * abs(ranked[0][1]) and len(moved) < 3 and not is_told:
            moved[name] = size
    readings = {
        name: [feature_of(member.summary, part + name, member.place) for part in (OBSERVED, EXPECTED)] for name in moved
    }
    text = "is unusual: " + "; ".join(signals[name].describe(*readings[name]) for name in moved)
    first, (observed, expected) = signals[ranked[0][0]], readings[ranked[0][0]]
    evidence: Evidence = {"features": list(moved), "metric": first.metric, "reading": first.title, "unit": first.unit}
    return Diagnosis(
        Severity.INFO, Action.WATCH, text, evidence | measured(observed=observed, expected=expected, **moved)
    )
