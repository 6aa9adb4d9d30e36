"""GPUs as the API lists them, and which of them are free to use."""

import time
from datetime import datetime
from fnmatch import fnmatchcase

from pydantic import BaseModel, Field

from gpuvigil.history.present import FRESH_S, HEALTH, FleetState, LatestGpu
from gpuvigil.history.rows import ACTIVE_PCT, Row, activity_of
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Kind, Severity
from gpuvigil.schemas.selection import Filter
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.units import GIB

_READINGS = ("utilization_pct", "memory_used_bytes", "memory_total_bytes", "temperature_c", "power_w")
# The driver itself takes a few hundred MiB.
HELD_BYTES = GIB
MOST_AT_IDLE_W = 200.0


class GpuStatus(BaseModel):
    """Readings are of the node's last window. What is unknown is null."""

    cluster: str
    node: str
    gpu: int = Field(description="The index that nvidia-smi shows.")
    uuid: str | None
    model: str | None
    jobs: list[str]
    time: datetime = Field(description="When its last window closed.")
    stale: bool = Field(description="Its node has not reported lately, so the rest may be out of date.")
    health: str = Field(
        description="`ok`, or the highest severity among its open alerts and unrepaired faults.", examples=list(HEALTH)
    )
    alerts: list[str] = Field(description="The ids of its open alerts, and of those on its whole node.")
    utilization_pct: float | None
    memory_used_bytes: float | None
    memory_total_bytes: float | None
    temperature_c: float | None
    power_w: float | None
    anomaly_score: float | None = Field(
        description="How rare its readings are, on a logarithmic scale. Null if no model can score it."
    )
    anomaly_threshold: float | None = Field(description="A score that stays above this raises a ticket.")
    anomaly_shares: dict[str, float] = Field(description="Each model's share of the score. They add up to 1.")
    failure_probability: float | None = Field(description="Of a hard fault within 72 h. See `/api/v1/predictors`.")
    failure_reasons: list[str] = Field(description="What raises it, the strongest first.")


class FreeGpu(GpuStatus):
    free_memory_bytes: int | None


def list_gpus(present: FleetState, clusters: list[str], wanted: Filter) -> list[GpuStatus]:
    gpus = (gpu for cluster in clusters for gpu in present.gpus_of(cluster))
    return [GpuStatus(**_fields(gpu)) for gpu in gpus if _is_wanted(gpu, wanted)]


def list_free_gpus(
    present: FleetState, clusters: list[str], model: str, min_free_bytes: float, *, unallocated: bool
) -> list[FreeGpu]:
    """Lists healthy GPUs: those with no job first, then by free memory, then by how idle they are."""
    found = []
    for cluster in clusters:
        for each in healthy_gpus(present, cluster, unallocated=unallocated):
            if unallocated and each.summary.recording and time.time() - each.summary.time.timestamp() > FRESH_S:
                continue
            fields = _fields(each)
            used, total = fields["memory_used_bytes"], fields["memory_total_bytes"]
            free = None if used is None or total is None else max(round(total - used), 0)
            if fnmatchcase(each.gpu.model or "", model) and (free or 0) >= min_free_bytes:
                found.append(FreeGpu(**fields, free_memory_bytes=free))
    return sorted(
        found, key=lambda gpu: (bool(gpu.jobs), -(gpu.free_memory_bytes or 0), gpu.utilization_pct or 0, gpu.node)
    )


def healthy_gpus(present: FleetState, cluster: str, *, unallocated: bool) -> list[LatestGpu]:
    gpus = present.gpus_of(cluster)
    # A node with a critical fault is about to be drained, whichever GPU has it.
    draining = {gpu.summary.node for gpu in gpus if any(alert.severity is Severity.CRITICAL for alert in gpu.alerts)}
    healthy = (gpu for gpu in gpus if _is_healthy(gpu) and gpu.summary.node not in draining)
    return [gpu for gpu in healthy if not (unallocated and _is_in_use(gpu))]


def _is_wanted(now: LatestGpu, wanted: Filter) -> bool:
    faults: list[Alert | Finding] = [*now.alerts, *now.standing]
    has_the_fault = not (wanted.kind or wanted.severity) or any(map(wanted.takes_fault, faults))
    return wanted.takes_node(now.summary.node) and wanted.takes_jobs(now.gpu.jobs or ()) and has_the_fault


def _is_in_use(now: LatestGpu) -> bool:
    """Some sources name no jobs, so a process, its memory or any work counts too. So does not knowing."""
    has_process = any(process.gpu == now.gpu.index for process in now.summary.processes or ())
    readings, activity_pct = now.readings, activity_of(now.summary, now.position)
    if now.gpu.jobs or has_process or (readings["memory_used_bytes"] or 0) >= HELD_BYTES:
        return True
    if activity_pct is not None:
        return activity_pct >= ACTIVE_PCT
    # With no utilisation, as under MIG, both the memory and the power have to show that nothing runs.
    power_w = readings["power_w"]
    return readings["memory_used_bytes"] is None or power_w is None or power_w > MOST_AT_IDLE_W


def _is_healthy(now: LatestGpu) -> bool:
    """Alerts about a job, such as `oom_risk`, do not make its GPU unhealthy."""
    faults = (alert for alert in now.alerts if alert.category == "hardware" or alert.kind == Kind.NODE_SILENT)
    return not (now.is_stale or now.gpu.status or now.standing or any(faults))


def _fields(now: LatestGpu) -> Row:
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
        "anomaly_score": now.score.value if now.score else None,
        "anomaly_threshold": now.score.threshold if now.score else None,
        "anomaly_shares": now.score.shares if now.score else {},
        "failure_probability": now.forecast.probability if now.forecast else None,
        "failure_reasons": now.forecast.reasons if now.forecast else [],
    } | {name: readings[name] for name in _READINGS}
