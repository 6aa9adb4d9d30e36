"""A replay's alerts and anomaly scores, with their charts, as one page that needs no server."""

from gpuvigil.dashboard.assets import STATIC
from gpuvigil.dashboard.charts import Grid, score_chart
from gpuvigil.dashboard.pages.alert import alert_page
from gpuvigil.dashboard.pages.common import View
from gpuvigil.history.database import as_json
from gpuvigil.history.rows import Row
from gpuvigil.history.store import Store
from gpuvigil.schemas.alerts import Alert

MAX_ALERTS, MAX_SCORE_CHARTS = 200, 16

_STYLES = ("uplot.min.css", "style.css")
_SCRIPTS = ("uplot.min.js", "dom.js", "lists.js", "charts.js", "alert.js", "standalone.js")
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def standalone_page(store: Store, notes: list[str]) -> str:
    """The most severe alerts come first."""
    alerts = [Alert.model_validate_json(row["record"]) for row in store.db.rows("SELECT record FROM alerts")]
    alerts.sort(key=lambda alert: (-alert.severity.rank, alert.started_at, alert.id))
    pages = [alert_page(View(store, alert.cluster), alert) for alert in alerts[:MAX_ALERTS]]
    # "<" is escaped, so that a name in the data cannot close the script element.
    content = {"notes": notes, "alerts": pages, "left_out": len(alerts) - len(pages), "scores": _score_charts(store)}
    data = as_json(content).replace("<", "\\u003c")
    styles, scripts = ("\n".join((STATIC / name).read_text("utf-8") for name in names) for names in (_STYLES, _SCRIPTS))
    return f"""<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>gpuvigil replay</title>
<style>{styles}</style>
<main id="page"></main>
<script id="data" type="application/json">{data}</script>
<script>{scripts}</script>
"""


def _score_charts(store: Store) -> list[Row]:
    """Of the GPUs that spent the longest above the threshold, and then of those that came closest."""
    query = f"""SELECT cluster, node, gpu, min(time) AS first_at, max(last_at) AS ended_at FROM scores GROUP BY ALL
        ORDER BY count() FILTER (anomaly_score >= threshold) DESC, max(anomaly_score) DESC, cluster, node, gpu
        LIMIT {MAX_SCORE_CHARTS}"""
    return [
        chart
        for row in store.db.rows(query)
        for chart in score_chart(
            Grid(store, row["cluster"], row["first_at"], row["ended_at"]),
            "node = $node AND gpu = $gpu",
            title=f" of GPU {row['gpu']} on {row['node']}",
            node=row["node"],
            gpu=row["gpu"],
        )
    ]
