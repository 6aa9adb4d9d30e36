"""Ranks GPUs by their history, which follows their UUID from node to node.

It is a ranking. Faults do cluster in time, but no public data supports a claim to predict a sudden one.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from heapq import nsmallest

from gpuvigil.models.core.diagnosis import Diagnosis, duration, measured
from gpuvigil.models.core.inventory import subject_of
from gpuvigil.models.features.trends import BOUNDS, TRENDS
from gpuvigil.models.online.hazard import FITTED
from gpuvigil.schemas.alerts import Evidence, Subject
from gpuvigil.schemas.health import Risk, Trend
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding, NodeReport, Summary

HOUR_S, DAY_S = 3600.0, 86_400.0
# One fault shows in several ways, and comes and goes with the load until it is mended.
SAME_FAULT_S = 6 * HOUR_S
REMEMBERED_S, REMEMBERED_FAULTS = 365 * DAY_S, 16
RECENT_S, REPEATS = 30 * DAY_S, 3
SOON_H = 14 * 24.0
# Judgement, not a fit: the public record has no telemetry. A trend that is due counts as a fresh fault.
PER_REMAPPED_ROW = 1.0
RANKED = 100

_TREND_WORDS = {
    "temperature": ("it runs ever warmer than its peers", "its limit"),
    "corrected_errors": ("its corrected memory errors multiply", "1,000 an hour"),
    "remapped_rows": ("it keeps remapping rows", "the last spare one"),
}


@dataclass
class History:
    subject: Subject
    heard_at: float
    faults: list[tuple[float, str]] = field(default_factory=list)
    faulty_at: float = 0.0
    rows: int = 0
    due: dict[str, tuple[float, ...]] = field(default_factory=dict)  # by trend, the times of its `BOUNDS`
    finding: Finding | None = None

    def recent(self, now: float) -> list[str]:
        return [name for time, name in self.faults if now - time < RECENT_S]

    def trends(self, now: float) -> list[Trend]:
        return [
            Trend(
                signal=name,
                **{bound: round(max(at - now, 0) / HOUR_S, 1) for bound, at in zip(BOUNDS, due, strict=True)},
            )
            for name, due in sorted(self.due.items(), key=lambda item: item[1][1])
        ]

    def score(self, now: float) -> float:
        # The last fault stays fresh for as long as it holds.
        times = [*(time for time, _ in self.faults[:-1]), self.faulty_at] if self.faults else []
        of_faults = sum(FITTED.added_by((now - time) / DAY_S) for time in times)
        of_trends = sum(FITTED.recent / (1 + max(due[1] - now, 0) / (7 * DAY_S)) for due in self.due.values())
        return round(1 + of_faults + of_trends + PER_REMAPPED_ROW * self.rows, 2)

    def reasons(self, now: float) -> list[str]:
        reasons = []
        if self.faults:
            names = Counter(name for _, name in self.faults).most_common(4)
            listed = ", ".join(f"{name}{f' {count} times' * (count > 1)}" for name, count in names)
            sound_s = now - self.faulty_at
            reasons.append(
                f"it has had {listed}, " + (f"until {duration(sound_s)} ago" if sound_s > HOUR_S else "until now")
            )
        for trend in self.trends(now):
            what, limit = _TREND_WORDS[trend.signal]
            span = f"{duration(trend.soonest_h * HOUR_S)} to {duration(trend.latest_h * HOUR_S)}"
            reasons.append(f"{what}, and would reach {limit} in {span}")
        if self.rows:
            reasons.append(f"it has remapped {self.rows} row{'s' * (self.rows > 1)} after uncorrectable errors")
        return reasons


@dataclass
class Risks:
    histories: dict[str, History] = field(default_factory=dict)

    def note_faults(self, findings: Iterable[Finding], now: float) -> None:
        for finding in findings:
            if not _is_a_fault(finding):
                continue
            history, since = self._history_of(finding.subject, now), finding.since.timestamp()
            # A hot GPU that falls off the bus two days later has had two.
            quiet_since = history.faults[-1][0] if _has_worsened(history, finding) else history.faulty_at
            if since - quiet_since > SAME_FAULT_S:
                history.faults = [*history.faults, (since, _name(finding))][-REMEMBERED_FAULTS:]
            # The node that it was taken out of goes on missing it.
            if history.subject.node == finding.subject.node or since > history.faulty_at:
                history.faulty_at = now

    def judge(self, summary: Summary, others: Sequence[Finding]) -> None:
        """`others` are the node's other findings."""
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
                if now < history.heard_at:
                    continue
                history.subject, history.finding = subject, None
            history.heard_at = now
            history.rows, history.due = int(rows[place] or history.rows), history.due if due is None else due
            is_spoken_for = any(_is_a_fault(each) and each.subject.gpu == gpu.index for each in others)
            if not _stands_out(history, now):
                history.finding = None
            elif not history.finding and not is_spoken_for:
                history.finding = _diagnose(history, now).as_finding(Kind.FAILURE_RISK, summary.node, gpu, now)

    def findings_on(self, report: NodeReport) -> list[Finding]:
        histories = (self.histories.get(_key(report.node, gpu.uuid, gpu.index)) for gpu in report.gpus)
        return [each.finding for each in histories if each and each.finding and each.subject.node == report.node]

    def forget(self, subject: Subject) -> None:
        self.histories.pop(_key(subject.node, subject.uuid, subject.gpu), None)

    def tidy(self, now: float) -> None:
        self.histories = {
            key: each
            for key, each in self.histories.items()
            if now - each.heard_at < REMEMBERED_S and each.score(now) > 1
        }

    def ranking(self, now: float) -> list[Risk]:
        # One that was taken out keeps its history, in case it is put into another node.
        present = [
            (-score, key)
            for key, each in self.histories.items()
            if now - max(each.heard_at, each.faulty_at) < 7 * DAY_S and (score := each.score(now)) > 1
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
    return is_of_a_gpu and finding.kind.category == "hardware" and finding.kind is not Kind.FAILURE_RISK


def _has_worsened(history: History, finding: Finding) -> bool:
    return finding.severity is Severity.CRITICAL and bool(history.faults) and history.faults[-1][1] != _name(finding)


def _name(finding: Finding) -> str:
    xids = finding.evidence.get("xids")
    return f"Xid {xids[0]}" if finding.kind is Kind.XID and isinstance(xids, list) and xids else finding.kind.value


def _due(summary: Summary, place: int) -> dict[str, tuple[float, ...]] | None:
    """None if this window says nothing of the GPU's trends."""
    blank, now = [None] * len(summary.gpus), summary.time.timestamp()
    hours = {name: [summary.features.get(f"trend.{name}.{bound}", blank)[place] for bound in BOUNDS] for name in TRENDS}
    if all(left[1] is None for left in hours.values()):
        return None
    return {name: tuple(now + (each or 0) * HOUR_S for each in left) for name, left in hours.items() if all(left)}


def _stands_out(history: History, now: float) -> bool:
    """It takes less to stay than to start. A trend that has become a fault is told by that fault's alert."""
    slack = 2 if history.finding else 1
    is_due_soon = any((due[-1] - now) / HOUR_S <= slack * SOON_H for due in history.due.values())
    return (is_due_soon and now - history.faulty_at > DAY_S) or len(history.recent(now)) > REPEATS - slack


def _diagnose(history: History, now: float) -> Diagnosis:
    reasons = history.reasons(now)
    evidence: Evidence = measured(score=history.score(now), faults_in_30_days=len(history.recent(now)))
    for trend in history.trends(now)[:1]:
        evidence |= {"trend": trend.signal} | measured(**{f"limit_{name}": getattr(trend, name) for name in BOUNDS})
    return Diagnosis(Severity.INFO, Action.WATCH, f"is at risk: {'; '.join(reasons)}", evidence | {"reasons": reasons})
