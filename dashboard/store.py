"""Writes records to the history. A record that is delivered twice is stored once."""

import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gpuvigil.dashboard.database import Database, as_json, mean
from gpuvigil.dashboard.gpu_record import add_identities, add_log_lines
from gpuvigil.dashboard.operations import Done, add_operations
from gpuvigil.dashboard.present import FleetState, ReceivedSummary
from gpuvigil.dashboard.rows import READINGS, alert_row, departure_rows, step_rows, window_rows
from gpuvigil.dashboard.settings import DashboardSettings
from gpuvigil.dashboard.survival.analysis import SurvivalCache
from gpuvigil.dashboard.survival.tables import add_faults, add_repair_log, add_sightings
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.health import HealthEntry, Heartbeat, Ranking
from gpuvigil.schemas.repairs import RepairLog
from gpuvigil.schemas.summaries import Facts, Summary

HOUR_S, DAY_S = 3600, 86_400

Positions = Mapping[tuple[str, int], int]  # by topic and partition

_MEANS = ", ".join(f"{mean(name)} AS {name}" for name in READINGS)
_ROLL_UP = f"""
    INSERT INTO hours BY NAME
    SELECT cluster, node, gpu, model, job, owner, use, $hour AS time, sum(seconds) AS seconds, {_MEANS},
        sum(power_w * seconds) AS energy_j, min(time) AS first_at, max(time + seconds) AS last_at
    FROM windows WHERE cluster = $cluster AND time >= $hour AND time < $hour + {HOUR_S}
    GROUP BY cluster, node, gpu, model, job, owner, use
"""


class Store:
    def __init__(self, database: Database, settings: DashboardSettings) -> None:
        self.db, self.settings = database, settings
        self.present = present = FleetState()
        self.survival = SurvivalCache(database)
        self.expired: dict[str, float] = {row["cluster"]: row["time"] for row in database.rows("FROM expired")}
        for row in database.rows("SELECT * FROM nodes"):
            present.nodes[row["cluster"], row["node"]] = ReceivedSummary(
                Summary.model_validate_json(row["record"]), row["written_at"]
            )
        for row in database.rows("SELECT id, record FROM alerts WHERE state = 'firing'"):
            present.open_alerts[row["id"]] = Alert.model_validate_json(row["record"])
        rankings = (Ranking.model_validate_json(row["record"]) for row in database.rows("FROM rankings"))
        for ranking in sorted(rankings, key=lambda each: each.time):
            present.take_ranking(ranking)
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
    ) -> None:
        """In one transaction, so the records and their Kafka offsets are stored together."""
        with self.db.transaction() as change:
            self._add_windows(change, windows)
            self._add_alerts(change, alerts)
            self._add_health(change, health)
            self._retire(change, (each for each in facts if each.retired))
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
            self.survival.clear()

    def roll_up(self) -> None:
        """Recomputes each hour that has new windows, from all of its windows."""
        for row in self.db.rows("SELECT DISTINCT cluster, time AS hour FROM unrolled ORDER BY hour"):
            with self.db.transaction() as change:
                for table in ("hours", "unrolled"):
                    change.rows(f"DELETE FROM {table} WHERE cluster = $cluster AND time = $hour", **row)
                change.rows(_ROLL_UP, **row)

    def expire(self) -> None:
        """Age is measured from a cluster's newest data, so that an old recording does not expire at once."""
        self.roll_up()
        for row in self.db.rows("SELECT cluster, max(last_at) AS newest FROM hours GROUP BY cluster"):
            cluster, newest = row["cluster"], min(row["newest"], time.time())
            days = self.settings.keep_windows_days, self.settings.keep_hours_days
            short, long = ((newest - each * DAY_S) // HOUR_S * HOUR_S for each in days)
            with self.db.transaction() as change:
                old = "WHERE cluster = $cluster AND time < $before"
                kept_from = {"windows": short, "steps": short, "departures": short, "hours": long, "alerts": long}
                kept_from["log_lines"] = long
                gone = {
                    table: change.row(f"DELETE FROM {table} {old}", cluster=cluster, before=before)["Count"]
                    for table, before in kept_from.items()
                }
                if gone["windows"]:
                    change.replace("expired", [{"cluster": cluster, "time": short}], "cluster")
                    self.expired[cluster] = short

    def _add_windows(self, change: Database, windows: Sequence[ReceivedSummary]) -> None:
        nodes, latest = self.present.nodes, {}
        by_key = {(seen.summary.cluster, seen.summary.node, seen.summary.start.timestamp()): seen for seen in windows}
        for key in self._already_stored(change, [key for key, seen in by_key.items() if not self._is_surely_new(seen)]):
            del by_key[key]
        before: dict[tuple[str, str], Summary | None] = {}
        for seen in windows:
            node = seen.summary.cluster, seen.summary.node
            if node not in nodes or seen.is_newer_than(nodes[node]):
                before.setdefault(node, nodes[node].summary if node in nodes else None)
                nodes[node] = latest[node] = seen
        add_identities(change, ((before[node], seen.summary) for node, seen in latest.items()))
        # Windows from an expired period are dropped: we could not detect duplicates there, nor recompute the hour.
        fresh = [seen.summary for (cluster, _, start), seen in by_key.items() if start >= self.expired.get(cluster, 0)]
        change.insert("windows", [row for summary in fresh for row in window_rows(summary)])
        change.insert("steps", [row for summary in fresh for row in step_rows(summary)])
        change.insert("departures", [row for summary in fresh for row in departure_rows(summary)])
        add_sightings(change, fresh)
        hours = {(summary.cluster, summary.start.timestamp() // HOUR_S * HOUR_S) for summary in fresh}
        change.insert("unrolled", [{"cluster": cluster, "time": hour} for cluster, hour in hours])
        rows = [
            {"cluster": cluster, "node": node, "record": seen.summary.encode().decode(), "written_at": seen.written_at}
            for (cluster, node), seen in latest.items()
        ]
        change.replace("nodes", rows, "cluster", "node")

    def _is_surely_new(self, seen: ReceivedSummary) -> bool:
        summary, last = seen.summary, self.present.nodes.get((seen.summary.cluster, seen.summary.node))
        return bool(last and not (summary.recording or last.summary.recording) and summary.start > last.summary.start)

    @staticmethod
    def _already_stored(change: Database, keys: Sequence[tuple[str, str, float]]) -> list[tuple[str, str, float]]:
        if not keys:
            return []
        found = change.rows(
            f"""SELECT DISTINCT cluster, node, time FROM windows SEMI JOIN ({change.select_rows("windows")})
            USING (cluster, node, time) WHERE time BETWEEN $first AND $last""",
            rows=as_json([{"cluster": cluster, "node": node, "time": start} for cluster, node, start in keys]),
            first=min(key[2] for key in keys),
            last=max(key[2] for key in keys),
        )
        return [(row["cluster"], row["node"], row["time"]) for row in found]

    def _add_alerts(self, change: Database, alerts: Iterable[Alert]) -> None:
        if not (revisions := sorted(alerts, key=lambda alert: alert.revision)):
            return
        query = "SELECT id, revision FROM alerts WHERE id IN (SELECT unnest($ids))"
        known = {row["id"]: row["revision"] for row in change.rows(query, ids=[each.id for each in revisions])}
        revisions = [alert for alert in revisions if alert.revision > known.get(alert.id, -1)]
        latest = {alert.id: alert for alert in revisions}
        add_faults(change, revisions)
        change.replace("alerts", list(map(alert_row, latest.values())), "id")
        for alert in latest.values():
            if alert.state == "firing":
                self.present.open_alerts[alert.id] = alert
            else:
                self.present.open_alerts.pop(alert.id, None)

    def _add_health(self, change: Database, entries: Iterable[HealthEntry]) -> None:
        """The file keeps a cluster's last ranking, and the last pages of its forecasts."""
        present = self.present
        latest: dict[str, Ranking] = {}
        pages: dict[str, list[Ranking]] = defaultdict(list)
        for entry in entries:
            if isinstance(entry, Heartbeat):
                if entry.time >= present.heartbeats.get(entry.partition, entry).time:
                    present.heartbeats[entry.partition] = entry
            elif entry.time >= present.rankings.get(entry.cluster, entry).time:
                present.take_ranking(entry)
                latest[entry.cluster] = entry.model_copy(update={"forecasts": None})
                if entry.forecasts:
                    pages[entry.cluster] = [*pages[entry.cluster], entry] if entry.forecasts.page else [entry]
        for cluster, ranking in latest.items():
            renewed = any(each.forecasts and not each.forecasts.page for each in pages[cluster])
            outdated = "cluster = $cluster AND ($renewed OR NOT json_exists(record, 'forecasts'))"
            change.rows(f"DELETE FROM rankings WHERE {outdated}", cluster=cluster, renewed=renewed)
            records = (each.encode().decode() for each in (ranking, *pages[cluster]))
            change.insert("rankings", [{"cluster": cluster, "record": record} for record in records])

    def _retire(self, change: Database, retired: Iterable[Facts]) -> None:
        for facts in retired:
            seen = self.present.nodes.get((facts.cluster, facts.node))
            if seen and seen.summary.time <= facts.time:
                del self.present.nodes[facts.cluster, facts.node]
                change.delete("nodes", [{"cluster": facts.cluster, "node": facts.node}], "cluster", "node")
