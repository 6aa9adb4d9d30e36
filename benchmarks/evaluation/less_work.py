"""`throughput_drop` from readings alone: what it finds in real runs, and what their own step logs say of it."""

import csv
import gzip
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np

from benchmarks.evaluation import workloads
from benchmarks.evaluation.ablation import OF_JOBS, SHIPPED, replay_variants
from benchmarks.evaluation.laid_over import WORKING_PCT, Fault, Onset, Series, has_other_ranks, lay_over, series_of
from benchmarks.evaluation.report import row
from benchmarks.evaluation.workload_report import SEEDS, RunAll
from benchmarks.evaluation.workloads import SET_ASIDE, Run
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.units import DAY_S, MINUTE_S

WORK_LEFT = 0.75
LEAD_S, LONGEST_LEAD_S = 45 * MINUTE_S, 270 * MINUTE_S
RUNS_PER_REPOSITORY = 8
# A run is steady if no part of this many is further than this from their median.
PARTS, STEADY_WITHIN = 5, 0.1
# A log contradicts a ticket if it kept this share of its pace. One with fewer entries than these says nothing.
KEPT_PACE, FEWEST_ENTRIES = 0.9, 5


def _slow(onset: Onset, gpus: list[int], *, waits_busily: bool = False) -> list[int]:
    """Power falls with the work, apart from the quarter that a GPU draws anyway."""
    power = 0.25 + 0.75 * WORK_LEFT
    for gpu in gpus:
        for metric in ("memory_utilization_pct", *["utilization_pct"] * (not waits_busily)):
            onset.after[metric][:, gpu] = np.round(WORK_LEFT * onset.after[metric][:, gpu])
        onset.after["power_w"][:, gpu] *= power
        onset.settle(gpu, power)
    return gpus


def _ranks(onset: Onset) -> list[int]:
    gpus = range(onset.after["power_w"].shape[1])
    return [gpu for gpu in gpus if onset.usual("utilization_pct", gpu) >= WORKING_PCT]


def _is_steady(series: Series, gpu: int) -> bool:
    for metric in ("utilization_pct", "power_w"):
        means = [np.nanmean(part) for part in np.array_split(series[metric][:, gpu], PARTS) if len(part)]
        if not np.abs(np.array(means) / np.median(means) - 1).max() <= STEADY_WITHIN:
            return False
    return True


def _fault(effect, fits=lambda after, gpu: True) -> Fault:
    def is_steady_and_fits(after: Series, gpu: int) -> bool:
        return _is_steady(after, gpu) and fits(after, gpu)

    return Fault(Kind.THROUGHPUT_DROP, (25, 25), effect, ("power_w",), is_steady_and_fits, LEAD_S, _is_steady)


FAULTS = {
    "On a job's only GPU": _fault(
        lambda onset: _slow(onset, [onset.gpu]), lambda after, gpu: not has_other_ranks(after, gpu)
    ),
    "On all ranks": _fault(lambda onset: _slow(onset, _ranks(onset)), has_other_ranks),
    "On all ranks, which stay as busy": _fault(
        lambda onset: _slow(onset, _ranks(onset), waits_busily=True), has_other_ranks
    ),
}


class Trial(NamedTuple):
    variant: str
    fault: str
    run: str
    delay_s: float | None
    tickets: int


class Ticket(NamedTuple):
    variant: str
    run: str
    summary: str
    pace: float | None  # of the run's step log meanwhile, as a share of that before


def all_runs(traces: Path) -> list[Run]:
    return workloads.runs(traces) + workloads.more_runs(traces)


def trials(runs: Sequence[Run], fault: str, seed: int, variants: Sequence[str]) -> list[Trial]:
    laid, used = [], Counter()
    for run in runs:
        if used[run.repository] < RUNS_PER_REPOSITORY and (faulty := lay_over(run, fault, seed, FAULTS)):
            used[run.repository] += 1
            records, label = faulty
            laid.append((run, [r for r in records if r.time.timestamp() > label.start - LONGEST_LEAD_S], label))
    found = []
    for variant, by_run in replay_variants([records for _, records, _ in laid], variants).items():
        for (run, _, label), alerts in zip(laid, by_run, strict=True):
            told = [
                alert
                for alert in _drops(alerts)
                if alert.time.timestamp() >= label.start and label.gpus & {subject.gpu for subject in alert.subjects}
            ]
            delays = [alert.time.timestamp() - label.start for alert in told if alert.time.timestamp() <= label.end]
            found.append(Trial(variant, fault, run.name, min(delays, default=None), len({alert.id for alert in told})))
    return found


def _drops(alerts: Sequence[Alert]) -> list[Alert]:
    return [alert for alert in alerts if alert.kind == Kind.THROUGHPUT_DROP and alert.state == "firing"]


@cache
def step_logs(traces: Path) -> dict[str, dict[float, int]]:
    """By run, the entries that it logged in each minute."""
    logs = defaultdict(dict)
    with gzip.open(traces / "more-workloads/steps.csv.gz", "rt", encoding="utf-8") as file:
        for line in csv.DictReader(file):
            minute = datetime.fromisoformat(line["minute"]).timestamp()
            logs[line["file"].removesuffix(".csv.gz")][minute] = int(line["logged"])
    return dict(logs)


def _pace(log: dict[float, int], alert: Alert) -> float | None:
    onset, told = alert.started_at.timestamp(), alert.time.timestamp()
    start = max(onset - LONGEST_LEAD_S, min(log, default=onset))
    before, during = (
        sum(count for minute, count in log.items() if since <= minute < until)
        for since, until in ((start, onset), (onset, told))
    )
    expected = before * (told - onset) / (onset - start) if before else 0
    return during / expected if expected >= FEWEST_ENTRIES else None


def tickets(traces: Path, runs: Sequence[Run], alerts: dict[str, list[list[Alert]]]) -> list[Ticket]:
    """`alerts` are those of the runs as they were recorded, by variant."""
    return [
        Ticket(variant, run.name, alert.summary, _pace(step_logs(traces).get(run.name, {}), alert))
        for variant, by_run in alerts.items()
        for run, own in zip(runs, by_run, strict=True)
        for alert in {alert.id: alert for alert in reversed(_drops(own))}.values()
    ]


def busy_gpu_days(run: Run) -> float:
    series = series_of(run.records)["utilization_pct"]
    interval_s = np.median(np.diff([record.time.timestamp() for record in run.records]))
    return float((series >= WORKING_PCT).sum() * interval_s / DAY_S)


def _trials(traces: Path, fault: str, seed: int, variants: Sequence[str]) -> list[Trial]:
    return [trial for own in range(seed, seed + SEEDS) for trial in trials(all_runs(traces), fault, own, variants)]


def _as_recorded(traces: Path, variants: Sequence[str]) -> tuple[list[Ticket], dict[str, float]]:
    runs = all_runs(traces)
    found = tickets(traces, runs, replay_variants([run.records for run in runs], variants))
    return found, {run.name: busy_gpu_days(run) for run in runs}


def _is_set_aside(run: str) -> bool:
    return run.partition("/")[0] in SET_ASIDE


def _found(own: Sequence[Trial]) -> str:
    found = sum(trial.delay_s is not None for trial in own)
    return f"{found}/{len(own)} = {found / len(own):.2f}" if own else "none fits"


def _contradicted(own: Sequence[Ticket]) -> int:
    return sum(ticket.pace is not None and ticket.pace >= KEPT_PACE for ticket in own)


def report(traces: Path, seed: int, run_all: RunAll, *, with_ablation: bool) -> Iterator[str]:
    variants = list(OF_JOBS) if with_ablation else [SHIPPED]
    (raised, days), *by_fault = run_all(
        [partial(_as_recorded, traces, variants), *(partial(_trials, traces, name, seed, variants) for name in FAULTS)]
    )
    laid = [trial for own in by_fault for trial in own]
    shipped = [ticket for ticket in raised if ticket.variant == SHIPPED]

    yield "### Real: the runs as they were recorded\n"
    yield row("Runs", "Busy GPU-days", "Tickets", "With a step log: busy GPU-days", "Tickets", "Contradicted")
    yield row(*["---"] * 6)
    for title, is_set_aside in (("Set aside", True), ("Used for tuning", False)):
        own_days = {name: value for name, value in days.items() if _is_set_aside(name) == is_set_aside}
        own = [ticket for ticket in shipped if ticket.run in own_days]
        logged_days = sum(value for name, value in own_days.items() if name in step_logs(traces))
        logged = [ticket for ticket in own if ticket.run in step_logs(traces)]
        counts = f"{sum(own_days.values()):.0f}", len(own), f"{logged_days:.0f}", len(logged), _contradicted(logged)
        yield row(title, *map(str, counts))
    yield ""
    for ticket in shipped:
        log = "No step log tells" if ticket.pace is None else f"Its log kept {100 * ticket.pace:.0f} % of its pace"
        yield f"- {ticket.run}: {ticket.summary.partition(', which costs')[0]}. {log}."

    yield "\n### Injected: a quarter less work\n"
    yield row("Laid", "Told in runs set aside", "In runs used for tuning", "Median delay", "More than one ticket")
    yield row(*["---"] * 5)
    for name in (*FAULTS, "**All**"):
        own = [trial for trial in laid if trial.variant == SHIPPED and (trial.fault == name or name not in FAULTS)]
        delays = [trial.delay_s for trial in own if trial.delay_s is not None]
        halves = (_found([trial for trial in own if _is_set_aside(trial.run) == half]) for half in (True, False))
        delay = f"{median(delays) / MINUTE_S:.0f} min" if delays else ""
        yield row(name, *halves, delay, str(sum(trial.tickets > 1 for trial in own)))

    if with_ablation:
        yield "\n### What the trees add\n"
        yield row("Model of a job's past", "Injected drops told", "Tickets on the runs as recorded", "Contradicted")
        yield row(*["---"] * 4)
        for variant in variants:
            own = [ticket for ticket in raised if ticket.variant == variant]
            told = _found([trial for trial in laid if trial.variant == variant])
            yield row(variant, told, str(len(own)), str(_contradicted(own)))
