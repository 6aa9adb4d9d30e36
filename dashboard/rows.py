"""Records as rows of the store's tables."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from statistics import median
from typing import Any

from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.jobs import workload_of
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.surroundings import Steps

Row = dict[str, Any]

USED, IDLE, STARVED = USES = ("used", "idle", "starved")
ACTIVE_PCT = 2.0

# The columns that hold readings, and the features that they come from.
READINGS = {
    "utilization_pct": "utilization_pct.mean",
    "memory_used_bytes": "memory_used_bytes.mean",
    "memory_total_bytes": "memory_total_bytes.latest",
    "temperature_c": "temperature_c.mean",
    "expected_temperature_c": "temperature_c.expected",
    "power_w": "power_w.mean",
    "power_spread_w": "power_w.spread",
    "clock_mhz": "sm_clock_mhz.busy",
    "expected_clock_mhz": "sm_clock_mhz.expected",
    "fan_pct": "fan_pct.mean",
    "corrected_errors_per_s": "ecc_corrected_total.rate",
    "pcie_generation": "pcie_link_generation.latest",
    "pcie_width": "pcie_link_width.latest",
    "nvlinks_up": "nvlink_links_up.latest",
}


class NotFoundError(Exception):
    pass


def readings_of(summary: Summary, position: int) -> dict[str, float | None]:
    features = summary.features
    return {column: features[name][position] if name in features else None for column, name in READINGS.items()}


def window_rows(summary: Summary) -> Iterator[Row]:
    """A GPU that several jobs share has a row for each, with an equal share of its time."""
    owners = {job.id: job.user for job in summary.jobs or ()}
    where = {"cluster": summary.cluster, "node": summary.node, "time": summary.start.timestamp()}
    for position, gpu in enumerate(summary.gpus):
        readings = readings_of(summary, position)
        kinds = {finding.kind for finding in summary.findings if finding.subject.gpu == gpu.index}
        jobs = {workload_of(job): owners.get(job) or job.rpartition("/")[0] or None for job in gpu.jobs or ()}
        shared = {"gpu": gpu.index, "model": gpu.model, "use": _use(readings, kinds)} | readings
        for job, owner in jobs.items() or [(None, None)]:
            yield where | shared | {"job": job, "owner": owner, "seconds": summary.seconds / max(len(jobs), 1)}


def _use(readings: dict[str, float | None], kinds: Collection[str]) -> str:
    if (readings["utilization_pct"] or 0) < ACTIVE_PCT or Kind.JOB_HUNG in kinds:
        return IDLE
    return STARVED if Kind.INPUT_BOUND in kinds else USED


def departure_rows(summary: Summary) -> Iterator[Row]:
    """One for each signal of `anomaly` that is far from zero, which few are."""
    where = {"cluster": summary.cluster, "node": summary.node, "time": summary.start.timestamp()}
    for name, values in summary.features.items():
        if name.startswith("observed."):
            signal = name.removeprefix("observed.")
            expectations = summary.features.get(f"expected.{signal}", ())
            for gpu, observed, expected in zip(summary.gpus, values, expectations, strict=False):
                if observed is not None:
                    yield where | {"gpu": gpu.index, "signal": signal, "observed": observed, "expected": expected}


def step_rows(summary: Summary) -> Iterator[Row]:
    """One for each job on the node."""
    by_job: dict[str, list[Steps]] = defaultdict(list)
    for steps in summary.steps or ():
        by_job[workload_of(steps.job)].append(steps)
    for job, ranks in by_job.items():
        losses = [each.loss for each in ranks if each.loss is not None]
        computing = [each.step_s - each.collective_s for each in ranks if each.collective_s is not None]
        yield {
            "cluster": summary.cluster,
            "node": summary.node,
            "time": summary.start.timestamp(),
            "job": job,
            "step_s": median(each.step_s for each in ranks),
            "compute_s": max(computing, default=None),
            "samples_per_s": _total([each.samples_per_s for each in ranks]),
            "tokens_per_s": _total([each.tokens_per_s for each in ranks]),
            "loss": median(losses) if losses else None,
        }


def _total(values: Sequence[float | None]) -> float | None:
    return sum(filter(None, values)) or None


def alert_row(alert: Alert) -> Row:
    return {
        **alert.model_dump(
            mode="json", include={"id", "revision", "cluster", "kind", "category", "state", "resolution"}
        ),
        "started_at": alert.started_at.timestamp(),
        "time": alert.time.timestamp(),
        "subjects": [subject_key(each.node, each.gpu) for each in alert.subjects],
        "jobs": sorted(set(map(workload_of, alert.jobs))),
        "record": alert.encode().decode(),
    }


def subject_key(node: str, gpu: int | None) -> str:
    return f"{'' if gpu is None else gpu}/{node}"


def natural_sort_key(name: str) -> list[str]:
    """So that n2 comes before n10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", name)]
