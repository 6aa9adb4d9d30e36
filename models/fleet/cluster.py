"""All that the fleet stage knows of one cluster, and how it decides a window."""

from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from gpuvigil.models.alerts.inhibition import Folding
from gpuvigil.models.alerts.lifecycle import Lifecycle
from gpuvigil.models.detectors.fleet.anomaly import Anomalies
from gpuvigil.models.detectors.fleet.driver_drift import Drivers
from gpuvigil.models.detectors.fleet.failure_risk import Risks
from gpuvigil.models.detectors.fleet.unlike_peers import with_its_cost
from gpuvigil.models.features.node_traits import Census
from gpuvigil.models.features.peers import Fleet
from gpuvigil.models.fleet.comparisons import Comparisons
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Kind, Severity
from gpuvigil.schemas.summaries import Facts, Finding, NodeReport, Summary
from gpuvigil.schemas.timeline import fleet_window, fleet_window_start

# A report further ahead of its own partition than this has a time that cannot be trusted.
AHEAD_WINDOWS = 2
# These come on many nodes at once and can wait, so they are decided with their window, as one alert.
CAN_WAIT = (Kind.APP_FAULT, Kind.LINK_DEGRADED, Kind.NODE_SILENT)

Marks = dict[int, int]  # for each telemetry partition, the first fleet window that it has not passed


class _View(NamedTuple):
    now: float
    fleet: Fleet
    compared: dict[str, list[Finding]]  # by node


@dataclass
class Cluster:
    lifecycle: Lifecycle
    marks: Marks = field(default_factory=dict)  # a recording's own; live clusters share theirs
    heard_in: int = 0  # the live window
    waiting: dict[int, list[Summary]] = field(default_factory=dict)
    waiting_facts: dict[int, list[Facts]] = field(default_factory=dict)
    decided_until: dict[str, float] = field(default_factory=dict)
    # By node, as of the last window decided. Most nodes have none.
    facts: dict[str, list[Finding]] = field(default_factory=dict)
    found: dict[str, list[Finding]] = field(default_factory=dict)
    census: Census = field(default_factory=Census)
    anomalies: Anomalies = field(default_factory=Anomalies)
    comparisons: Comparisons = field(default_factory=Comparisons)
    drivers: Drivers = field(default_factory=Drivers)
    folding: Folding = field(default_factory=Folding)
    risks: Risks = field(default_factory=Risks)

    def is_empty(self) -> bool:
        parts = (self.census.nodes, self.waiting, self.waiting_facts, self.facts, self.risks.histories)
        return not (any(parts) or self.lifecycle.episodes or self.lifecycle.closed)

    def hold(self, summary: Summary, marks: Marks) -> None:
        self.waiting.setdefault(_window_for(summary, marks), []).append(summary)

    def take_facts(self, facts: Facts, marks: Marks, policy: Policy) -> list[Alert]:
        """They wait for their window as well, so that what they explain does not depend on lag."""
        self.waiting_facts.setdefault(_window_for(facts, marks), []).append(facts)
        urgent = [finding for finding in facts.findings if not _can_wait(finding, facts, policy)]
        self.lifecycle.report("facts", facts, urgent, policy)
        return self.lifecycle.settle(self.census)

    def decide_before(self, window: int, policy: Policy) -> list[Alert]:
        due = sorted(each for each in {*self.waiting, *self.waiting_facts} if each < window)
        return [alert for each in due for alert in self._decide_window(each, policy)]

    def _decide_window(self, window: int, policy: Policy) -> list[Alert]:
        facts = self._note_facts(self.waiting_facts.pop(window, []), policy)
        retired = {each.node for each in facts if each.retired}
        summaries = [each for each in self.waiting.pop(window, []) if each.node not in retired]
        # A node that catches up has many summaries in one window. Each is decided in its turn.
        rounds = _rounds([each for each in summaries if each.time.timestamp() >= self.decided_until.get(each.node, 0)])
        latest = {summary.node: summary for summary in chain.from_iterable(rounds)}
        for summary in latest.values():
            self.census.note(summary)
            _keep(self.found, summary.node, _enabled(summary.findings, summary, policy))

        view = self._look_across(list(latest.values()), fleet_window_start(window), policy)
        for each in facts:
            if each.retired:
                self.lifecycle.report("windows", each, [], policy)
            else:
                own = latest[each.node].findings if each.node in latest else self.found.get(each.node, [])
                self._report(each, own, view, policy)
        alerts = []
        for turn in rounds:
            self.anomalies.judge(turn, policy)
            for summary in turn:
                node = summary.node
                self.decided_until[node] = summary.time.timestamp()
                self.risks.judge(summary, [*summary.findings, *self.facts.get(node, ()), *view.compared.get(node, ())])
                self._report(summary, summary.findings, view, policy)
            alerts += self.lifecycle.settle(self.census)
        return alerts + self.lifecycle.settle(self.census)

    def _look_across(self, summaries: list[Summary], now: float, policy: Policy) -> _View:
        self.drivers.judge(self.census, now)
        fleet = self.comparisons.judge(summaries, now, self._is_healthy, policy)
        compared = self.comparisons.findings()
        known = [each for found in (self.facts, self.found, compared) for node in sorted(found) for each in found[node]]
        self.risks.note_faults(known, now)
        self.folding.begin_window(known, now)
        return _View(now, fleet, compared)

    def _report(self, report: NodeReport, own: list[Finding], view: _View, policy: Policy) -> None:
        """All that holds on a node, bar its urgent facts and the symptoms of what is told elsewhere."""
        node = report.node
        findings = [
            *(with_its_cost(finding, view.fleet) for finding in own),
            *(each for each in self.facts.get(node, ()) if _can_wait(each, report, policy)),
            *view.compared.get(node, ()),
            *self.anomalies.findings_on(node),
            *self.drivers.findings_on(node, self.census, view.now),
            *self.risks.findings_on(report),
        ]
        unexplained = [each for each in findings if self.lifecycle.has(each) or not self._is_explained(each, view.now)]
        self.lifecycle.report("windows", report, unexplained, policy)

    def _note_facts(self, reports: list[Facts], policy: Policy) -> list[Facts]:
        """Returns each node's last. A node's reports are in one partition, so their order is certain."""
        for facts in reports:
            _keep(self.facts, facts.node, _enabled(facts.findings, facts, policy))
            if facts.retired:
                self._forget(facts.node)
        return [facts for _, facts in sorted({facts.node: facts for facts in reports}.items())]

    def _forget(self, node: str) -> None:
        for by_node in (self.found, self.decided_until, self.anomalies.suspects):
            by_node.pop(node, None)
        self.census.forget(node)
        self.comparisons.forget(node)

    def _is_healthy(self, node: str, index: int) -> bool:
        findings = (*self.facts.get(node, ()), *self.found.get(node, ()))
        return not any(each.kind.category != "efficiency" and each.subject.gpu in (index, None) for each in findings)

    def _is_explained(self, finding: Finding, now: float) -> bool:
        is_upgrading = finding.kind is Kind.NODE_SILENT and self.drivers.is_its_turn(finding, self.census, now)
        return is_upgrading or self.folding.explains(finding)


def _window_for(report: NodeReport, marks: Marks) -> int:
    """A report that is late, or far ahead, joins the next window: none is reopened."""
    window = fleet_window(report.time.timestamp())
    open_window = marks.get(report.origin.partition, window)
    return window if open_window <= window <= open_window + AHEAD_WINDOWS else open_window


def _can_wait(finding: Finding, report: NodeReport, policy: Policy) -> bool:
    # Silence has waited minutes already, and is the one fact that a whole cluster can show at once.
    is_critical = (policy.tuning_of(finding, report).severity or finding.severity) is Severity.CRITICAL
    return finding.kind is Kind.NODE_SILENT or (finding.kind in CAN_WAIT and not is_critical)


def _enabled(findings: list[Finding], report: NodeReport, policy: Policy) -> list[Finding]:
    return [finding for finding in findings if policy.tuning_of(finding, report).enabled]


def _keep(by_node: dict[str, list[Finding]], node: str, findings: list[Finding]) -> None:
    if findings:
        by_node[node] = findings
    else:
        by_node.pop(node, None)


def _rounds(summaries: list[Summary]) -> list[list[Summary]]:
    rounds: list[list[Summary]] = []
    turns: dict[str, int] = {}
    for summary in sorted(summaries, key=lambda summary: (summary.time, summary.node)):
        turn = turns[summary.node] = turns.get(summary.node, -1) + 1
        if turn == len(rounds):
            rounds.append([])
        rounds[turn].append(summary)
    return rounds
