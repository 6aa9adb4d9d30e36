"""The faults that make a node unfit, whatever has become of their alerts."""

from collections.abc import Iterable

from gpuvigil.models.core.diagnosis import Findings
from gpuvigil.models.core.inventory import Sample
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.facts.repair import Repair
from gpuvigil.schemas.kinds import REPAIRS, Kind, Severity
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.telemetry import Resolve

# Their detectors forget a fault whose alert is closed. Other facts go on being reported.
_FORGOTTEN_WHEN_CLOSED = (Kind.XID, Kind.MEMORY_ERRORS)


@state
class Unrepaired:
    key: str = stored("key")  # of its GPU
    finding: Finding = stored("finding")
    closed_at: float = stored("closed_at")
    repair: Repair = stored("repair", factory=Repair)


@state
class Standing:
    unrepaired: list[Unrepaired] = stored("unrepaired", factory=list)
    accepted: list[Finding] = stored("accepted", factory=list)  # facts that an operator has declared normal

    def findings(self, facts: Findings) -> list[Finding]:
        self.accepted = [each for each in self.accepted if each in facts.values()]
        holding = [each for each in facts.values() if _is_hard(each) and each not in self.accepted]
        return holding + [each.finding for each in self.unrepaired]

    def observe(self, sample: Sample) -> None:
        for each in self.unrepaired:
            each.repair.observe(sample, each.key, each.closed_at)
        self.unrepaired = [
            each
            for each in self.unrepaired
            if sample.still_has(each.key) and not each.repair.is_done(each.finding.action)
        ]

    def close(
        self, command: Resolve, key: str, facts: Iterable[Finding], others: Iterable[Finding], time: float
    ) -> bool:
        """Takes the findings that the alert had on one GPU. Returns whether any still stands."""
        kind, facts = command.alert.kind, [each for each in facts if _is_hard(each)]
        is_accepted = command.relearn or command.false_alarm
        if is_accepted or command.repaired or command.verified:
            self.unrepaired = [each for each in self.unrepaired if (each.key, each.finding.kind) != (key, kind)]
        elif kind in _FORGOTTEN_WHEN_CLOSED:
            self.unrepaired += [Unrepaired(key, each, time) for each in (*facts, *others) if each.action in REPAIRS]
        if is_accepted:
            self.accepted += facts
            return False
        goes_on = bool(facts) and kind not in _FORGOTTEN_WHEN_CLOSED and not command.verified
        return goes_on or any((each.key, each.finding.kind) == (key, kind) for each in self.unrepaired)


def _is_hard(fact: Finding) -> bool:
    return fact.category == "hardware" and fact.severity is not Severity.INFO
