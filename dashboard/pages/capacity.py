"""The capacity page: utilisation and its projection, faults by model, and cost by user and job."""

from collections import Counter
from statistics import linear_regression

from gpuvigil.dashboard.charts import Grid, Signal
from gpuvigil.dashboard.costs import costs, total_cost
from gpuvigil.dashboard.database import mean
from gpuvigil.dashboard.pages.common import View
from gpuvigil.dashboard.rows import Row, subject_key
from gpuvigil.dashboard.store import DAY_S, HOUR_S

COST_ROWS_SHOWN = 50
# Less than a week would mistake the weekend for a trend.
MIN_DAYS, FITTED_DAYS, PROJECTED_DAYS = 7, 56, 28
FULL_PCT = 90


def capacity_page(view: View) -> Row:
    store, cluster = view.store, view.cluster
    start, end = view.period(7 * DAY_S)
    first = store.db.row("SELECT min(time) AS time FROM hours WHERE cluster = $cluster", cluster=cluster)["time"]
    start = max(start, first or start)
    hours = start // HOUR_S * HOUR_S, end + 1
    grid = Grid(store, cluster, start, end, sum(len(seen.summary.gpus) for seen in store.present.nodes_of(cluster)))
    lines = grid.lines({"used": mean("utilization_pct"), "held": mean("100 * (job IS NOT NULL)::INTEGER")}, "true")
    trend = Signal("Utilisation, and GPUs that have a job", "%", "", bounds=(0, 100))
    held = lines["held"] if any(lines["held"]) else []
    return {
        "charts": grid.chart(trend, [("Utilisation", "subject", lines["used"]), ("With a job", "second", held)]),
        "projection": _projection(view, end),
        "models": _faults_by_model(view, *hours),
        "total": total_cost(store, cluster, *hours).plain(),
        "users": [each.plain() for each in costs(store, cluster, *hours, "owner")[:COST_ROWS_SHOWN]],
        "jobs": [each.plain() for each in costs(store, cluster, *hours, "job")[:COST_ROWS_SHOWN]],
    }


def _projection(view: View, end: float) -> Row | None:
    """A straight line through the means of whole days."""
    days = view.store.db.rows(
        f"""SELECT ceil((time - $stop) / {DAY_S}) - 0.5 AS day, {mean("utilization_pct")} AS pct FROM hours
        WHERE cluster = $cluster AND time > $stop - {FITTED_DAYS * DAY_S} AND time <= $stop
        GROUP BY day HAVING pct IS NOT NULL AND count(DISTINCT time) >= 20 ORDER BY day""",
        cluster=view.cluster,
        stop=end,
    )
    if len(days) < MIN_DAYS:
        return None
    per_day, now_pct = linear_regression([each["day"] for each in days], [each["pct"] for each in days])
    axis = [*(each["day"] for each in days), *(day + 0.5 for day in range(PROJECTED_DAYS))]
    fitted = [round(min(max(now_pct + per_day * day, 0), 100), 1) for day in axis]
    seen = [round(each["pct"], 1) for each in days] + [None] * PROJECTED_DAYS
    full_in_days = (FULL_PCT - now_pct) / per_day if per_day > 0 else None
    return {
        "points_per_week": 7 * per_day,
        "projected_pct": fitted[-1],
        "full_in_days": max(full_in_days, 0) if full_in_days is not None and full_in_days < 365 else None,
        "chart": {
            "title": "Daily utilisation, and its straight line",
            "unit": "%",
            "bounds": (0, 100),
            "times": [end + day * DAY_S for day in axis],
            "lines": [
                {"label": "Utilisation", "role": "subject", "values": seen},
                {"label": "Projection", "role": "expected", "values": fitted},
            ],
            "marks": [{"time": end, "label": "Now"}],
        },
    }


def _faults_by_model(view: View, start: float, end: float) -> list[Row]:
    """An alert counts once for each model among its subjects."""
    within = {"cluster": view.cluster, "start": start, "stop": end}
    gpus = view.store.db.rows(
        """SELECT node, gpu, model, sum(seconds) AS seconds FROM hours
        WHERE cluster = $cluster AND time >= $start AND time < $stop GROUP BY ALL""",
        **within,
    )
    model_at = {subject_key(each["node"], gpu): each["model"] for each in gpus for gpu in (each["gpu"], None)}
    models: dict[str | None, Row] = {}
    for each in gpus:
        model = models.setdefault(
            each["model"], {"model": each["model"], "gpus": 0, "gpu_days": 0.0, "kinds": Counter()}
        )
        model["gpus"] += 1
        model["gpu_days"] += each["seconds"] / DAY_S
    faults = view.store.db.rows(
        """SELECT kind, subjects FROM alerts WHERE cluster = $cluster AND started_at >= $start AND started_at < $stop
        AND category = 'hardware' AND kind != 'failure_risk'
        AND coalesce(resolution, '') NOT IN ('merged', 'false_alarm')""",
        **within,
    )
    for fault in faults:
        for name in {model_at[place] for place in fault["subjects"] if place in model_at}:
            models[name]["kinds"][fault["kind"]] += 1
    return sorted(models.values(), key=lambda each: -each["gpu_days"])
