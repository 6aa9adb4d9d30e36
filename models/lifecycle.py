"""Findings become alerts: episodes that fire, change and resolve."""

import hashlib
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from gpuvigil.models.causes import causes_of
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.alerts import Alert, Evidence, Subject
from gpuvigil.schemas.kinds import Kind, Resolution
from gpuvigil.schemas.summaries import Finding, NodeReport

# Each source reports all its findings for a node at once, and at its own pace.
Source = Literal["facts", "windows", "fleet"]

NAMED_SUBJECTS = 8
# A job can have more GPUs than fit in one Kafka record. The summary still counts them all.
MAX_SUBJECTS = 2048


class Group(NamedTuple):
    """The findings of one kind on one node are one alert. Those of a workload follow its job."""

    source: Source
    kind: Kind
    node: str
    job: str


@dataclass
class Episode:
    members: dict[str, list[Finding]] = field(default_factory=dict)  # by node
    suppressed: dict[str, bool] = field(default_factory=dict)  # by node
    alert: Alert | None = None


@dataclass
class Lifecycle:
    cluster: str
    episodes: dict[Group, Episode] = field(default_factory=dict)
    groups_of: dict[tuple[Source, str], list[Group]] = field(default_factory=dict)
    # Closed by hand, and ignored for as long as their node goes on reporting them.
    closed: dict[tuple[Source, str], list[Finding]] = field(default_factory=dict)
    # What was reported since the last `settle`: when, and why it ends the alert if it does.
    touched: dict[Group, tuple[datetime, Resolution]] = field(default_factory=dict)

    def report(self, source: Source, report: NodeReport, findings: list[Finding], policy: Policy) -> None:
        grouped: dict[Group, list[Finding]] = {}
        for finding in self._still_open(source, report.node, findings):
            tuning = policy.tuning_of(finding, report)
            if tuning.enabled:
                ranked = finding.model_copy(update={"severity": tuning.severity}) if tuning.severity else finding
                grouped.setdefault(_group_of(source, finding), []).append(ranked)
        for group in self.groups_of.pop((source, report.node), ()):
            if group not in grouped:
                ended = self.episodes[group].members.pop(report.node)
                del self.episodes[group].suppressed[report.node]
                self.touched[group] = report.time, _resolution(ended[0], report, policy)
        for group, members in grouped.items():
            episode = self.episodes.setdefault(group, Episode())
            suppressed = all(policy.suppresses(finding, report) for finding in members)
            if (episode.members.get(report.node), episode.suppressed.get(report.node)) != (members, suppressed):
                episode.members[report.node], episode.suppressed[report.node] = members, suppressed
                self.touched[group] = report.time, Resolution.RECOVERED
        if grouped:
            self.groups_of[source, report.node] = list(grouped)

    def close(self, alert_id: str) -> Alert | None:
        """Ends an alert by hand. Returns its last revision, if it was open."""
        for group, episode in self.episodes.items():
            if episode.alert and episode.alert.id == alert_id:
                del self.episodes[group]
                for node, members in episode.members.items():
                    self.groups_of[group.source, node].remove(group)
                    self.closed.setdefault((group.source, node), []).extend(members)
                return episode.alert
        return None

    def _still_open(self, source: Source, node: str, findings: list[Finding]) -> list[Finding]:
        closed = self.closed.pop((source, node), None)
        if not closed:
            return findings
        onsets = set(map(_onset, closed))
        reported = [finding for finding in findings if _onset(finding) in onsets]
        if reported:
            self.closed[source, node] = reported
        return [finding for finding in findings if finding not in reported]

    def settle(self) -> list[Alert]:
        """The revisions that the reports since the last call amount to."""
        revisions = []
        for group, (time, resolution) in sorted(self.touched.items()):
            episode = self.episodes[group]
            earlier = episode.alert
            if episode.members:
                alert = self._compose(episode, time)
                if not earlier or _substance(alert) != _substance(earlier):
                    episode.alert = alert
                    revisions.append(alert)
            else:
                del self.episodes[group]
                if earlier:
                    revisions.append(resolved(earlier, time, resolution))
        self.touched.clear()
        return sorted(revisions, key=lambda alert: (alert.time, alert.state))

    def open_alerts(self) -> list[Alert]:
        return [episode.alert for _, episode in sorted(self.episodes.items()) if episode.alert]

    def _compose(self, episode: Episode, time: datetime) -> Alert:
        findings = sorted((each for members in episode.members.values() for each in members), key=_place)
        lead = min(findings, key=lambda finding: (-finding.severity.rank, finding.since))
        earlier = episode.alert
        started_at = earlier.started_at if earlier else min(finding.since for finding in findings)
        subjects = list(dict.fromkeys(finding.subject for finding in findings))
        return Alert(
            id=earlier.id if earlier else _alert_id(self.cluster, lead.kind, subjects[0], started_at),
            revision=earlier.revision + 1 if earlier else 0,
            state="firing",
            kind=lead.kind,
            category=lead.kind.category,
            severity=lead.severity,
            time=max(time, earlier.time) if earlier else time,
            started_at=started_at,
            cluster=self.cluster,
            subjects=subjects[:MAX_SUBJECTS],
            jobs=sorted({job for finding in findings for job in finding.jobs}),
            summary=_summary(lead, subjects),
            evidence=_evidence(lead, findings),
            action=lead.action,
            runbook=lead.kind.runbook,
            suppressed=all(episode.suppressed.values()),
        )


def resolved(alert: Alert, time: datetime, resolution: Resolution) -> Alert:
    change = {"state": "resolved", "revision": alert.revision + 1, "resolution": resolution.value}
    return alert.model_copy(update=change | {"time": max(time, alert.time)})


def _resolution(ended: Finding, report: NodeReport, policy: Policy) -> Resolution:
    subject, causes = ended.subject, causes_of(ended.kind).on_the_gpu
    if subject.uuid and subject.gpu is not None and all(gpu.uuid != subject.uuid for gpu in report.gpus):
        return Resolution.REPLACED
    if not policy.tuning_of(ended, report).enabled:
        return Resolution.SWITCHED_OFF
    if any(other.subject == subject and other.kind in causes for other in report.findings):
        return Resolution.SUPERSEDED
    return Resolution.RECOVERED


def _group_of(source: Source, finding: Finding) -> Group:
    # Facts are reported at once, in no fixed order across nodes, so they never share an alert.
    if finding.jobs and source == "windows" and finding.kind.category in ("workload", "efficiency"):
        return Group(source, finding.kind, "", finding.jobs[0])
    return Group(source, finding.kind, finding.subject.node, "")


def _onset(finding: Finding) -> tuple[Kind, str | int | None, datetime]:
    """What stays the same while a finding lasts."""
    return finding.kind, finding.subject.uuid or finding.subject.pci or finding.subject.gpu, finding.since


def _place(finding: Finding) -> tuple[str, int, str]:
    subject = finding.subject
    return subject.node, -1 if subject.gpu is None else subject.gpu, subject.pci or ""


def _substance(alert: Alert) -> tuple[object, ...]:
    """What makes a revision. Evidence that merely moves does not."""
    return alert.severity, alert.subjects, alert.action, alert.suppressed, alert.evidence.get("xids")


def _alert_id(cluster: str, kind: Kind, subject: Subject, onset: datetime) -> str:
    identity = [cluster, kind.value, subject.node, str(subject.gpu), onset.astimezone(UTC).isoformat()]
    return hashlib.sha256("\0".join(identity).encode()).hexdigest()[:16]


def _summary(lead: Finding, subjects: list[Subject]) -> str:
    def name(subject: Subject) -> str:
        gpu = subject.pci if subject.gpu is None else subject.gpu
        return subject.node if gpu is None else f"GPU {gpu} on {subject.node}"

    summary = f"{name(lead.subject)} {lead.text}"
    others = [subject for subject in subjects if subject != lead.subject]
    if not others:
        return summary
    nodes = {subject.node for subject in subjects}
    if len(nodes) > 1 or len(others) > NAMED_SUBJECTS or any(other.gpu is None for other in others):
        return f"{summary}; also {len(others)} more" + (f", on {len(nodes)} nodes in all" * (len(nodes) > 1))
    return f"{summary}; also GPU{'s' * (len(others) > 1)} {', '.join(str(other.gpu) for other in others)}"


def _evidence(lead: Finding, findings: list[Finding]) -> Evidence:
    """The lead's evidence, with the Xids of all."""
    lists = [finding.evidence.get("xids") for finding in [lead, *findings]]
    codes = [int(code) for codes in lists if isinstance(codes, list) for code in codes]
    return lead.evidence | {"xids": list(dict.fromkeys(codes))} if codes else lead.evidence
