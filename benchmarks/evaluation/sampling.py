"""At which sampling intervals each detector works, and how long it takes there, on simulated faults."""

from collections.abc import Iterator
from functools import partial
from statistics import median

import numpy as np

from benchmarks.evaluation.cases import Case, Label
from benchmarks.evaluation.contenders import GPUVIGIL, run
from benchmarks.evaluation.report import row
from benchmarks.evaluation.scoring import Result, score
from benchmarks.evaluation.workload_report import RunAll
from gpuvigil.models.core.diagnosis import duration
from gpuvigil.schemas.units import HOUR_S
from gpuvigil.simulator.faults import Fault, draw_fault
from gpuvigil.simulator.fleet import START, Fleet, node_name

INTERVALS_S = (5, 15, 30, 60, 300)
SCENARIOS = (
    "freezes",
    "cooling_failure",
    "poor_contact",
    "clock_lock",
    "noisy_power",
    "fan_hunts",
    "pcie_narrows",
    "memory_leak",
    "hang",
    "dead_rank",
    "slow_storage",
    "script_stops",
    "uneven_work",
    "memory_clock_sticks",
)
EACH = 4
ONSET_S, LASTS_S = 1.5 * HOUR_S, 4 * HOUR_S


def _results(seed: int, step_s: int) -> list[Result]:
    rng, zero = np.random.default_rng(seed), START.timestamp()
    drawn = [draw_fault(name, node, ONSET_S, rng) for node, name in enumerate(SCENARIOS * EACH)]
    faults = [Fault(each.scenario, each.node, each.gpus, each.start_s, LASTS_S, each.size) for each in drawn]
    labels = [
        Label(
            each.scenario, each.kind, node_name(each.node), frozenset(each.gpus), zero + each.start_s, zero + each.end_s
        )
        for each in faults
    ]
    records = Fleet(8 * len(faults), seed, faults, step_s).records(ONSET_S + LASTS_S)
    return score([run(Case("", "", lambda: (records, labels)), [GPUVIGIL])], GPUVIGIL).results


def report(seed: int, run_all: RunAll) -> Iterator[str]:
    by_interval = run_all([partial(_results, seed, step_s) for step_s in INTERVALS_S])
    yield "### By sampling interval\n"
    yield row("Kind", "Fault", *(f"{step_s} s" for step_s in INTERVALS_S))
    yield row(*["---"] * (len(INTERVALS_S) + 2))
    for name in SCENARIOS:
        own = [[each for each in results if each.label.row == name] for results in by_interval]
        yield row(f"`{own[0][0].label.kind}`", name.replace("_", " "), *map(_cell, own))
    yield ""


def _cell(results: list[Result]) -> str:
    delays = [each.delay_s for each in results if each.delay_s is not None]
    if not delays:
        return "Not found"
    return duration(median(delays)) + f", {len(delays)} of {len(results)}" * (len(delays) < len(results))
