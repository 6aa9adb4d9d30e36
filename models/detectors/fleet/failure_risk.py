"""Keeps each GPU's history, which follows its UUID from node to node, and reports those that stand out.

A GPU stands out by fixed rules from the first day, and by the failure predictor's forecast once that has earned it.
"""

from collections.abc import Iterable, Sequence
from heapq import nsmallest
from typing import NamedTuple

from pydantic import Field

from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.inventory import subject_of
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FleetDetector, FleetWindow
from gpuvigil.models.detectors.fleet.failure_forecast import FailureForecast
from gpuvigil.models.detectors.fleet.false_alarms import FalseAlarms
from gpuvigil.models.features.trends import BOUNDS, TRENDS
from gpuvigil.models.forecast.past import REMEMBERED_FAULTS, REMEMBERED_S, SAME_FAULT_S
from gpuvigil.models.forecast.risk import History
from gpuvigil.models.forecast.scorecard import NEEDS_PRECISION, WARNS_FROM
from gpuvigil.models.settings import DetectorSettings, Positive
from gpuvigil.schemas.alerts import Alert, Evidence, Subject, gpu_key, key_of
from gpuvigil.schemas.faults import is_hardware_fault
from gpuvigil.schemas.health import Forecast, Risk, TrackRecord
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.repairs import RepairLog
from gpuvigil.schemas.summaries import Finding, NodeReport, Summary
from gpuvigil.schemas.telemetry import Resolve
from gpuvigil.schemas.timeline import WINDOW_S
from gpuvigil.schemas.units import DAY_S, HOUR_S

RANKED = 100


class FailureRiskSettings(DetectorSettings):
    kind = Kind.FAILURE_RISK

    faults_in_30_days: int = Field(3, ge=2, le=REMEMBERED_FAULTS)
    trend_within_days: Positive = 14
    # These two hold for a whole cluster, since it has one track record.
    warns_from: float = Field(WARNS_FROM, ge=0.01, lt=1)
    needs_precision: float = Field(NEEDS_PRECISION, gt=0, le=1)


class WholeCluster(NamedTuple):
    """A place that a rule selects only by its cluster."""

    cluster: str
    node: str = ""
    labels: None = None


@state
class FailureRisk(FleetDetector):
    histories: dict[str, History] = stored("histories", factory=dict)
    forecast: FailureForecast = stored("forecast", factory=FailureForecast)
    false_alarms: FalseAlarms = stored("false_alarms", factory=FalseAlarms)
    cluster: str = stored("cluster", default="")

    def is_empty(self) -> bool:
        """What the predictor has learned outlasts the nodes that taught it."""
        return not (self.histories or self.forecast.predictor.model.weights or self.forecast.repair_logs.pages)

    def observe_window(self, window: FleetWindow) -> None:
        findings = self.false_alarms.others(window.all_findings(), window.start)
        self._note_faults(findings, window.start)
        self._forecast(findings, window)

    def _forecast(self, findings: list[Finding], window: FleetWindow) -> None:
        now, predictor = window.start, self.forecast.predictor
        if window.summaries:
            self.cluster = window.summaries[0].cluster
            predictor.roster.observe(window.summaries, now)
        self.forecast.observe_faults(findings, window, self.cluster)
        if predictor.is_due(now):
            settings = window.policy.settings(FailureRiskSettings, WholeCluster(self.cluster), None)
            predictor.scorecard.set_standard(settings.warns_from, settings.needs_precision)
            self.forecast.revise(predictor.forecast(now, self._trends_due()), now)

    def _trends_due(self) -> dict[str, float]:
        return {
            key: min(due[1] for due in history.due.values()) for key, history in self.histories.items() if history.due
        }

    def _note_faults(self, findings: list[Finding], now: float) -> None:
        for finding in findings:
            if not _is_a_fault(finding):
                continue
            history, since = self._history_of(finding.subject, now), finding.since.timestamp()
            # A hot GPU that falls off the bus two days later has had two faults.
            quiet_since = history.faults[-1][0] if _has_worsened(history, finding) else history.faulty_at
            if since - quiet_since > SAME_FAULT_S:
                history.faults = [*history.faults, (since, _name(finding))][-REMEMBERED_FAULTS:]
            # A GPU that has moved is still reported as lost by its old node, which must not keep the fault fresh.
            if history.subject.node == finding.subject.node or since > history.faulty_at:
                history.faulty_at = now

    def observe_summaries(self, summaries: Sequence[Summary], window: FleetWindow) -> None:
        for summary in summaries:
            self._observe(summary, window)

    def _observe(self, summary: Summary, window: FleetWindow) -> None:
        others = (*summary.findings, *window.facts.get(summary.node, ()), *window.compared.get(summary.node, ()))
        now, features = summary.time.timestamp(), summary.features
        rows = features.get("remapped_rows_uncorrected_total.latest", [None] * len(summary.gpus))
        has_trends = any(f"trend.{name}.likely_h" in features for name in TRENDS)
        for place, gpu in enumerate(summary.gpus):
            due = _due(summary, place) if has_trends else None
            if gpu.status or not (due or rows[place] or gpu_key(summary.node, gpu.uuid, gpu.index) in self.histories):
                continue
            subject = subject_of(summary.node, gpu)
            history = self._history_of(subject, now)
            if subject != history.subject:
                if now < history.seen_at:
                    continue
                history.subject, history.finding = subject, None
            history.seen_at = now
            history.rows, history.due = int(rows[place] or history.rows), history.due if due is None else due
            has_a_fault = any(_is_a_fault(each) and each.subject == subject for each in others)
            if not _stands_out(history, now, window.policy.settings(FailureRiskSettings, summary, gpu)):
                history.finding = None
            elif not history.finding and not has_a_fault:
                history.finding = _diagnose(history, now).as_finding(Kind.FAILURE_RISK, summary.node, gpu, now)

    def findings(self, reports: Sequence[NodeReport], window: FleetWindow) -> Iterable[Finding]:
        for report in reports if self.histories or self.forecast.findings else ():
            for gpu in report.gpus:
                history = self.histories.get(key := gpu_key(report.node, gpu.uuid, gpu.index))
                finding = self.forecast.findings.get(key) or (history and history.finding)
                if finding and finding.subject.node == report.node:
                    yield finding

    def explains(self, finding: Finding, report: NodeReport, window: FleetWindow) -> bool:
        """A silent node whose GPUs all report from another has been renamed."""
        if finding.kind != Kind.NODE_SILENT or not report.gpus:
            return False
        roster = self.forecast.predictor.roster
        rows = [roster.rows.get(gpu.uuid or "") for gpu in report.gpus]
        return all(row is not None and roster.seats[row].node != report.node for row in rows)

    def forget(self, node: str) -> None:
        self.forecast.predictor.roster.take_out(node, self.forecast.predictor.observed_at)

    def dismiss(self, command: Resolve, subject: Subject) -> None:
        if command.alert.kind == Kind.FAILURE_RISK and command.relearn:
            self.histories.pop(key_of(subject), None)

    def retract(self, alert: Alert, now: float) -> None:
        """A false alarm is neither a past fault nor a label."""
        start, end = alert.started_at.timestamp(), alert.time.timestamp() if alert.resolution else now
        for subject in alert.subjects:
            self.false_alarms.add(alert.kind, subject, start, end)
            if history := self.histories.get(key_of(subject)):
                history.retract(alert.kind, start, end)
            keys = {seat.key for seat in self.forecast.slots_of(subject)}
            for key in keys | {key_of(subject)}:
                # The predictor dates a fault by the start of its window.
                self.forecast.predictor.past.retract(key, alert.kind, start - WINDOW_S, end)

    def take_repair_log(self, log: RepairLog) -> None:
        self.forecast.repair_logs.take(log, self.forecast.predictor)

    def drop_expired(self, now: float) -> None:
        self.histories = {
            key: history
            for key, history in self.histories.items()
            if now - history.seen_at < REMEMBERED_S and history.score(now) > 1
        }

    def ranking(self, now: float) -> list[Risk]:
        # One that was taken out keeps its history, in case it is put into another node.
        roster = self.forecast.predictor.roster
        present = [
            (-score, key)
            for key, history in self.histories.items()
            if now - max(history.seen_at, history.faulty_at) < 7 * DAY_S and (score := history.score(now)) > 1
            if not roster.was_taken_out(key)
        ]
        worst = [(key, self.histories[key], -score) for score, key in nsmallest(RANKED, present)]
        probabilities = self.forecast.probabilities([key for key, *_ in worst], self._trends_due())
        return [
            Risk(
                subject=history.subject,
                score=score,
                reasons=history.reasons(now),
                trends=history.trends(now),
                probability=probabilities.get(key),
            )
            for key, history, score in worst
        ]

    @property
    def forecast_at(self) -> float:
        return self.forecast.predictor.forecast_at

    def forecasts(self) -> list[Forecast]:
        return self.forecast.all_gpus(self._trends_due())

    def track_record(self) -> TrackRecord:
        return self.forecast.predictor.scorecard.track_record()

    def _history_of(self, subject: Subject, now: float) -> History:
        return self.histories.setdefault(key_of(subject), History(subject, now))


def _is_a_fault(finding: Finding) -> bool:
    is_of_a_gpu = finding.subject.gpu is not None or finding.subject.uuid is not None
    return is_of_a_gpu and is_hardware_fault(finding)


def _has_worsened(history: History, finding: Finding) -> bool:
    return finding.severity is Severity.CRITICAL and bool(history.faults) and history.faults[-1][1] != _name(finding)


def _name(finding: Finding) -> str:
    xids = finding.evidence.get("xids")
    return f"Xid {xids[0]}" if finding.kind == Kind.XID and isinstance(xids, list) and xids else finding.kind


def _due(summary: Summary, place: int) -> dict[str, tuple[float, ...]] | None:
    """None if this window says nothing of the GPU's trends."""
    blank, now = [None] * len(summary.gpus), summary.time.timestamp()
    hours = {name: [summary.features.get(f"trend.{name}.{bound}", blank)[place] for bound in BOUNDS] for name in TRENDS}
    if all(left[1] is None for left in hours.values()):
        return None
    return {name: tuple(now + (each or 0) * HOUR_S for each in left) for name, left in hours.items() if all(left)}


def _stands_out(history: History, now: float, settings: FailureRiskSettings) -> bool:
    """An open finding stays on less evidence than starts one. A trend does not count for a day after a fault,
    since that fault has an alert of its own.
    """
    slack = 2 if history.finding else 1
    is_due_soon = any((due[-1] - now) / DAY_S <= slack * settings.trend_within_days for due in history.due.values())
    return (is_due_soon and now - history.faulty_at > DAY_S) or len(
        history.recent(now)
    ) > settings.faults_in_30_days - slack


def _diagnose(history: History, now: float) -> Diagnosis:
    reasons = history.reasons(now)
    evidence: Evidence = measured(score=history.score(now), faults_in_30_days=len(history.recent(now)))
    for trend in history.trends(now)[:1]:
        evidence |= {"trend": trend.signal} | measured(**{f"limit_{name}": getattr(trend, name) for name in BOUNDS})
    return Diagnosis(Severity.INFO, Action.WATCH, f"is at risk: {'; '.join(reasons)}", evidence | {"reasons": reasons})
