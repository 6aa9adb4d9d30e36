"""One GPU: its history, links, processes and past alerts."""

from gpuvigil.dashboard.charts import SIGNALS, Grid, means_of
from gpuvigil.dashboard.forecasts import predictor_of
from gpuvigil.dashboard.pages.common import View, alert_overview
from gpuvigil.dashboard.present import HEALTH
from gpuvigil.dashboard.rows import NotFoundError, Row, subject_key
from gpuvigil.dashboard.store import HOUR_S
from gpuvigil.schemas.jobs import workload_of

_SHOWN = ("utilization", "memory", "temperature", "power", "clock", "fan", "errors")


def gpu_page(view: View, node: str, index: int) -> Row:
    present = view.store.present
    neighbours = [each for each in present.gpus_of(view.cluster) if each.summary.node == node]
    now = next((each for each in neighbours if each.gpu.index == index), None)
    if not now:
        raise NotFoundError("There is no such GPU, or its node has not closed a window yet.")
    alerts = view.alerts("list_has_any(subjects, $places)", places=[subject_key(node, index), subject_key(node, None)])
    grid = Grid(view.store, view.cluster, *view.period(6 * HOUR_S))
    lines = grid.lines(means_of(_SHOWN), "node = $node AND gpu = $gpu", node=node, gpu=index)
    marks = [{"time": alert.started_at.timestamp(), "label": alert.kind} for alert in alerts[:5]]
    ranking, summary = present.rankings.get(view.cluster), now.summary
    own = node, index, now.gpu.uuid
    risks = (
        (each for each in ranking.gpus if (each.subject.node, each.subject.gpu, each.subject.uuid) == own)
        if ranking
        else ()
    )
    return now.gpu.model_dump() | {
        "node": node,
        "jobs": sorted(set(map(workload_of, now.gpu.jobs or ()))),
        "neighbours": [each.gpu.index for each in neighbours],
        "health": HEALTH[now.health],
        "is_stale": now.is_stale,
        "seen_at": summary.time.timestamp(),
        "driver": summary.driver_version,
        "labels": summary.labels or {},
        "readings": now.readings,
        "risk": now.forecast.reasons if now.forecast else [reason for risk in risks for reason in risk.reasons],
        "failure_probability": now.forecast.probability if now.forecast and not now.is_stale else None,
        "is_unproven": predictor_of(view.cluster, ranking).too_short,
        "ports": [port.model_dump() for port in summary.ports or ()],
        "processes": [
            each.model_dump() | {"job": each.job and workload_of(each.job)}
            for each in summary.processes or ()
            if each.gpu == index
        ],
        "alerts": list(map(alert_overview, alerts)),
        "charts": [
            chart
            for name in _SHOWN
            if name != "errors" or any(lines[name])
            for chart in grid.chart(
                SIGNALS[name],
                [(f"GPU {index}", "subject", lines[name]), ("Expected", "expected", lines.get(f"{name}.expected", []))],
                marks,
            )
        ],
    }
