from typing import Any, NamedTuple

from gpuvigil.dashboard.rows import Row
from gpuvigil.dashboard.store import Store
from gpuvigil.schemas.alerts import Alert

LISTED_ALERTS = 100


class View(NamedTuple):
    store: Store
    cluster: str
    span_s: float | None = None  # None: the page's default

    def period(self, default_s: float) -> tuple[float, float]:
        end = self.store.present.newest(self.cluster)
        return end - (self.span_s or default_s), end

    def alerts(self, where: str, **values: Any) -> list[Alert]:
        """The open ones first, then the newest."""
        query = f"SELECT record FROM alerts WHERE cluster = $cluster AND {where} ORDER BY state, time DESC"
        rows = self.store.db.rows(f"{query} LIMIT {LISTED_ALERTS}", cluster=self.cluster, **values)
        return [Alert.model_validate_json(row["record"]) for row in rows]


def alert_overview(alert: Alert) -> Row:
    shown = {"id", "kind", "severity", "state", "resolution", "summary", "action", "suppressed"}
    return alert.model_dump(include=shown) | {
        "started_at": alert.started_at.timestamp(),
        "time": alert.time.timestamp(),
    }
