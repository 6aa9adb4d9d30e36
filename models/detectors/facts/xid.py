"""Xid events. One fault logs many codes, so a GPU's codes make one finding, led by the worst."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.core.inventory import Sample
from gpuvigil.models.detectors.facts.xid_table import Xid, in_detail
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import RECOVERY_ASKED, is_plausible
from gpuvigil.schemas.summaries import Finding

BURST_GAP_S = 180.0
QUIET_S = 3600.0
HISTORY_S = 24 * 3600.0
REPEATS_TO_ESCALATE = {Kind.XID: 3, Kind.APP_FAULT: 5}
MAX_CODES = 32


@dataclass
class XidHistory:
    """One GPU's present episode, and the times of its recent bursts."""

    last_at: float = 0.0
    codes: list[int] = field(default_factory=list)
    details: dict[int, int] = field(default_factory=dict)  # by code
    finding: Finding | None = None
    bursts: dict[Kind, list[float]] = field(default_factory=dict)
    burst_seen_at: dict[Kind, float] = field(default_factory=dict)


@dataclass
class Xids:
    histories: dict[str, XidHistory] = field(default_factory=dict)
    recoveries_asked: dict[str, int] = field(default_factory=dict)

    def findings(self) -> dict[str, Finding]:
        return {key: history.finding for key, history in self.histories.items() if history.finding}

    def dismiss(self, key: str, *, forget_repeats: bool) -> None:
        if forget_repeats:
            self.histories.pop(key, None)
        elif history := self.histories.get(key):
            history.codes, history.finding = [], None

    def observe(self, sample: Sample, table: Mapping[int, Xid], lost: Collection[str]) -> None:
        for key, history in list(self.histories.items()):
            quiet_s = sample.time - history.last_at
            if quiet_s > HISTORY_S or not sample.still_has(key):
                del self.histories[key]
            elif quiet_s > QUIET_S or key in lost:
                history.codes, history.finding = [], None
        for event in sample.record.events:
            if event.type == "xid" and event.code and (key := sample.key_of(event)) not in lost:
                detail = event.recovery_action if event.fatal is None else int(event.fatal)
                self._add(sample, key, event.code, detail, table)
        if "recovery_action" in sample.metrics:
            self._observe_recoveries(sample, table, lost)

    def _observe_recoveries(self, sample: Sample, table: Mapping[int, Xid], lost: Collection[str]) -> None:
        """The metric says what Xid 154 does, and goes on saying it until it is done."""
        before, actions = self.recoveries_asked, zip(sample.gpus, sample.metrics["recovery_action"], strict=True)
        self.recoveries_asked = {
            key: int(action)
            for key, action in actions
            if action and is_plausible("recovery_action", action) and key not in lost
        }
        for key, action in self.recoveries_asked.items():
            if action != before.get(key):
                self._add(sample, key, RECOVERY_ASKED, action, table)
            elif history := self.histories.get(key):
                history.last_at = sample.time

    def _add(self, sample: Sample, key: str, code: int, detail: int | None, table: Mapping[int, Xid]) -> None:
        history = self.histories.setdefault(key, XidHistory())
        kind = in_detail(code, detail, table).kind
        if not history.finding and sample.time - history.last_at > BURST_GAP_S:
            history.codes = []
        history.details = {known: history.details[known] for known in history.codes if known in history.details}
        # Codes that raise nothing must not keep a finding alive either.
        if kind or not history.finding:
            history.last_at = sample.time
        if code not in history.codes and len(history.codes) < MAX_CODES:
            history.codes.append(code)
        if detail is not None:
            history.details[code] = detail or history.details.get(code, 0)
        if kind:
            _count_burst(history, kind, sample.time)

        lead, xid = _lead(history, table)
        if xid.kind:
            finding = _diagnose(lead, xid, history).as_fact(xid.kind, sample, key, sample.time)
            earlier = history.finding
            if earlier and earlier.kind == finding.kind:
                severity = max(earlier.severity, finding.severity, key=lambda severity: severity.rank)
                kept = {"since": earlier.since, "jobs": earlier.jobs, "severity": severity}
                finding = finding.model_copy(update=kept)
            history.finding = finding


def _lead(history: XidHistory, table: Mapping[int, Xid]) -> tuple[int, Xid]:
    """A recovery that the driver asks for says what to do, and leaves the lead to the fault behind it."""
    xids = {code: in_detail(code, history.details.get(code), table) for code in history.codes}
    causes = [code for code, xid in xids.items() if code != RECOVERY_ASKED and xid.kind is Kind.XID]
    lead = max(causes or xids, key=lambda code: _gravity(xids[code]))
    xid, recovery = xids[lead], xids.get(RECOVERY_ASKED)
    if recovery and recovery.kind and recovery.severity.rank >= xid.severity.rank and xid.action is not Action.REPLACE:
        xid = xid._replace(severity=recovery.severity, action=recovery.action)
    return lead, xid


def _gravity(xid: Xid) -> tuple[bool, int, bool]:
    """Of codes that are equally grave, `max` takes the first, which is the likelier cause."""
    return xid.kind is Kind.XID, xid.severity.rank, xid.kind is not None


def _count_burst(history: XidHistory, kind: Kind, time: float) -> None:
    if time - history.burst_seen_at.get(kind, 0) > BURST_GAP_S:
        recent = [start for start in history.bursts.get(kind, []) if time - start < HISTORY_S]
        history.bursts[kind] = [*recent, time]
    history.burst_seen_at[kind] = time


def _diagnose(lead: int, xid: Xid, history: XidHistory) -> Diagnosis:
    assert xid.kind
    bursts = len(history.bursts.get(xid.kind, ()))
    followers = [code for code in history.codes if code != lead]
    text = f"logged Xid {lead}: {xid.meaning}"
    if followers:
        text += f" (with Xid {', '.join(map(str, followers))})"
    severity, action = xid.severity, xid.action
    if bursts >= REPEATS_TO_ESCALATE[xid.kind]:
        text += f"; {bursts} bursts in 24 h"
        severity = list(Severity)[min(severity.rank + 1, Severity.CRITICAL.rank)]
        action = xid.on_repeat or action
    return Diagnosis(severity, action, text, {"xids": [lead, *followers], "bursts_in_24h": bursts})
