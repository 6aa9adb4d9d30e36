"""Alertmanager's API v2. It identifies an alert by its labels, and resolves one that is not sent again in time."""

import json
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from gpuvigil.schemas.alerts import Alert
from gpuvigil.sinks.receivers.base import Receiver
from gpuvigil.sinks.text import alert_details, distinct, nodes_of, one_line

# This is long, so that open alerts do not look resolved when `notify` is down for a while.
EXPIRES_AFTER = timedelta(hours=1)
TEST_EXPIRES_AFTER = timedelta(minutes=5)
BATCH = 100

Entry = dict[str, object]


class Alertmanager(Receiver):
    def send(self, alert: Alert, earlier: Alert | None) -> None:
        now, entries = datetime.now(UTC), []
        if earlier and _fires(earlier) and (not _fires(alert) or _labels(earlier) != _labels(alert)):
            entries.append(_entry(earlier, now, ends_at=now))
        if _fires(alert):
            entries.append(_entry(alert, now, now + (TEST_EXPIRES_AFTER if alert.kind == "test" else EXPIRES_AFTER)))
        self._post(entries)

    def refresh(self, open_alerts: Sequence[Alert]) -> None:
        now = datetime.now(UTC)
        self._post([_entry(alert, now, now + EXPIRES_AFTER) for alert in open_alerts if _fires(alert)])

    def _post(self, entries: list[Entry]) -> None:
        headers = {"Authorization": f"Bearer {self._secret}"} if self._secret else {}
        for start in range(0, len(entries), BATCH):
            self._http.request("POST", "/api/v2/alerts", json.dumps(entries[start : start + BATCH]).encode(), headers)


def _fires(alert: Alert) -> bool:
    return alert.state == "firing" and not alert.suppressed


def _entry(alert: Alert, now: datetime, ends_at: datetime) -> Entry:
    return {
        "labels": _labels(alert),
        "annotations": {"summary": one_line(alert.summary, 1000), **alert_details(alert)},
        # Alertmanager rejects an alert that starts after it ends, which a node with a fast clock could cause.
        "startsAt": min(alert.started_at, now - timedelta(seconds=1)).isoformat(),
        "endsAt": ends_at.isoformat(),
    }


def _labels(alert: Alert) -> dict[str, str]:
    """A label is included only if it has exactly one value."""
    gpus = distinct(str(subject.gpu) for subject in alert.subjects if subject.gpu is not None)
    node_labels = {re.sub(r"^(?=\d)|\W", "_", name, flags=re.ASCII): values for name, values in alert.labels.items()}
    nodes = nodes_of(alert)
    candidates = node_labels | {
        "alertname": [alert.kind],
        "alert_id": [alert.id],
        "source": ["gpuvigil"],
        "severity": [alert.severity.value],
        "category": [alert.category],
        "cluster": [alert.cluster],
        "node": nodes,
        "gpu": gpus if len(nodes) == 1 else [],
        "job_id": alert.jobs,
        "user": alert.users,
    }
    return {
        name: one_line(values[0], 1000)
        for name, values in candidates.items()
        if name and len(values) == 1 and values[0]
    }
