"""The second stage: one partition of summaries in, alerts out.

Summaries from different telemetry partitions interleave differently from run to run. They wait until
every partition has passed their window and are then decided in sorted order, so lag delays alerts and
never changes them. Urgent facts concern one node, and are decided at once.

A large cluster's window takes seconds, and so does a repair log. A caller may have that work done in slices, between
which reports are taken. Any entry that could change its outcome waits for its end, so the alerts stay the same.
"""

from collections import deque
from collections.abc import Iterable
from datetime import datetime
from itertools import product

from gpuvigil.models.alerts.lifecycle import Lifecycle
from gpuvigil.models.core.snapshot import SnapshotCodec
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.fleet.cluster import Cluster, Marks, Work
from gpuvigil.models.fleet.migrations import MIGRATIONS
from gpuvigil.models.fleet.pages import paged, with_forecasts
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.features import ScoredWindow
from gpuvigil.schemas.health import Ranking
from gpuvigil.schemas.operations import EndSilence, Note, Operation, Silence
from gpuvigil.schemas.repairs import RepairLog
from gpuvigil.schemas.summaries import (
    NodeOutput,
    NodeReport,
    NodeScores,
    Published,
    Resolved,
    Scores,
    SummaryEntry,
    Watermark,
)
from gpuvigil.schemas.telemetry import Resolve
from gpuvigil.schemas.timeline import ABANDONED_RECORDING_S, RESEND_S, WINDOW_S, fleet_window, fleet_window_start
from gpuvigil.schemas.units import DAY_S

RESEND_WINDOWS = round(RESEND_S / WINDOW_S)
DAY_WINDOWS = round(DAY_S / WINDOW_S)
ABANDONED_WINDOWS = round(ABANDONED_RECORDING_S / WINDOW_S)
RANKING_WINDOWS = round(300 / WINDOW_S)
ENDED = 2**62


@state
class FleetStageState:
    seen: dict[int, tuple[int, int]] = stored("seen", factory=dict)
    logs: dict[int, str] = stored("logs", factory=dict)  # the logs that those offsets belong to
    live_marks: Marks = stored("live_marks", factory=dict)
    live_window: int = stored("live_window", default=0)
    resent_in: int = stored("resent_in", default=0)
    clusters: dict[tuple[str, str | None], Cluster] = stored("clusters", factory=dict)
    silences: list[Silence] = stored("silences", factory=list)


_CODEC = SnapshotCodec(FleetStageState, MIGRATIONS)


class FleetStage:
    def __init__(
        self, snapshot: bytes | None = None, registry: Registry | None = None, *, ranks_at_end_only: bool = False
    ) -> None:
        """With `ranks_at_end_only`, a recording has one ranking. That changes no alert."""
        self._ranks_at_end_only = ranks_at_end_only
        self._policy = (registry or Registry()).policy
        self._state = _CODEC.load(snapshot) if snapshot else FleetStageState()
        self._rankings: list[Ranking] = []
        self.windows: list[ScoredWindow] = []  # those that the last call to `process` or `proceed` decided
        self._work: deque[Work] = deque()
        self._is_deciding = False  # whether that work includes a window
        self.judged_until = self._passed_at  # all live telemetry before this time has been decided

    @property
    def is_busy(self) -> bool:
        return bool(self._work)

    def snapshot(self) -> bytes:
        assert not self.is_busy
        return _CODEC.dump(self._state)

    @property
    def _passed_at(self) -> float:
        """Every partition has passed this time."""
        return fleet_window_start(self._state.live_window) if self._state.live_window else 0.0

    def process(self, batch: Iterable[SummaryEntry], *, defers: bool = False) -> list[Alert]:
        """With `defers`, it may stay busy, and `proceed` then does the rest."""
        alerts, self.windows = [], []
        for entry in batch:
            if isinstance(entry, Scores):
                continue
            while self._work and not (defers and self._may_overtake(entry)):
                alerts += self._do_a_slice()
            if isinstance(entry, RepairLog):
                self._work.append(self._cluster(entry.cluster, None).detectors.failure_risk.take_repair_log(entry))
            elif isinstance(entry, Published):
                alerts += self._reconcile(entry.cluster, entry.alert)
            elif isinstance(entry, Operation):
                alerts += self._obey(entry)
            elif self._is_new(entry):
                alerts += self._take(entry)
        while self._work and not defers:
            alerts += self._do_a_slice()
        return alerts

    def proceed(self) -> list[Alert]:
        """Does the next slice of its work."""
        self.windows = []
        return self._do_a_slice()

    def take_rankings(self) -> list[Ranking]:
        """Those made since the last call: for each cluster, one every five minutes, and one at a recording's end."""
        rankings, self._rankings = self._rankings, []
        return rankings

    def scores(self) -> list[Scores]:
        """The anomaly scores of `windows`, as records."""
        by_cluster: dict[tuple[str, str | None], list[NodeScores]] = {}
        for summary, scores in self.windows:
            if scores:
                by_cluster.setdefault((summary.cluster, summary.recording), []).append(scores)
        return [page for (name, recording), nodes in by_cluster.items() for page in paged(name, recording, nodes)]

    def open_alerts(self) -> list[Alert]:
        return [alert for cluster in self._state.clusters.values() for alert in cluster.lifecycle.open_alerts()]

    def known_alerts(self) -> list[Alert]:
        """The open alerts, and the last revisions of those that await a repair or have lately ended."""
        lifecycles = [cluster.lifecycle for cluster in self._state.clusters.values()]
        ended = (
            alert
            for lifecycle in lifecycles
            for alert in (*lifecycle.ids.recent.values(), *lifecycle.unrepaired.alerts())
        )
        return [*self.open_alerts(), *{alert.id: alert for alert in ended}.values()]

    def _do_a_slice(self) -> list[Alert]:
        alerts: list[Alert] = []
        for alert in self._work[0]:
            if alert is None:
                return alerts
            alerts.append(alert)
        self._work.popleft()
        return alerts

    def _may_overtake(self, entry: SummaryEntry) -> bool:
        if isinstance(entry, NodeReport) and not entry.recording:
            cluster = self._state.clusters.get((entry.cluster, None))
            return bool(cluster and cluster.is_apart_from_past_windows(entry, self._state.live_marks))
        # The work that these bring is queued behind a repair log's.
        is_queued = isinstance(entry, RepairLog) or (isinstance(entry, Watermark) and not entry.recording)
        return is_queued and not self._is_deciding

    def _is_new(self, entry: NodeOutput) -> bool:
        origin = entry.origin
        if origin.log and self._state.logs.setdefault(origin.partition, origin.log) != origin.log:
            self._state.logs[origin.partition] = origin.log
            del self._state.seen[origin.partition]
        if (origin.offset, origin.sequence) <= self._state.seen.get(origin.partition, (-1, 0)):
            return False
        self._state.seen[origin.partition] = origin.offset, origin.sequence
        return True

    def _take(self, entry: NodeOutput) -> list[Alert]:
        if isinstance(entry, Watermark):
            return self._advance_recording(entry) if entry.recording else self._advance_live(entry)
        if isinstance(entry, Resolved):
            return [self._resolve(entry.command, unrepaired=bool(entry.unrepaired))]
        cluster = self._cluster(entry.cluster, entry.recording)
        marks = cluster.marks if entry.recording else self._state.live_marks
        return cluster.take(entry, marks, self._policy)

    def _reconcile(self, cluster_name: str, published: Alert) -> list[Alert]:
        return [] if published.recorded else self._cluster(cluster_name, None).lifecycle.reconcile(published)

    def _obey(self, operation: Operation) -> list[Alert]:
        """A note is only for the history, unless it is an ack."""
        if isinstance(operation, Note) and operation.is_ack:
            lifecycles = (cluster.lifecycle for cluster in self._state.clusters.values())
            return [
                alert for each in lifecycles for alert in each.ack(operation.alert_id, operation.by, operation.time)
            ]
        silences = self._state.silences
        if isinstance(operation, Silence) and operation.until.timestamp() > self._passed_at:
            silences = [*(silence for silence in silences if silence.id != operation.id), operation]
        elif isinstance(operation, EndSilence):
            silences = [silence for silence in silences if silence.id != operation.silence]
        return self._set_silences(silences, operation.time)

    def _set_silences(self, silences: list[Silence], time: datetime) -> list[Alert]:
        if silences == self._state.silences:
            return []
        self._state.silences = silences
        return [
            alert
            for cluster in self._state.clusters.values()
            for alert in cluster.lifecycle.set_silences(silences, time, cluster.traits, self._policy)
        ]

    def _resolve(self, command: Resolve, *, unrepaired: bool) -> Alert:
        """An alert that is not known here, such as one of a recording that has ended, is closed all the same."""
        alert = command.alert
        own = [
            cluster
            for (name, recording), cluster in self._state.clusters.items()
            if (name, bool(recording)) == (alert.cluster, alert.recorded)
        ]
        holding = [cluster for cluster in own if cluster.lifecycle.is_open(alert.id)]
        lifecycle = next((cluster.lifecycle for cluster in holding or own), None) or Lifecycle(alert.cluster)
        for cluster in holding:
            for detector, subject in product(cluster.detectors, alert.subjects):
                detector.dismiss(command, subject)
        for cluster in own if command.false_alarm else ():
            for detector in cluster.detectors:
                detector.retract(alert, command.time.timestamp())
        closed = lifecycle.close(command, is_watched=unrepaired)
        lifecycle.unrepaired.disregard(alert.id, [by_node for one in own for by_node in one.waiting.values()])
        return closed

    def _cluster(self, name: str, recording: str | None) -> Cluster:
        clusters = self._state.clusters
        if (name, recording) not in clusters:
            clusters[name, recording] = Cluster(Lifecycle(name, silences=self._state.silences))
        cluster, live = clusters[name, recording], clusters.get((name, None))
        cluster.last_window = self._state.live_window
        if recording:
            cluster.lifecycle.is_recording = True
            cluster.lifecycle.is_beside_live = bool(live and live.has_had_telemetry())
        return cluster

    def _advance_recording(self, mark: Watermark) -> list[Alert]:
        name = mark.cluster or "default"
        cluster = self._cluster(name, mark.recording)
        before, passed = min(cluster.marks.values(), default=None), _passed_by_all(cluster.marks, mark)
        alerts = [] if passed is None else [*filter(None, cluster.decide_before(passed, self._policy))]
        self.windows += cluster.detectors.anomaly.take_scored()
        if passed == ENDED:
            self._rank(name, mark.recording, mark.time.timestamp(), is_last=True)
            del self._state.clusters[name, mark.recording]
        elif (
            before is not None
            and passed is not None
            and _is_time_to_rank(before, passed)
            and not self._ranks_at_end_only
        ):
            self._rank(name, mark.recording, fleet_window_start(passed))
        return alerts

    def _rank(self, name: str, recording: str | None, time: float, *, is_last: bool = False) -> None:
        cluster = self._state.clusters[name, recording]
        risks = cluster.detectors.failure_risk
        ranking = Ranking(
            cluster=name,
            recording=recording,
            time=utc(time),
            gpus=risks.ranking(time),
            track_record=risks.track_record(),
        )
        is_due = is_last or risks.forecast_at > cluster.forecasts_sent_at
        if is_due and (forecasts := risks.forecasts()):
            cluster.forecasts_sent_at = risks.forecast_at
            self._rankings += with_forecasts(ranking, forecasts)
        else:
            self._rankings.append(ranking)

    def _advance_live(self, mark: Watermark) -> list[Alert]:
        state = self._state
        passed = _passed_by_all(state.live_marks, mark)
        if passed is None or passed <= state.live_window:
            return []
        ranks = _is_time_to_rank(state.live_window, passed)
        state.live_window, state.resent_in = passed, state.resent_in or passed
        now, self._is_deciding = utc(self._passed_at), True
        self._work.append(self._decide_live(passed, ranks=ranks))
        return self._set_silences([silence for silence in state.silences if silence.until > now], now)

    def _decide_live(self, passed: int, *, ranks: bool) -> Work:
        state, now = self._state, utc(self._passed_at)
        for (name, recording), cluster in list(state.clusters.items()):
            cluster.last_window = cluster.last_window or passed
            if not recording:
                yield from cluster.pass_live_time(passed, self._policy)
                yield None
                self.windows += cluster.detectors.anomaly.take_scored()
                yield None
                # An empty ranking would replace that of a recording of the same cluster.
                if ranks and cluster.has_had_telemetry():
                    self._rank(name, None, fleet_window_start(passed))
            elif passed - cluster.last_window > ABANDONED_WINDOWS:
                del state.clusters[name, recording]
        if passed - state.resent_in >= RESEND_WINDOWS:
            is_new_day, state.resent_in = passed // DAY_WINDOWS > state.resent_in // DAY_WINDOWS, passed
            for (name, recording), cluster in list(state.clusters.items()):
                if not recording and cluster.is_empty():
                    del state.clusters[name, recording]
                elif not recording:
                    yield from cluster.drop_expired(passed, self._policy)
                    # The topic's retention would otherwise take away the only sign of these faults.
                    unrepaired = cluster.lifecycle.unrepaired.alerts() if is_new_day else []
                    yield from (alert for alert in unrepaired if (now - alert.time).days)
            yield from self.open_alerts()
        self.judged_until, self._is_deciding = self._passed_at, False


def _is_time_to_rank(before: int, passed: int) -> bool:
    return passed // RANKING_WINDOWS > before // RANKING_WINDOWS


def _passed_by_all(marks: Marks, mark: Watermark) -> int | None:
    window = ENDED if mark.end else fleet_window(mark.time.timestamp())
    marks[mark.origin.partition] = max(window, marks.get(mark.origin.partition, window))
    if len(marks) < mark.partitions:
        return None
    # A topic that was made anew may have fewer partitions than before.
    return min(marks.get(partition, 0) for partition in range(mark.partitions))
