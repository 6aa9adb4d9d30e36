"""Keeps each GPU's history, which follows its UUID from node to node, and reports those that stand out."""

from collections.abc import Iterable, Sequence
from heapq import nsmallest

from pydantic import Field

from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.inventory import subject_of
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FleetDetector, FleetWindow
from gpuvigil.models.features.trends import BOUNDS, TRENDS
from gpuvigil.models.online.risk import DAY_S, HOUR_S, History
from gpuvigil.models.settings import DetectorSettings, Positive
from gpuvigil.schemas.alerts import Evidence, Subject
from gpuvigil.schemas.health import Risk
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding, NodeReport, Summary

# One fault shows in several ways, and comes and goes with the load until it is mended.
SAME_FAULT_S = 6 * HOUR_S
REMEMBERED_S, REMEMBERED_FAULTS = 365 * DAY_S, 16
RANKED = 100


class FailureRiskSettings(DetectorSettings):
    kind = Kind.FAILURE_RISK

    faults_in_30_days: int = Field(3, ge=2, le=REMEMBERED_FAULTS)
    trend_within_days: Positive = 14


@state
class FailureRisk(FleetDetector):
    histories: dict[str, History] = stored("histories", factory=dict)

    def observe_window(self, window: FleetWindow) -> None:
        now = window.start
        for finding in window.all_findings():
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
            if gpu.status or not (due or rows[place] or _key(summary.node, gpu.uuid, gpu.index) in self.histories):
                continue
            subject = subject_of(summary.node, gpu)
            history = self._history_of(subject, now)
            if subject != history.subject:
                if now < history.seen_at:
                    continue
                history.subject, history.finding = subject, None
            history.seen_at = now
            history.rows, history.due = int(rows[place] or history.rows), history.due if due is None else due
            has_a_fault = any(_is_a_fault(each) and each.subject.gpu == gpu.index for each in others)
            if not _stands_out(history, now, window.policy.settings(FailureRiskSettings, summary, gpu)):
                history.finding = None
            elif not history.finding and not has_a_fault:
                history.finding = _diagnose(history, now).as_finding(Kind.FAILURE_RISK, summary.node, gpu, now)

    def findings(self, reports: Sequence[NodeReport], window: FleetWindow) -> Iterable[Finding]:
        for report in reports if self.histories else ():
            histories = (self.histories.get(_key(report.node, gpu.uuid, gpu.index)) for gpu in report.gpus)
            yield from (
                each.finding for each in histories if each and each.finding and each.subject.node == report.node
            )

    def dismiss(self, kind: str, subject: Subject, *, relearn: bool) -> None:
        if kind == Kind.FAILURE_RISK and relearn:
            self.histories.pop(_key(subject.node, subject.uuid, subject.gpu), None)

    def drop_expired(self, now: float) -> None:
        self.histories = {
            key: each
            for key, each in self.histories.items()
            if now - each.seen_at < REMEMBERED_S and each.score(now) > 1
        }

    def ranking(self, now: float) -> list[Risk]:
        # One that was taken out keeps its history, in case it is put into another node.
        present = [
            (-score, key)
            for key, each in self.histories.items()
            if now - max(each.seen_at, each.faulty_at) < 7 * DAY_S and (score := each.score(now)) > 1
        ]
        worst = [(self.histories[key], -score) for score, key in nsmallest(RANKED, present)]
        return [
            Risk(subject=each.subject, score=score, reasons=each.reasons(now), trends=each.trends(now))
            for each, score in worst
        ]

    def _history_of(self, subject: Subject, now: float) -> History:
        return self.histories.setdefault(_key(subject.node, subject.uuid, subject.gpu), History(subject, now))


def _key(node: str, uuid: str | None, index: int | None) -> str:
    return uuid or f"{node}/{index}"


def _is_a_fault(finding: Finding) -> bool:
    is_of_a_gpu = finding.subject.gpu is not None or finding.subject.uuid is not None
    return is_of_a_gpu and finding.category == "hardware" and finding.kind != Kind.FAILURE_RISK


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
