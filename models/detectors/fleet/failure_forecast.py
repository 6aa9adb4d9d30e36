"""Gives the failure predictor its labels, and turns its warnings into findings once it has earned that."""

from collections.abc import Iterable, Mapping

import numpy as np

from gpuvigil.models.core.diagnosis import measured
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FleetWindow
from gpuvigil.models.forecast.inputs import LESSER_KINDS
from gpuvigil.models.forecast.predictor import Holding, Outlook, Predictor
from gpuvigil.models.forecast.reasons import percent, reasons_for
from gpuvigil.models.forecast.repair_log import RepairLogs
from gpuvigil.models.forecast.roster import Slot
from gpuvigil.models.forecast.scorecard import rounded
from gpuvigil.models.settings import Target
from gpuvigil.schemas.alerts import Subject, key_of
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.faults import is_hard_fault, is_hardware_fault
from gpuvigil.schemas.health import HORIZON_H, Forecast
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding

RUNBOOK = (
    "Have its job write a checkpoint, and keep new jobs off this GPU. When it is free, run dcgmi diag -r 3 "
    "and look into the reasons in the evidence."
)


@state
class FailureForecast:
    predictor: Predictor = stored("predictor", factory=Predictor)
    repair_logs: RepairLogs = stored("repair_logs", factory=RepairLogs)
    findings: dict[str, Finding] = stored("findings", factory=dict)  # by key

    def observe_faults(self, findings: Iterable[Finding], window: FleetWindow, cluster: str) -> None:
        """What shows during maintenance or just after a boot is left out, as its alert is suppressed."""
        now, maintenance = window.start, window.policy.config.maintenance
        planned = [each for each in maintenance if each.start.timestamp() <= now < each.end.timestamp()]
        holding = []
        for finding in filter(is_hardware_fault, findings):
            is_hard, name = is_hard_fault(finding), _name_of(finding)
            for seat in self.slots_of(finding.subject) if is_hard or name or finding.kind in LESSER_KINDS else ():
                is_planned = any(maintenance.selects(self._target(cluster, seat, finding)) for maintenance in planned)
                if not (is_planned or seat.node in window.booting):
                    holding.append(Holding(seat.key, finding.kind, is_hard, name))
                    if is_hard:
                        self.findings.pop(seat.key, None)
        self.predictor.observe_faults(now, holding)

    def slots_of(self, subject: Subject) -> list[Slot]:
        """A fault of a whole node is one of each of its GPUs. What a GPU's old node says of it is left out."""
        roster = self.predictor.roster
        if subject.gpu is None and subject.uuid is None:
            rows = roster.layout.rows_of.get(subject.node, [])
            rows = [row for row in rows if roster.is_on_its_node(row) and subject.pci in (None, roster.seats[row].pci)]
        else:
            key = key_of(subject)
            rows = [roster.rows[key]] if key in roster.rows else []
        return [roster.seats[row] for row in rows if roster.seats[row].node == subject.node]

    def revise(self, outlook: Outlook, now: float) -> None:
        """An open finding stays down to half the probability that starts one."""
        predictor, before = self.predictor, self.findings
        scorecard, roster = predictor.scorecard, predictor.roster
        self.findings = {}
        if not scorecard.may_alert():
            return
        for row in np.flatnonzero(
            roster.in_service(now) & (outlook.probabilities >= scorecard.warns_from / 2)
        ).tolist():
            seat = roster.seats[row]
            if seat.key in before and before[seat.key].subject == seat.subject:
                self.findings[seat.key] = before[seat.key]
            elif predictor.warned_at.get(seat.key) == now:
                self.findings[seat.key] = self._diagnose(row, outlook, now)

    def all_gpus(self, due: Mapping[str, float]) -> list[Forecast]:
        """Those in service, the likeliest first."""
        roster = self.predictor.roster
        if not (rows := np.flatnonzero(roster.in_service(self.predictor.observed_at))).size:
            return []
        outlook = self.predictor.outlook(due)
        ordered: list[int] = rows[np.argsort(-outlook.probabilities[rows], kind="stable")].tolist()
        reasons = reasons_for(ordered, outlook, self.predictor.model)
        return [
            Forecast(subject=roster.seats[row].subject, probability=rounded(each), reasons=reasons.get(row, []))
            for row, each in zip(ordered, outlook.probabilities[ordered].tolist(), strict=True)
        ]

    def _diagnose(self, row: int, outlook: Outlook, now: float) -> Finding:
        probability, record = float(outlook.probabilities[row]), self.predictor.scorecard.track_record()
        reasons = reasons_for([row], outlook, self.predictor.model).get(row, [])
        because = f": {'; '.join(reasons)}" if reasons else ""
        figures = measured(probability=probability, precision=record.precision, precision_low=record.precision_low)
        return Finding(
            kind=Kind.FAILURE_RISK,
            subject=self.predictor.roster.seats[row].subject,
            since=utc(now),
            severity=Severity.WARNING,
            action=Action.INSPECT,
            text=f"may have a hard fault within {HORIZON_H} h, with a chance of {percent(probability)}{because}",
            evidence=figures | {"reasons": reasons},
            runbook=RUNBOOK,
        )

    def _target(self, cluster: str, seat: Slot, finding: Finding) -> Target:
        labels = tuple(self.predictor.roster.labels[seat.node].items())
        return Target(cluster, seat.node, labels, seat.model, seat.gpu, seat.uuid, tuple(finding.jobs))


def _name_of(finding: Finding) -> str | None:
    if finding.subject.gpu is None and finding.subject.uuid is None:
        return None
    xids = finding.evidence.get("xids")
    return f"Xid {xids[0]}" if finding.kind == Kind.XID and isinstance(xids, list) and xids else finding.kind
