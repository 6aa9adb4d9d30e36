"""The fleet page: open alerts, the heat map of all GPUs, and the riskiest GPUs."""

import time
from collections import Counter, defaultdict

from gpuvigil.dashboard.forecasts import predictor_of
from gpuvigil.dashboard.pages.common import LISTED_ALERTS, View, alert_overview
from gpuvigil.dashboard.present import FRESH_S, HEALTH, LatestGpu
from gpuvigil.dashboard.rows import Row, natural_sort_key
from gpuvigil.dashboard.store import DAY_S

RISKS_SHOWN = 10


def fleet_page(view: View) -> Row:
    present, cluster = view.store.present, view.cluster
    gpus, alerts, (start, _) = present.gpus_of(cluster), present.alerts_of(cluster), view.period(DAY_S)
    ranking = present.rankings.get(cluster)
    return {
        "gpus": len(gpus),
        "stale_gpus": sum(each.is_stale for each in gpus),
        "open": Counter(alert.severity.value for alert in alerts if not alert.suppressed),
        # These include the GPUs whose alerts are suppressed, or were closed by hand.
        "faulty_gpus": sum(HEALTH[each.health] in ("warning", "critical") for each in gpus),
        "alerts": [alert_overview(alert) for alert in alerts[:LISTED_ALERTS]],
        "more_alerts": len(alerts[LISTED_ALERTS:]),
        "resolved": [
            alert_overview(alert) for alert in view.alerts("state = 'resolved' AND time >= $start", start=start)
        ],
        "racks": _racks(gpus),
        "predictor": predictor_of(cluster, ranking).verdict,
        "risks": [risk.model_dump() for risk in ranking.gpus[:RISKS_SHOWN]] if ranking else None,
    }


def freshness(view: View) -> Row:
    """Whether the data is out of date, for the banner of every page."""
    present, now = view.store.present, time.time()
    nodes, newest, heartbeat_at = present.nodes_of(view.cluster), present.newest(view.cluster), present.heartbeat_at()
    is_live = any(not seen.summary.recording for seen in nodes)
    return {
        "newest": newest if nodes else None,
        "is_recording": bool(nodes) and not is_live,
        "is_stale": bool(nodes) and all(seen.is_stale(now, newest) for seen in nodes),
        "heartbeat_is_late": is_live and now - (heartbeat_at or 0) > FRESH_S,
        "heartbeat_at": heartbeat_at,
    }


def _racks(gpus: list[LatestGpu]) -> list[Row]:
    by_node: dict[str, list[LatestGpu]] = defaultdict(list)
    for each in gpus:
        by_node[each.summary.node].append(each)
    by_rack: dict[str, list[Row]] = defaultdict(list)
    for node in sorted(by_node, key=natural_sort_key):
        own = by_node[node]
        by_rack[(own[0].summary.labels or {}).get("rack", "")].append(_node(own))
    return [{"name": rack, "nodes": by_rack[rack]} for rack in sorted(by_rack, key=natural_sort_key)]


def _node(gpus: list[LatestGpu]) -> Row:
    summary = gpus[0].summary
    utilization, temperature, used, total = (
        summary.features.get(name) or [None] * len(gpus)
        for name in (
            "utilization_pct.mean",
            "temperature_c.mean",
            "memory_used_bytes.mean",
            "memory_total_bytes.latest",
        )
    )
    memory = [
        100 * part / whole if part is not None and whole else None for part, whole in zip(used, total, strict=True)
    ]
    layers = {"utilization": utilization, "memory": memory, "temperature": temperature}
    return {
        "name": summary.node,
        "is_stale": gpus[0].is_stale,
        "indices": [each.gpu.index for each in gpus],
        "health": [each.health for each in gpus],
    } | {name: [value and round(value) for value in values] for name, values in layers.items()}
