"""Findings become alerts: episodes that fire, change, merge and resolve."""

from datetime import datetime

from gpuvigil.models.alerts.causes import causes_of
from gpuvigil.models.alerts.composition import compose, essentials, resolved
from gpuvigil.models.alerts.correlation import Groups, incidents
from gpuvigil.models.alerts.episodes import Episode, EpisodeKey, Source, grouping_job, key_for
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.features.node_traits import NodeTraits
from gpuvigil.models.policy import Policy, Tuning
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Resolution
from gpuvigil.schemas.summaries import Facts, Finding, NodeReport


@state
class Lifecycle:
    cluster: str = stored("cluster")
    episodes: dict[EpisodeKey, Episode] = stored("episodes", factory=dict)
    episodes_of: dict[tuple[Source, str], list[EpisodeKey]] = stored("groups_of", factory=dict)
    # Closed by hand, and ignored for as long as their node goes on reporting them.
    closed: dict[tuple[Source, str], list[Finding]] = stored("closed", factory=dict)
    # What was reported since the last `revise_all`: when, and why it ends the alert if it does.
    changed: dict[EpisodeKey, tuple[datetime, Resolution]] = stored("touched", factory=dict)
    groups: Groups = stored("groups", factory=Groups)

    def report(self, source: Source, report: NodeReport, findings: list[Finding], policy: Policy) -> None:
        node = report.node
        before = self.episodes_of.pop((source, node), [])
        homes = {_slot(source, each): key for key in before for each in self.episodes[key].members[node]}
        grouped: dict[EpisodeKey, list[Finding]] = {}
        for finding in self._still_open(source, node, findings):
            tuning = policy.tuning_of(finding, report)
            if tuning.enabled:
                home = homes.setdefault(_slot(source, finding), key_for(source, finding))
                grouped.setdefault(home, []).append(_with_rules(finding, tuning))
        for key in before:
            if key not in grouped:
                ended = self.episodes[key].drop(node)
                self.changed[key] = report.time, _resolution(ended[0], report, policy)
        for key, members in grouped.items():
            episode = self.episodes.setdefault(key, Episode())
            suppressed = all(policy.suppresses(finding, report) for finding in members)
            if (episode.members.get(node), episode.suppressed.get(node)) != (members, suppressed):
                episode.update(report, members, suppressed=suppressed)
                self.changed[key] = report.time, Resolution.RECOVERED
        if grouped:
            self.episodes_of[source, node] = list(grouped)

    def has(self, finding: Finding) -> bool:
        """Whether its node has this kind of window finding in an alert already."""
        return any(key.kind == finding.kind for key in self.episodes_of.get(("windows", finding.subject.node), ()))

    def close(self, alert_id: str) -> Alert | None:
        """Ends an alert by hand. Returns its last revision, if it was open."""
        for key, episode in self.episodes.items():
            if episode.alert and episode.alert.id == alert_id:
                del self.episodes[key]
                for node, members in episode.members.items():
                    self.episodes_of[key.source, node].remove(key)
                    self.closed.setdefault((key.source, node), []).extend(members)
                return episode.alert
        return None

    def revise_all(self, traits: NodeTraits) -> list[Alert]:
        """The revisions that the reports since the last call amount to."""
        merged = self._merge(traits)
        revisions = [self._revise(key, *self.changed[key], traits) for key in sorted(self.changed)]
        for alert, key in merged:
            home = self.episodes[key].alert
            revisions.append(resolved(alert, self.changed[key][0], Resolution.MERGED, home.id if home else None))
        self.changed.clear()
        return sorted(filter(None, revisions), key=lambda alert: (alert.time, alert.state))

    def open_alerts(self) -> list[Alert]:
        return [episode.alert for _, episode in sorted(self.episodes.items()) if episode.alert]

    def _still_open(self, source: Source, node: str, findings: list[Finding]) -> list[Finding]:
        closed = self.closed.pop((source, node), None)
        if not closed:
            return findings
        onsets = set(map(_onset, closed))
        reported = [finding for finding in findings if _onset(finding) in onsets]
        if reported:
            self.closed[source, node] = reported
        return [finding for finding in findings if finding not in reported]

    def _merge(self, traits: NodeTraits) -> list[tuple[Alert, EpisodeKey]]:
        """The oldest alert continues. Returns the others, each with the episode that it was merged into."""
        merged = []
        for kind in sorted({key.kind for key in self.changed if key.source == "windows"}):
            alike = {key: each for key, each in self.episodes.items() if key[:2] == ("windows", kind) and each.members}
            for keys in incidents(alike, kind, traits):
                if times := [self.changed[key][0] for key in keys if key in self.changed]:
                    home, *others = sorted(keys, key=self._oldest_first)
                    merged += [(alert, home) for key in others if (alert := self._move(key, home))]
                    self.changed[home] = max(times), Resolution.RECOVERED
        return merged

    def _oldest_first(self, key: EpisodeKey) -> tuple[bool, float, EpisodeKey]:
        alert = self.episodes[key].alert
        return alert is None, alert.started_at.timestamp() if alert else 0, key

    def _move(self, key: EpisodeKey, home: EpisodeKey) -> Alert | None:
        episode, into = self.episodes.pop(key), self.episodes[home]
        self.changed.pop(key, None)
        into.labels |= episode.labels
        into.users |= episode.users
        for node, members in episode.members.items():
            into.members[node] = [*into.members.get(node, ()), *members]
            into.suppressed[node] = episode.suppressed[node]
            own = self.episodes_of[key.source, node]
            own[:] = dict.fromkeys(home if each == key else each for each in own)
        return episode.alert

    def _revise(self, key: EpisodeKey, time: datetime, resolution: Resolution, traits: NodeTraits) -> Alert | None:
        episode = self.episodes[key]
        earlier = episode.alert
        if not episode.members:
            del self.episodes[key]
            return earlier and resolved(earlier, time, resolution)
        alert = compose(self.cluster, episode, time, traits)
        if earlier and essentials(alert) == essentials(earlier):
            return None
        if key.source == "facts" and not earlier:
            alert = alert.model_copy(update={"group": self.groups.name_for(self.cluster, alert.started_at.timestamp())})
        episode.alert = alert
        return alert


def _with_rules(finding: Finding, tuning: Tuning) -> Finding:
    changes = {name: value for name, value in (("severity", tuning.severity), ("runbook", tuning.runbook)) if value}
    return finding.model_copy(update=changes) if changes else finding


def _slot(source: Source, finding: Finding) -> tuple[str, str]:
    """A node's findings with the same slot stay in one episode."""
    return finding.kind, grouping_job(source, finding)


def _resolution(ended: Finding, report: NodeReport, policy: Policy) -> Resolution:
    subject, causes = ended.subject, causes_of(ended.kind).on_the_gpu
    if isinstance(report, Facts) and report.retired:
        return Resolution.RETIRED
    if subject.uuid and subject.gpu is not None and all(gpu.uuid != subject.uuid for gpu in report.gpus):
        return Resolution.REPLACED
    if ended.kind not in policy.kinds or not policy.tuning_of(ended, report).enabled:
        return Resolution.SWITCHED_OFF
    if any(other.subject == subject and other.kind in causes for other in report.findings):
        return Resolution.SUPERSEDED
    return Resolution.RECOVERED


def _onset(finding: Finding) -> tuple[str, str | int | None, datetime]:
    """What stays the same while a finding lasts."""
    return finding.kind, finding.subject.uuid or finding.subject.pci or finding.subject.gpu, finding.since
