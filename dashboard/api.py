"""The public JSON API, under /api/v1."""

from fnmatch import fnmatchcase

from gpuvigil.dashboard.present import HEALTH, GpuNow, Present
from gpuvigil.dashboard.rows import Row
from gpuvigil.schemas.kinds import Kind, Severity

_READINGS = ("utilization_pct", "memory_used_bytes", "memory_total_bytes", "temperature_c", "power_w")


def list_gpus(present: Present, clusters: list[str]) -> list[Row]:
    return [_described(each) for cluster in clusters for each in present.gpus_of(cluster)]


def list_free_gpus(present: Present, clusters: list[str], model: str, min_free_bytes: float) -> list[Row]:
    """Those with no job first, then by free memory, then by how idle they are."""
    found = []
    for cluster in clusters:
        gpus = present.gpus_of(cluster)
        # A node with a critical fault is about to be drained, whichever GPU has it.
        doomed = {
            each.summary.node for each in gpus if any(alert.severity is Severity.CRITICAL for alert in each.alerts)
        }
        for each in gpus:
            row = _described(each)
            used, total = row["memory_used_bytes"], row["memory_total_bytes"]
            free = None if used is None or total is None else max(round(total - used), 0)
            is_wanted = fnmatchcase(each.gpu.model or "", model) and (free or 0) >= min_free_bytes
            if is_wanted and _is_healthy(each) and row["node"] not in doomed:
                found.append(row | {"free_memory_bytes": free})
    return sorted(
        found,
        key=lambda row: (bool(row["jobs"]), -(row["free_memory_bytes"] or 0), row["utilization_pct"] or 0, row["node"]),
    )


def _is_healthy(now: GpuNow) -> bool:
    """A job's own troubles say nothing against its GPU."""
    faults = (alert for alert in now.alerts if alert.category == "hardware" or alert.kind == Kind.NODE_SILENT)
    return not (now.is_stale or now.gpu.status or any(faults))


def _described(now: GpuNow) -> Row:
    summary, gpu, readings = now.summary, now.gpu, now.readings
    return {
        "cluster": summary.cluster,
        "node": summary.node,
        "gpu": gpu.index,
        "uuid": gpu.uuid,
        "model": gpu.model,
        "jobs": gpu.jobs or [],
        "time": summary.time,
        "stale": now.is_stale,
        "health": HEALTH[now.health],
        "alerts": [alert.id for alert in now.alerts],
    } | {name: readings[name] for name in _READINGS}
