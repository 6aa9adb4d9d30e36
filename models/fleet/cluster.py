"""All that the fleet stage knows of one cluster, and how it evaluates a window."""

import math
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from itertools import chain

from gpuvigil.models.alerts.inhibition import Inhibitor
from gpuvigil.models.alerts.lifecycle import Lifecycle
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import ByNode, FleetWindow, in_slices
from gpuvigil.models.detectors.fleet.job_cost import with_job_cost
from gpuvigil.models.detectors.registry import FleetDetectors
from gpuvigil.models.features.gpu_groups import GpuGroup, groups_of
from gpuvigil.models.features.node_traits import NodeTraits
from gpuvigil.models.features.peers import Fleet
from gpuvigil.models.fleet.backlogs import LATE_WINDOWS, Backlogs
from gpuvigil.models.fleet.senders import Senders
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Kind, Severity
from gpuvigil.schemas.summaries import Facts, Finding, NodeReport, Origin, Summary
from gpuvigil.schemas.timeline import WINDOW_S, fleet_window, fleet_window_start
from gpuvigil.schemas.units import HOUR_S

# A report further ahead of its own partition than this has a time that cannot be trusted.
AHEAD_WINDOWS = 2
FURTHEST_AHEAD_S = HOUR_S
# These come on many nodes at once and can wait, so they are decided with their window, as one alert.
CAN_WAIT = (Kind.APP_FAULT, Kind.LINK_DEGRADED, Kind.NODE_SILENT)

Marks = dict[int, int]  # for each telemetry partition, the first fleet window that it has not passed
# Long work yields its alerts, and None wherever it may pause. No finding waits for its revision at such a point.
Work = Iterator[Alert | None]


@state
class Cluster:
    lifecycle: Lifecycle = stored("lifecycle")
    marks: Marks = stored("marks", factory=dict)  # a recording's own; live clusters share theirs
    last_window: int = stored("heard_in", default=0)  # the live window in which it last reported
    # By window and node.
    waiting: dict[int, dict[str, list[Summary]]] = stored("waiting", factory=dict)
    waiting_facts: dict[int, dict[str, list[Facts]]] = stored("waiting_facts", factory=dict)
    decided_until: dict[str, float] = stored("decided_until", factory=dict)
    # As of the last window decided. Most nodes have none.
    facts: ByNode = stored("facts", factory=dict)
    node_findings: ByNode = stored("found", factory=dict)
    groups: dict[str, list[GpuGroup]] = stored("groups", factory=dict)  # each node's latest
    traits: NodeTraits = stored("census", factory=NodeTraits)
    detectors: FleetDetectors = stored("detectors", factory=FleetDetectors)
    inhibitor: Inhibitor = stored("folding", factory=Inhibitor)
    booting: dict[str, float] = stored("booting", factory=dict)  # by node, when its grace ends
    forecasts_sent_at: float = stored("forecasts_sent_at", default=0.0)
    senders: Senders = stored("senders", factory=Senders)
    unheard: dict[str, int] = stored("unheard", factory=dict)  # the nodes of open alerts that have sent nothing
    backlogs: Backlogs = stored("backlogs", factory=Backlogs)

    def is_empty(self) -> bool:
        parts = (
            self.traits.nodes,
            self.waiting,
            self.waiting_facts,
            self.facts,
            self.lifecycle.open_alerts(),
            self.lifecycle.ids.ended,
            self.lifecycle.unrepaired.by_id,
        )
        return not (any(parts) or self.lifecycle.closed) and self.detectors.failure_risk.is_empty()

    def has_had_telemetry(self) -> bool:
        """A repair log or an old alert is enough to make a cluster."""
        return bool(self.senders.by_node or self.traits.nodes or self.forecasts_sent_at)

    def take(self, report: Facts | Summary, marks: Marks, policy: Policy) -> list[Alert]:
        """Urgent facts alert at once. All wait for their window too, so that lag cannot change what they inhibit."""
        if self.senders.is_outdated(report):
            return []
        alerts = self._start_afresh(report) if self.senders.is_afresh(report) else []
        self.senders.note(report, self.last_window)
        if not report.recording and (window := marks.get(report.origin.partition)):
            self._note_delay(report, window)
        if isinstance(report, Summary):
            self.waiting.setdefault(_window_for(report, marks), {}).setdefault(report.node, []).append(report)
            return alerts
        self.waiting_facts.setdefault(_window_for(report, marks), {}).setdefault(report.node, []).append(report)
        urgent = [finding for finding in report.findings if not _can_wait(finding, report, policy)]
        self.lifecycle.report("facts", report, urgent, policy)
        if report.retired:
            alerts += self.lifecycle.retire_orphans(report.node, report.time)
        alerts += self.lifecycle.revise_all(self.traits)
        if report.retired:
            self.lifecycle.unrepaired.lose_track(report.node, report.gpus)
        return alerts

    def is_apart_from_past_windows(self, report: NodeReport, marks: Marks) -> bool:
        """Whether taking it in the middle of deciding them has the same result as taking it afterwards."""
        node, sender, lifecycle = report.node, self.senders.by_node.get(report.node), self.lifecycle
        if not sender or self.senders.is_afresh(report) or (self.last_window - sender.heard_in) * WINDOW_S > HOUR_S:
            return False
        window = fleet_window(report.time.timestamp())
        is_late = marks.get(report.origin.partition, math.inf) - window > LATE_WINDOWS
        if is_late or node in self.backlogs.delays or node in lifecycle.late:
            return False
        if not isinstance(report, Facts):
            return True
        return not (report.retired or lifecycle.orphans.of(node) or lifecycle.unrepaired.of(node))

    def _note_delay(self, report: NodeReport, window: int) -> None:
        self.backlogs.note(report.node, fleet_window(report.time.timestamp()), window)
        if self.backlogs.is_catching_up(report.node, window) and report.node not in self.lifecycle.late:
            self.lifecycle.set_late(report.node, report.time, is_late=True)

    def pass_live_time(self, window: int, policy: Policy) -> Work:
        """Decides the windows before this one, and makes the revisions that time alone brings."""
        yield from self.decide_before(window, policy)
        lifecycle, now = self.lifecycle, utc(fleet_window_start(window))
        self.backlogs.drop_judged(window)
        for node in [node for node in lifecycle.late if not self.backlogs.is_catching_up(node, window)]:
            lifecycle.set_late(node, now, is_late=False)
        yield from lifecycle.revise_all(self.traits)
        yield from lifecycle.orphans.revise_suppression(lifecycle.silences, now, policy)

    def drop_expired(self, window: int, policy: Policy) -> list[Alert]:
        """The node stage retires a silent node, unless it has lost that node. Then it is done here, a day later."""
        now = fleet_window_start(window)
        self.detectors.failure_risk.drop_expired(now)
        self.lifecycle.ids.drop_expired(now)
        self.lifecycle.unrepaired.drop_expired(now)
        alerting = {subject.node for alert in self.lifecycle.open_alerts() for subject in alert.subjects}
        self.unheard = {node: self.unheard.get(node, window) for node in alerting - self.senders.by_node.keys()}
        heard_in = self.unheard | {
            node: sender.heard_in for node, sender in self.senders.by_node.items() if sender.heard_in
        }
        alerts = []
        for node, last in sorted(heard_in.items()):
            if (window - last) * WINDOW_S > policy.config.forget_after_s + 86_400:
                self.senders.by_node.pop(node, None)
                where = {"origin": Origin(partition=0, offset=0, sequence=0), "cluster": self.lifecycle.cluster}
                retired = Facts(**where, node=node, time=utc(now), gpus=[], findings=[], retired=True)
                alerts += self.take(retired, {}, policy)
        return alerts

    def _start_afresh(self, report: NodeReport) -> list[Alert]:
        node = report.node
        for waiting in (self.waiting, self.waiting_facts):
            for reports in waiting.values():
                reports.pop(node, None)
        for by_node in (self.facts, self.node_findings, self.decided_until):
            by_node.pop(node, None)
        self.lifecycle.lose_track(node, report.time)
        return self.lifecycle.revise_all(self.traits)

    def decide_before(self, window: int, policy: Policy) -> Work:
        for number in sorted(each for each in {*self.waiting, *self.waiting_facts} if each < window):
            yield from self._decide_window(number, policy)

    def _decide_window(self, number: int, policy: Policy) -> Work:
        reports = [report for _, own in sorted(self.waiting_facts.pop(number, {}).items()) for report in own]
        facts = self._note_facts(reports, policy)
        logged = [report for report in reports if report.messages or report.logged]
        retired = {fact.node for fact in facts if fact.retired}
        summaries = [each for node, own in self.waiting.pop(number, {}).items() if node not in retired for each in own]
        # A node that catches up has many summaries in one window. Each is decided in its turn.
        rounds = _rounds(
            [summary for summary in summaries if summary.time.timestamp() >= self.decided_until.get(summary.node, 0)]
        )
        latest = {summary.node: summary for summary in chain.from_iterable(rounds)}
        self._note_boots([*facts, *latest.values()], fleet_window_start(number), policy)
        window = yield from self._compare_nodes(list(latest.values()), logged, fleet_window_start(number), policy)

        across = self._fleet_findings([fact for fact in facts if not fact.retired], window)
        for each in facts:
            if each.retired:
                self.lifecycle.report("windows", each, [], policy)
            else:
                own = latest[each.node].findings if each.node in latest else self.node_findings.get(each.node, [])
                self._report(each, own, across, window)
        for turn in rounds:
            # The revisions that those facts call for are made with this turn's, so they are set aside for its pauses.
            reported, self.lifecycle.changed = self.lifecycle.changed, {}
            for detector in self.detectors:
                yield from detector.observe_summaries(turn, window)
            self.lifecycle.changed = reported
            across = self._fleet_findings(turn, window)
            for summary in turn:
                self.decided_until[summary.node] = summary.time.timestamp()
                self._report(summary, summary.findings, across, window)
            yield from self.lifecycle.revise_all(self.traits)
        yield from self.lifecycle.revise_all(self.traits)
        for each in (fact for fact in facts if fact.retired):
            self.lifecycle.unrepaired.lose_track(each.node, each.gpus)
        yield from self.lifecycle.observe_repairs(latest, utc(window.start), policy)

    def _compare_nodes(
        self, summaries: list[Summary], logged: list[Facts], start: float, policy: Policy
    ) -> Generator[None, None, FleetWindow]:
        """With sparse samples nodes close their windows at different times, so a group counts until its next one."""
        workloads = self.traits.workloads
        workloads.drop_ended(start)
        for summary in summaries:
            self.traits.update(summary)
            workloads.update(summary)
        for some in in_slices(summaries):
            yield
            for summary in some:
                node = summary.node
                _keep(self.node_findings, node, _enabled(summary.findings, summary, policy))
                # A group from the far future would never grow too old.
                is_timely = summary.time.timestamp() < start + FURTHEST_AHEAD_S
                self.groups[node] = groups_of(summary, self.groups.get(node, ()), workloads) if is_timely else []
        fleet = Fleet(group for _, own in sorted(self.groups.items()) for group in own if group.until >= start)
        known = self.groups, fleet, self.traits, policy, self.facts, self.node_findings
        window = FleetWindow(start, summaries, *known, {}, self.booting, logged, len(self.senders.by_node))
        for detector in self.detectors:
            yield
            detector.observe_window(window)
            for finding in detector.findings((), window):
                window.compared.setdefault(finding.subject.node, []).append(finding)
        self.inhibitor.begin_window(window.all_findings(), start, workloads)
        return window

    def _fleet_findings(self, reports: Sequence[NodeReport], window: FleetWindow) -> ByNode:
        return _by_node(
            chain.from_iterable(
                fleet_detector.findings(reports, window) for fleet_detector in self.detectors if reports
            )
        )

    def _report(self, report: NodeReport, own: list[Finding], across: ByNode, window: FleetWindow) -> None:
        """Reports all that holds on a node, except its urgent facts and new findings that have another explanation."""
        findings = [
            *filter(None, (self._refined(finding, report, window) for finding in own)),
            *(finding for finding in self.facts.get(report.node, ()) if _can_wait(finding, report, window.policy)),
            *(self.detectors.servers.with_effect(finding) for finding in across.get(report.node, ())),
        ]
        unexplained = [
            finding
            for finding in findings
            if self.lifecycle.has(finding) or not self._is_explained(finding, report, window)
        ]
        self.lifecycle.report("windows", report, unexplained, window.policy)

    def _note_facts(self, reports: list[Facts], policy: Policy) -> list[Facts]:
        """Returns each node's last. A node's reports are in one partition, so their order is certain."""
        for facts in reports:
            _keep(self.facts, facts.node, _enabled(facts.findings, facts, policy))
            if facts.retired:
                self._forget(facts.node)
        return list({facts.node: facts for facts in reports}.values())

    def _note_boots(self, reports: Sequence[NodeReport], now: float, policy: Policy) -> None:
        self.booting = {node: until for node, until in self.booting.items() if now < until}
        for report in reports:
            if report.booted_at:
                up_s = (report.time - report.booted_at).total_seconds()
                if 0 <= up_s < policy.config.boot_grace_s:
                    self.booting[report.node] = now + policy.config.boot_grace_s - up_s

    def _forget(self, node: str) -> None:
        for by_node in (self.node_findings, self.decided_until, self.groups, self.backlogs.delays):
            by_node.pop(node, None)
        self.traits.forget(node)
        for detector in self.detectors:
            detector.forget(node)

    def _refined(self, finding: Finding, report: NodeReport, window: FleetWindow) -> Finding | None:
        refined: Finding | None = with_job_cost(finding, window)
        for detector in self.detectors:
            refined = refined and detector.refine(refined, report, window)
        return refined

    def _is_explained(self, finding: Finding, report: NodeReport, window: FleetWindow) -> bool:
        return any(
            fleet_detector.explains(finding, report, window) for fleet_detector in self.detectors
        ) or self.inhibitor.inhibits(finding)


def _by_node(findings: Iterable[Finding]) -> ByNode:
    grouped = defaultdict(list)
    for finding in findings:
        grouped[finding.subject.node].append(finding)
    return grouped


def _window_for(report: NodeReport, marks: Marks) -> int:
    """A report that is late, or far ahead, joins the next window: none is reopened."""
    window = fleet_window(report.time.timestamp())
    open_window = marks.get(report.origin.partition, window)
    return window if open_window <= window <= open_window + AHEAD_WINDOWS else open_window


def _can_wait(finding: Finding, report: NodeReport, policy: Policy) -> bool:
    # Silence has waited minutes already, and is the one fact that a whole cluster can show at once.
    is_critical = (policy.tuning_of(finding, report).severity or finding.severity) is Severity.CRITICAL
    return finding.kind == Kind.NODE_SILENT or (finding.kind in CAN_WAIT and not is_critical)


def _enabled(findings: list[Finding], report: NodeReport, policy: Policy) -> list[Finding]:
    return [finding for finding in findings if policy.tuning_of(finding, report).enabled]


def _keep(by_node: ByNode, node: str, findings: list[Finding]) -> None:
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
