"""Findings become alerts: episodes that fire, change, merge and resolve."""

from collections.abc import Mapping
from datetime import datetime

from gpuvigil.models.alerts.causes import causes_of
from gpuvigil.models.alerts.composition import acked, compose, essentials, resolved, with_evidence
from gpuvigil.models.alerts.correlation import Groups, continues, incidents
from gpuvigil.models.alerts.episodes import Episode, EpisodeKey, Source, grouping_job, key_for
from gpuvigil.models.alerts.ids import CLOSED_BY_COMMAND, Ids
from gpuvigil.models.alerts.orphans import Ending, Orphan, Orphans, is_found_again
from gpuvigil.models.alerts.unrepaired import Unrepaired, UnrepairedAlerts
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.features.node_traits import NodeTraits
from gpuvigil.models.policy import Policy, Tuning
from gpuvigil.schemas.alerts import ACKED_BY, BESIDE_LIVE, LATE, NODES_GONE, UNREPAIRED, Alert, Subject, place_of
from gpuvigil.schemas.faults import covers_repair, repair_for
from gpuvigil.schemas.kinds import Kind, Resolution
from gpuvigil.schemas.operations import Silence
from gpuvigil.schemas.summaries import Facts, Finding, NodeReport, Summary
from gpuvigil.schemas.telemetry import Resolve

_SOURCES: tuple[Source, ...] = ("facts", "windows")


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
    # Apart from those of facts, which may be named while a window is being decided.
    hang_groups: Groups = stored("hang_groups", factory=Groups)
    ids: Ids = stored("ids", factory=Ids)
    orphans: Orphans = stored("orphans", factory=Orphans)
    unrepaired: UnrepairedAlerts = stored("unrepaired", factory=UnrepairedAlerts)
    silences: list[Silence] = stored("silences", factory=list)
    late: dict[str, None] = stored("late", factory=dict)  # the nodes whose backlogs are being judged
    is_recording: bool = stored("is_recording", default=False)
    is_beside_live: bool = stored("is_beside_live", default=False)  # it is a recording of a cluster with live data

    def __post_init__(self) -> None:
        # By alert id, so that one alert costs the same however many are open.
        self._keys = {episode.alert.id: key for key, episode in self.episodes.items() if episode.alert}

    def report(self, source: Source, report: NodeReport, findings: list[Finding], policy: Policy) -> None:
        node = report.node
        before = self.episodes_of.pop((source, node), [])
        ruled = [_with_rules(finding, policy.tuning_of(finding, report)) for finding in findings]
        enabled = [
            finding for finding in self._still_open(source, node, ruled) if policy.tuning_of(finding, report).enabled
        ]
        grouped = self._group(source, node, enabled, before) if enabled else {}
        for key in before:
            if key not in grouped:
                resolution = _resolution(self.episodes[key].members[node][0], report, policy)
                self.episodes[key].drop(node, resolution)
                self.changed[key] = report.time, resolution
        for key, members in grouped.items():
            episode = self.episodes.setdefault(key, Episode())
            suppressed = all(policy.suppresses(finding.subject, finding.jobs, report) for finding in members)
            if (episode.members.get(node), episode.suppressed.get(node)) != (members, suppressed):
                episode.update(report, members, suppressed=suppressed)
                self.changed[key] = report.time, Resolution.RECOVERED
        if grouped:
            self.episodes_of[source, node] = list(grouped)

    def set_silences(self, silences: list[Silence], time: datetime, traits: NodeTraits, policy: Policy) -> list[Alert]:
        self.silences = silences
        self.changed = dict.fromkeys(self.episodes, (time, Resolution.RECOVERED)) | self.changed
        return self.revise_all(traits) + self.orphans.revise_suppression(silences, time, policy)

    def ack(self, alert_id: str, name: str, time: datetime) -> list[Alert]:
        episode = self._episode_of(alert_id)
        if episode and (alert := episode.alert) and alert.evidence.get(ACKED_BY) != name:
            episode.alert = acked(alert, name, alert.time if self.is_recording else time)
            return [episode.alert]
        return []

    def set_late(self, node: str, time: datetime, *, is_late: bool) -> None:
        if is_late:
            self.late[node] = None
        else:
            del self.late[node]
        for key in (key for source in _SOURCES for key in self.episodes_of.get((source, node), ())):
            self.changed.setdefault(key, (time, Resolution.RECOVERED))

    def lose_track(self, node: str, time: datetime) -> None:
        """The node stage has started afresh on a node, so a finding that it leaves out may still hold."""
        for source in _SOURCES:
            for key in self.episodes_of.pop((source, node), []):
                self.episodes[key].drop(node, Resolution.FORGOTTEN)
                self.changed[key] = time, Resolution.FORGOTTEN
        self.unrepaired.lose_track(node, [])

    def reconcile(self, published: Alert) -> list[Alert]:
        """Takes the revision that subscribers have, which may come from state that was lost. Ours must outrank it."""
        episode, ended = self._episode_of(published.id), self.ids.ended.get(published.id)
        if episode and (own := episode.alert):
            is_alike = published.state == own.state and essentials(published) == essentials(own)
            if published.revision < own.revision or is_alike:
                episode.alert = max(own, published, key=lambda alert: alert.revision)
            elif published.resolution in CLOSED_BY_COMMAND:
                self._take_open(published.id)
                self._take_ended(published)
            else:
                episode.alert = own.model_copy(update={"revision": published.revision + 1})
                return [episode.alert]
        elif ended and ended.revision > published.revision:
            pass
        elif published.state == "resolved":
            self.orphans.take(published.id)
            self._take_ended(published)
        elif heir := self._heir_of(published):
            return [self.ids.end(resolved(published, heir.time, Resolution.MERGED, heir.id))]
        else:
            self.orphans.add(published, self.silences)
        return []

    def observe_repairs(self, summaries: Mapping[str, Summary], time: datetime, policy: Policy) -> list[Alert]:
        """Revises the alerts whose findings are gone, by what their nodes report now."""
        alerts = [self._end(ending) for ending in self.orphans.observe(summaries, time)]
        for each, resolution in self.unrepaired.observe(summaries, policy):
            alert = with_evidence(each.alert, UNREPAIRED, False)
            if resolution:
                alerts.append(self.ids.end(resolved(alert, time, resolution)))
            else:
                heir = self._raise_again(each, summaries, time, policy)
                alerts += [heir, self.ids.end(resolved(alert, time, Resolution.MERGED, heir.id))]
        return alerts

    def retire_orphans(self, node: str, time: datetime) -> list[Alert]:
        return [self._end(ending) for ending in self.orphans.retire(node, time)]

    def has(self, finding: Finding) -> bool:
        """Whether its node has this kind of window finding in an alert already."""
        return any(key.kind == finding.kind for key in self.episodes_of.get(("windows", finding.subject.node), ()))

    def close(self, command: Resolve, *, is_watched: bool) -> Alert:
        """Ends an alert by hand, whether or not it is open. `is_watched` if the node stage still has its fault."""
        alert_id = command.alert.id
        is_orphan, before = alert_id in self.orphans.by_id, self.unrepaired.pop(alert_id)
        known = (command.alert, self._take_open(alert_id), self.ids.recent.get(alert_id), before and before.alert)
        alert = max((alert for alert in known if alert), key=lambda alert: alert.revision)
        is_unseen = not command.vouches and bool(before or (is_orphan and repair_for(alert)))
        closed = resolved(with_evidence(alert, UNREPAIRED, is_watched or is_unseen), command.time, command.resolution)
        if is_watched:
            self.unrepaired.add(closed, alert.time, is_watched=True)
        elif before and is_unseen:
            before.alert = closed
            self.unrepaired.put(before)
        return self.ids.end(closed)

    def revise_all(self, traits: NodeTraits) -> list[Alert]:
        """The revisions that the reports since the last call amount to."""
        if not self.changed:
            return []
        merged = self._merge(traits)
        revisions = [self._revise(key, *self.changed[key], traits) for key in sorted(self.changed)]
        for alert, key in merged:
            into = home.id if (home := self.episodes[key].alert) else None
            del self._keys[alert.id]
            revisions.append(self.ids.end(resolved(alert, self.changed[key][0], Resolution.MERGED, into)))
        self.changed.clear()
        return sorted(filter(None, revisions), key=lambda alert: (alert.time, alert.state))

    def open_alerts(self) -> list[Alert]:
        return [episode.alert for _, episode in sorted(self.episodes.items()) if episode.alert] + self.orphans.alerts()

    def is_open(self, alert_id: str) -> bool:
        return alert_id in self._keys or alert_id in self.orphans.by_id

    def _episode_of(self, alert_id: str) -> Episode | None:
        return self.episodes[self._keys[alert_id]] if alert_id in self._keys else None

    def _heir_of(self, lost: Alert) -> Alert | None:
        """The open alert that has found its fault again."""
        places = ((source, subject.node) for subject in lost.subjects for source in _SOURCES)
        episodes = (self.episodes[key] for place in places for key in self.episodes_of.get(place, ()))
        return next((episode.alert for episode in episodes if is_found_again(lost, episode.findings())), None)

    def _take_open(self, alert_id: str) -> Alert | None:
        if not (key := self._keys.pop(alert_id, None)):
            return self.orphans.take(alert_id)
        episode = self.episodes.pop(key)
        for node, members in episode.members.items():
            self.episodes_of[key.source, node].remove(key)
            self.closed.setdefault((key.source, node), []).extend(members)
        return episode.alert

    def _take_ended(self, published: Alert) -> None:
        self.ids.end(published)
        known = self.unrepaired.by_id.get(published.id)
        if UNREPAIRED in published.evidence and not known:
            self.unrepaired.add(published, published.time)
        elif known and known.alert.revision < published.revision and UNREPAIRED not in published.evidence:
            self.unrepaired.pop(published.id)

    def _end(self, ending: Ending) -> Alert:
        alert = resolved(ending.alert, ending.time, ending.resolution)
        if ending.resolution == Resolution.RETIRED and repair_for(alert):
            self.unrepaired.add(alert := with_evidence(alert, UNREPAIRED, True), ending.shown_at)
        return self.ids.end(alert)

    def _raise_again(
        self, ended: Unrepaired, summaries: Mapping[str, Summary], time: datetime, policy: Policy
    ) -> Alert:
        """It gets a new id, since subscribers were told that the old one is over. Only a repair ends it."""
        old = with_evidence(ended.alert, UNREPAIRED, False)
        alert_id = self.ids.new(self.cluster, old.kind, old.subjects[0], time, self.is_open)
        update = {"id": alert_id, "revision": 0, "state": "firing", "resolution": None, "time": time}
        orphan = self.orphans.put(Orphan(old.model_copy(update=update), ended.shown_at))
        orphan.hear(summaries[subject.node] for subject in old.subjects)
        orphan.alert = orphan.alert.model_copy(update={"suppressed": orphan.is_suppressed(self.silences, time, policy)})
        return orphan.alert

    def _group(
        self, source: Source, node: str, findings: list[Finding], before: list[EpisodeKey]
    ) -> dict[EpisodeKey, list[Finding]]:
        """A finding stays in its episode. A new one joins an episode that goes on, if it has the same cause."""
        homes = {_names(source, finding)[0]: key for key in before for finding in self.episodes[key].members[node]}
        placed = [
            (next((homes[name] for name in _names(source, finding) if name in homes), None), finding)
            for finding in findings
        ]
        grouped: dict[EpisodeKey, list[Finding]] = {}
        for home, finding in sorted(placed, key=lambda each: each[0] is None):
            alike = (key for key, own in grouped.items() if _slot(source, own[0]) == _slot(source, finding))
            home = home or next((key for key in alike if continues(finding, grouped[key])), None)
            grouped.setdefault(home or self._new_key(source, finding, before), []).append(finding)
        return grouped

    def _new_key(self, source: Source, finding: Finding, before: list[EpisodeKey]) -> EpisodeKey:
        key = key_for(source, finding)
        # An episode that began with this node and onset may be going on, for other GPUs.
        while key.node and key in self.episodes and (key in before or self.episodes[key].members):
            key = key._replace(onset=key.onset + 0.001)
        return key

    def _still_open(self, source: Source, node: str, findings: list[Finding]) -> list[Finding]:
        closed = self.closed.pop((source, node), None)
        if not closed:
            return findings
        as_closed = {_onset(finding): finding for finding in closed}
        no_worse = [
            finding for finding in findings if (old := as_closed.get(_onset(finding))) and not _is_worse(finding, old)
        ]
        if no_worse:
            self.closed[source, node] = [as_closed[_onset(finding)] for finding in no_worse]
        return [finding for finding in findings if finding not in no_worse]

    def _merge(self, traits: NodeTraits) -> list[tuple[Alert, EpisodeKey]]:
        """The oldest alert continues. Returns the others, each with the episode that it was merged into."""
        merged = []
        for kind in sorted({key.kind for key in self.changed if key.source == "windows"}):
            alike = {
                key: episode
                for key, episode in self.episodes.items()
                if key[:2] == ("windows", kind) and episode.members
            }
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
        into.gone = sorted({*into.gone, *episode.gone}.difference(into.members, episode.members))
        for node, members in episode.members.items():
            into.members[node] = [*into.members.get(node, ()), *members]
            into.suppressed[node] = episode.suppressed[node]
            own = self.episodes_of[key.source, node]
            own[:] = dict.fromkeys(home if episode_key == key else episode_key for episode_key in own)
        return episode.alert

    def _revise(self, key: EpisodeKey, time: datetime, resolution: Resolution, traits: NodeTraits) -> Alert | None:
        episode = self.episodes[key]
        earlier = episode.alert
        if not episode.members:
            del self.episodes[key]
            if earlier:
                del self._keys[earlier.id]
            if earlier and resolution == Resolution.FORGOTTEN:
                self.orphans.add(earlier, self.silences)
                return None
            if earlier and len({subject.node for subject in earlier.subjects}) > 1:
                earlier = with_evidence(earlier, NODES_GONE, episode.gone)
            return earlier and self._end(Ending(earlier, time, resolution, earlier.time))
        episode.alert = earlier = earlier or self.orphans.take_for(episode.findings())
        alert = compose(self.cluster, episode, time, traits, self._new_id)
        self._keys[alert.id] = key
        if self.silences and episode.is_silenced(self.cluster, self.silences):
            alert = alert.model_copy(update={"suppressed": True})
        if self.is_recording:
            alert = with_evidence(alert, BESIDE_LIVE, self.is_beside_live and not alert.suppressed)
            alert = alert.model_copy(update={"recorded": True, "suppressed": alert.suppressed or self.is_beside_live})
        elif any(node in self.late for node in episode.members):
            alert = with_evidence(alert, LATE, True)
        if earlier and essentials(alert) == essentials(earlier):
            return None
        if (key.source == "facts" or key.kind == Kind.JOB_HUNG) and not earlier:
            groups = self.groups if key.source == "facts" else self.hang_groups
            alert = alert.model_copy(update={"group": groups.name_for(self.cluster, alert.started_at.timestamp())})
        episode.alert = alert
        return alert

    def _new_id(self, kind: str, subject: Subject, onset: datetime) -> str:
        # A recording of a live fault must not take its alert's id, and with it the power to resolve that alert.
        scope = f"{self.cluster}\0recording" if self.is_beside_live else self.cluster
        return self.ids.new(scope, kind, subject, onset, self.is_open)


def _with_rules(finding: Finding, tuning: Tuning) -> Finding:
    changes = {name: value for name, value in (("severity", tuning.severity), ("runbook", tuning.runbook)) if value}
    return finding.model_copy(update=changes) if changes else finding


def _slot(source: Source, finding: Finding) -> tuple[str, str]:
    """Only findings with the same slot share an episode."""
    return finding.kind, grouping_job(source, finding)


def _names(source: Source, finding: Finding) -> list[tuple[object, ...]]:
    """What a finding is known by, the surest first. A GPU that only the kernel log has named may have no UUID yet."""
    slot, subject = _slot(source, finding), finding.subject
    if source == "windows" and finding.category in ("workload", "efficiency"):
        return [slot]
    return [(*slot, name) for name in (subject.uuid, subject.pci, subject.gpu) if name not in (None, "")] or [slot]


def _resolution(ended: Finding, report: NodeReport, policy: Policy) -> Resolution:
    subject, causes = ended.subject, causes_of(ended.kind).on_the_gpu
    if isinstance(report, Facts) and report.retired:
        return Resolution.RETIRED
    if subject.uuid and any(gpu.uuid for gpu in report.gpus) and all(gpu.uuid != subject.uuid for gpu in report.gpus):
        return Resolution.REPLACED
    if ended.kind not in policy.kinds or not policy.tuning_of(ended, report).enabled:
        return Resolution.SWITCHED_OFF
    if any(other.subject == subject and other.kind in causes for other in report.findings):
        return Resolution.SUPERSEDED
    return Resolution.RECOVERED


def _is_worse(finding: Finding, before: Finding) -> bool:
    return finding.severity.rank > before.severity.rank or not covers_repair(before, finding)


def _onset(finding: Finding) -> tuple[object, ...]:
    """What stays the same while a finding lasts."""
    return finding.kind, place_of(finding.subject), finding.since
