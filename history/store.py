"""Writes records to the history. A record that is delivered twice is stored once."""

import math
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpuvigil.history.database import Database, mean
from gpuvigil.history.identities import add_identities, add_log_lines
from gpuvigil.history.jobs import add_jobs
from gpuvigil.history.ledger import Ledger
from gpuvigil.history.operations import Done, add_operations
from gpuvigil.history.present import FleetState, ReceivedSummary
from gpuvigil.history.readings import BUILT_IN, MAX_SITE_COLUMNS, SITE_PREFIX, Readings, of_site, site_metrics_in
from gpuvigil.history.rows import (
    Row,
    alert_row,
    departure_rows,
    former_subject_rows,
    replica_rows,
    step_rows,
    window_rows,
)
from gpuvigil.history.service_life import add_faults, add_repair_log, add_sightings
from gpuvigil.history.settings import DashboardSettings
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.health import HealthEntry, Heartbeat, Ranking
from gpuvigil.schemas.repairs import RepairLog
from gpuvigil.schemas.summaries import Facts, Scores, Summary
from gpuvigil.schemas.units import DAY_S, HOUR_S

# A window has at least three samples, so four days covers daily sampling. A longer one spans a pause or a clock jump.
LONGEST_WINDOW_S = 4 * DAY_S

Positions = Mapping[tuple[str, int], int]  # by topic and partition

_OF_THE_HOUR = f"cluster = $cluster AND time >= $hour AND time < $hour + {HOUR_S}"
_ROLL_UP = f"""
    CREATE OR REPLACE TEMPORARY TABLE rolled AS
    SELECT cluster, node, gpu, model, job, owner, use, $hour AS time, sum(seconds) AS seconds, {{means}},
        sum(energy_j) AS energy_j, min(first_at) AS first_at, max(last_at) AS last_at
    FROM (
        SELECT * REPLACE (coalesce(last_at, time + seconds) AS last_at), time AS first_at,
            power_w::DOUBLE * seconds AS energy_j FROM windows WHERE {_OF_THE_HOUR}
        UNION ALL BY NAME
        FROM hours WHERE $has_expired AND {_OF_THE_HOUR}
    ) GROUP BY cluster, node, gpu, model, job, owner, use
"""


class Store:
    def __init__(self, database: Database, settings: DashboardSettings) -> None:
        self.db, self.settings = database, settings
        self.present = present = FleetState()
        self._ledger = Ledger(database)
        columns = database.columns_of("windows")
        self.readings = {column: reading for column, reading in BUILT_IN.items() if column in columns}
        self.readings |= of_site(name.removeprefix(SITE_PREFIX) for name in columns if name.startswith(SITE_PREFIX))
        self.repair_pages_added = 0
        self.expired: dict[str, float] = {row["cluster"]: row["time"] for row in database.rows("FROM expired")}
        for row in database.rows("SELECT * FROM nodes"):
            present.nodes[row["cluster"], row["node"]] = ReceivedSummary(
                Summary.model_validate_json(row["record"]), row["written_at"]
            )
        for row in database.rows("SELECT id, record FROM alerts WHERE state = 'firing'"):
            present.open_alerts[row["id"]] = Alert.model_validate_json(row["record"])
        rankings = (Ranking.model_validate_json(row["record"]) for row in database.rows("FROM rankings"))
        for ranking in sorted(rankings, key=lambda ranking: ranking.time):
            present.take_ranking(ranking)
        for row in database.rows("FROM heartbeats"):
            present.heartbeats[row["part"]] = Heartbeat.model_validate_json(row["record"])
        present.scores.load(database)
        present.logged_clusters = {row["cluster"] for row in database.rows("SELECT DISTINCT cluster FROM stays")}

    def positions(self) -> Positions:
        return {(row["topic"], row["part"]): row["next_offset"] for row in self.db.rows("SELECT * FROM positions")}

    def add(
        self,
        windows: Sequence[ReceivedSummary] = (),
        alerts: Iterable[Alert] = (),
        health: Iterable[HealthEntry] = (),
        facts: Sequence[Facts] = (),
        positions: Positions | None = None,
        repair_logs: Sequence[RepairLog] = (),
        operations: Iterable[Done] = (),
        scores: Iterable[Scores] = (),
    ) -> None:
        """Stores the records and their Kafka offsets in one transaction."""
        windows = [_within_reason(received) for received in windows]
        if windows:
            self._add_columns(BUILT_IN | of_site(site_metrics_in(received.summary for received in windows)))
        with self.db.transaction() as change:
            self._add_windows(change, windows)
            self._update_nodes(change, windows)
            self._add_alerts(change, alerts)
            self._add_health(change, health)
            self.present.scores.add(change, scores)
            self._retire(change, (fact for fact in facts if fact.retired))
            add_log_lines(change, facts)
            add_operations(change, operations)
            for log in repair_logs:
                add_repair_log(change, log)
            rows = [
                {"topic": topic, "part": part, "next_offset": at} for (topic, part), at in (positions or {}).items()
            ]
            change.replace("positions", rows, "topic", "part")
        if repair_logs:
            self.present.logged_clusters |= {log.cluster for log in repair_logs}
            self.repair_pages_added += len(repair_logs)

    def clusters(self) -> list[str]:
        """A retired cluster is listed again while it sends data, so that no fault goes unseen."""
        present, now = self.present, time.time()
        return [
            name
            for name in present.clusters()
            if name not in self.settings.retired_clusters
            or not all(seen.is_stale(now, 0) for seen in present.nodes_of(name))
        ]

    def newest(self, cluster: str) -> float:
        """Where the pages' time ranges end. A recording that comes later, but is older, does not move it back."""
        ends = [seen.summary.start.timestamp() + seen.summary.seconds for seen in self.present.nodes_of(cluster)]
        return math.ceil(max([*ends, min(self._ledger.ends.get(cluster, 0), time.time())]) or time.time())

    def roll_up(self, limit_s: float = math.inf) -> bool:
        """Recomputes each hour that has new windows, the oldest first, until the time is up.

        Returns whether all are done. Late windows of an expired hour are added to what it has, and then deleted.
        """
        deadline = time.monotonic() + limit_s
        query = _ROLL_UP.format(means=", ".join(f"{mean(column)} AS {column}" for column in self.readings))
        hours = self.db.rows("SELECT DISTINCT cluster, time AS hour FROM unrolled ORDER BY hour")
        for row in hours:
            has_expired = row["hour"] < self.expired.get(row["cluster"], 0)
            with self.db.transaction() as change:
                change.rows(query, has_expired=has_expired, **row)
                for table in ("hours", "unrolled", *["windows"] * has_expired):
                    change.rows(f"DELETE FROM {table} WHERE {_OF_THE_HOUR}", **row)
                change.rows("INSERT INTO hours BY NAME FROM rolled")
            if time.monotonic() > deadline:
                return row is hours[-1]
        return True

    def expire(self) -> None:
        """Deletes old rows. Age counts from a cluster's newest data, so an old recording does not expire at once."""
        self.roll_up()
        self._ledger.forget_gpus()
        for row in self.db.rows("SELECT cluster, max(last_at) AS newest FROM hours GROUP BY cluster"):
            cluster, newest = row["cluster"], row["newest"]
            days = self.settings.keep_windows_days, self.settings.keep_hours_days
            short, long = (_kept_from(newest, day) for day in days)
            with self.db.transaction() as change:
                old = "WHERE cluster = $cluster AND time < $before"
                kept_from = dict.fromkeys(("windows", "steps", "replicas", "departures", "scores"), short)
                kept_from |= dict.fromkeys(("hours", "alerts", "former_subjects", "severities", "log_lines"), long)
                gone = {
                    table: change.row(f"DELETE FROM {table} {old}", cluster=cluster, before=before)["Count"]
                    for table, before in kept_from.items()
                }
                change.rows("DELETE FROM jobs WHERE cluster = $cluster AND last_at < $long", cluster=cluster, long=long)
                if gone["windows"]:
                    change.replace("expired", [{"cluster": cluster, "time": short}], "cluster")
                    self.expired[cluster] = short

    def _add_columns(self, wanted: Readings) -> None:
        """A metric gets its column when it is first needed, so a new one needs no migration."""
        room = len(BUILT_IN) + MAX_SITE_COLUMNS - len(self.readings)
        if new := [column for column in wanted if column not in self.readings][:room]:
            self.db.add_columns(("windows", "hours"), new)
            self.readings = self.readings | {column: wanted[column] for column in new}

    def _add_windows(self, change: Database, windows: Sequence[ReceivedSummary]) -> None:
        ends, days = self._ledger.ends, self.settings.keep_hours_days
        kept_from = {cluster: _kept_from(end, days) for cluster, end in ends.items()}
        summaries = [
            summary for summary, _ in windows if summary.start.timestamp() >= kept_from.get(summary.cluster, 0)
        ]
        new = list(self._ledger.enter(change, summaries))
        rows = [row for summary, pieces in new for row in window_rows(summary, pieces, self.readings)]
        change.insert("windows", rows)
        change.insert("steps", [row for summary, _ in new for row in step_rows(summary)])
        change.insert("replicas", [row for summary, _ in new for row in replica_rows(summary)])
        change.insert("departures", [row for summary, _ in new for row in departure_rows(summary)])
        add_jobs(change, summaries)
        add_sightings(change, (summary for summary, _ in new))
        hours = {(row["cluster"], row["time"] // HOUR_S * HOUR_S) for row in rows}
        change.insert("unrolled", [{"cluster": cluster, "time": hour} for cluster, hour in hours])

    def _update_nodes(self, change: Database, windows: Sequence[ReceivedSummary]) -> None:
        nodes, latest = self.present.nodes, {}
        before: dict[tuple[str, str], Summary | None] = {}
        for seen in windows:
            node = seen.summary.cluster, seen.summary.node
            if node not in nodes or seen.is_newer_than(nodes[node]):
                before.setdefault(node, nodes[node].summary if node in nodes else None)
                nodes[node] = latest[node] = seen
        add_identities(change, ((before[node], seen.summary) for node, seen in latest.items()))
        rows = [
            {"cluster": cluster, "node": node, "record": seen.summary.encode().decode(), "written_at": seen.written_at}
            for (cluster, node), seen in latest.items()
        ]
        change.replace("nodes", rows, "cluster", "node")

    def _add_alerts(self, change: Database, alerts: Iterable[Alert]) -> None:
        if not (revisions := sorted(alerts, key=lambda alert: alert.revision)):
            return
        query = "SELECT id, revision, worst, said_at, record FROM alerts WHERE id IN (SELECT unnest($ids))"
        stored = change.rows(query, ids=[alert.id for alert in revisions])
        known, worst, said_at = ({row["id"]: row[name] for row in stored} for name in ("revision", "worst", "said_at"))
        revisions = [alert for alert in revisions if alert.revision > known.get(alert.id, -1)]
        latest = {alert.id: alert for alert in revisions}
        earlier = {row["id"]: Alert.model_validate_json(row["record"]) for row in stored if row["id"] in latest}
        former, severities = [], []
        for alert in revisions:
            before, time = earlier.get(alert.id), alert.time.timestamp()
            worst[alert.id] = max(worst.get(alert.id, 0), alert.severity.rank)
            former += former_subject_rows(before or alert, alert)
            if alert.state == "firing" and not (before and before.summary == alert.summary):
                said_at[alert.id] = time
            if alert.state == "firing" and not (before and before.severity == alert.severity):
                about = alert.model_dump(mode="json", include={"cluster", "severity", "summary"})
                severities.append(about | {"alert_id": alert.id, "time": time})
            earlier[alert.id] = alert
        change.insert("former_subjects", former)
        change.insert("severities", severities)
        add_faults(change, revisions)
        rows = [alert_row(each) | {"worst": worst[name], "said_at": said_at.get(name)} for name, each in latest.items()]
        change.replace("alerts", rows, "id")
        for alert in latest.values():
            if alert.state == "firing":
                self.present.open_alerts[alert.id] = alert
            else:
                self.present.open_alerts.pop(alert.id, None)

    def _add_health(self, change: Database, entries: Iterable[HealthEntry]) -> None:
        """The file keeps a cluster's last ranking, and the last pages of its forecasts."""
        present = self.present
        beats: dict[int, Row] = {}
        latest: dict[str, Ranking] = {}
        pages: dict[str, list[Ranking]] = defaultdict(list)
        for entry in entries:
            if isinstance(entry, Heartbeat):
                if entry.time >= present.heartbeats.get(entry.partition, entry).time:
                    present.heartbeats[entry.partition] = entry
                    beats[entry.partition] = {"part": entry.partition, "record": entry.encode().decode()}
            elif entry.time >= present.rankings.get(entry.cluster, entry).time:
                present.take_ranking(entry)
                latest[entry.cluster] = entry.model_copy(update={"forecasts": None})
                if entry.forecasts:
                    pages[entry.cluster] = [*pages[entry.cluster], entry] if entry.forecasts.page else [entry]
        change.replace("heartbeats", [*beats.values()], "part")
        for cluster, ranking in latest.items():
            renewed = any(ranking.forecasts and not ranking.forecasts.page for ranking in pages[cluster])
            outdated = "cluster = $cluster AND ($renewed OR NOT json_exists(record, 'forecasts'))"
            change.rows(f"DELETE FROM rankings WHERE {outdated}", cluster=cluster, renewed=renewed)
            records = (each.encode().decode() for each in (ranking, *pages[cluster]))
            change.insert("rankings", [{"cluster": cluster, "record": record} for record in records])

    def _retire(self, change: Database, retired: Iterable[Facts]) -> None:
        for facts in retired:
            seen = self.present.nodes.get((facts.cluster, facts.node))
            if seen and seen.summary.recording == facts.recording and seen.summary.time <= facts.time:
                del self.present.nodes[facts.cluster, facts.node]
                self.present.scores.forget(facts.cluster, facts.node, (gpu.index for gpu in facts.gpus))
                change.delete("nodes", [{"cluster": facts.cluster, "node": facts.node}], "cluster", "node")


def _within_reason(seen: ReceivedSummary) -> ReceivedSummary:
    if seen.summary.seconds <= LONGEST_WINDOW_S:
        return seen
    return seen._replace(summary=seen.summary.model_copy(update={"seconds": LONGEST_WINDOW_S}))


def _kept_from(newest: float, days: float) -> float:
    return (min(newest, time.time()) - days * DAY_S) // HOUR_S * HOUR_S
