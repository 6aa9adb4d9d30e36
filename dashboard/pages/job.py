"""The job page: GPU utilisation, training progress, stragglers and cost."""

import math
from statistics import median

from gpuvigil.dashboard.charts import Grid, Signal
from gpuvigil.dashboard.costs import total_cost
from gpuvigil.dashboard.database import mean
from gpuvigil.dashboard.pages.common import View, alert_overview
from gpuvigil.dashboard.rows import NotFoundError, Row
from gpuvigil.dashboard.store import DAY_S

GPUS_SHOWN = 256
STRAGGLERS_SHOWN = 5
SLOWER_BY = 0.05

_MEMORY_PCT = "100 * memory_used_bytes / memory_total_bytes"
_PROGRESS = {
    "tokens_per_s": Signal("Throughput", "tokens/s", "sum", bounds=(0, None)),
    "samples_per_s": Signal("Throughput", "samples/s", "sum", bounds=(0, None)),
    "step_s": Signal("Step time", "s", "median", bounds=(0, None)),
    "loss": Signal("Loss", "", "avg"),
}


def job_page(view: View, job: str) -> Row:
    store, cluster = view.store, view.cluster
    life = store.db.row(
        """SELECT min(first_at) AS started_at, max(last_at) AS seen_at, max(owner) AS owner,
        count(DISTINCT (node, gpu)) AS gpu_count FROM hours WHERE cluster = $cluster AND job = $job""",
        cluster=cluster,
        job=job,
    )
    if life["started_at"] is None:
        raise NotFoundError("No GPU has been seen with this job yet.")
    start = max(life["started_at"], life["seen_at"] - (view.span_s or DAY_S))
    grid = Grid(store, cluster, start, life["seen_at"], life["gpu_count"])
    means = {"utilization": mean("utilization_pct"), "memory": mean(_MEMORY_PCT)}
    use = grid.lines(means, "job = $job", job=job)
    gpus = grid.rows(
        f"""SELECT node, gpu, {means["utilization"]} AS utilization, {means["memory"]} AS memory FROM {{table}}
        WHERE {{range}} AND job = $job GROUP BY node, gpu ORDER BY round(utilization), node, gpu LIMIT {GPUS_SHOWN}""",
        job=job,
    )
    both = Signal("Utilisation and memory, over all its GPUs", "%", "", bounds=(0, 100))
    charts = grid.chart(both, [("Utilisation", "subject", use["utilization"]), ("Memory", "second", use["memory"])])
    return life | {
        "job": job,
        "cost": total_cost(store, cluster, 0, math.inf, job).plain(),
        "gpus": gpus,
        "stragglers": _stragglers(grid, job),
        "alerts": [alert_overview(alert) for alert in view.alerts("list_contains(jobs, $job)", job=job)],
        "charts": charts + _progress(grid, job),
    }


def _progress(grid: Grid, job: str) -> list[Row]:
    """Here a signal's `sql` names the aggregate over the job's nodes."""
    of_a_node = ", ".join(f"avg({name}) AS {name}" for name in _PROGRESS)
    of_the_job = ", ".join(f"{signal.sql}({name}) AS {name}" for name, signal in _PROGRESS.items())
    nodes = f"SELECT {{point}} AS point, {of_a_node} FROM steps WHERE {{range}} AND job = $job GROUP BY point, node"
    lines = grid.align(grid.rows(f"SELECT point, {of_the_job} FROM ({nodes}) GROUP BY point", job=job), [*_PROGRESS])
    return [
        chart
        for name, signal in _PROGRESS.items()
        for chart in grid.chart(signal, [(signal.title, "subject", lines[name])])
    ]


def _stragglers(grid: Grid, job: str) -> list[Row] | None:
    """The nodes that compute for longest between collectives. None if the job does not report that."""
    nodes = grid.rows(
        """SELECT node, avg(compute_s) AS compute_s FROM steps WHERE {range} AND job = $job AND compute_s > 0
        GROUP BY node ORDER BY compute_s DESC""",
        job=job,
    )
    if len(nodes) < 2:
        return None
    usual_s = median(each["compute_s"] for each in nodes[1:])
    return [
        each | {"usual_s": usual_s}
        for each in nodes[:STRAGGLERS_SHOWN]
        if each["compute_s"] > (1 + SLOWER_BY) * usual_s
    ]
