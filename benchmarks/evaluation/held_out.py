"""Leave-one-repository-out: whether each tuned number would have been right for a repository that it had not seen.

For each repository in turn, the number is chosen on the other ones and scored on that one. The kinds hardly affect
each other, so one replay tries one candidate of every number at once.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median_low
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.evaluation import workload_scores, workloads
from benchmarks.evaluation.laid_over import FAULTS
from benchmarks.evaluation.report import row
from benchmarks.evaluation.workload_report import RunAll, rate
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.settings import DetectionSettings, Rule
from gpuvigil.schemas.kinds import Kind

# A false warning costs as much as this many missed faults.
FALSE_COST = 5
LEAK_EVIDENCE = "evidence"


class Number(NamedTuple):
    name: str
    candidates: tuple[float, ...]  # the default is in the middle


NUMBERS = {
    Kind.COOLING_DEGRADED: Number("sensitivity", (0.6, 0.8, 1, 1.25, 1.6)),
    Kind.SLOW_GPU: Number("slower_by_pct", (5, 9, 13, 17, 21)),
    Kind.GPU_LOST: Number("frozen_after_s", (15, 60, 120, 300, 600)),
    Kind.JOB_HUNG: Number("fire_after_s", (60, 180, 420, 700, 1000)),
    Kind.OOM_RISK: Number(LEAK_EVIDENCE, (3, 8, 14, 17, 20)),
}
CANDIDATES = 5

Tally = Counter[tuple[str, str, str]]  # by kind, repository and outcome


def _try_candidate(traces: Path, seed: int, number: int) -> Tally:
    values = {kind: (each.name, each.candidates[number]) for kind, each in NUMBERS.items()}
    rules = [Rule(kinds=[kind], **{name: value}) for kind, (name, value) in values.items() if name != LEAK_EVIDENCE]
    runs, registry, tally = workloads.runs(traces), Registry(DetectionSettings(rules=rules)), Tally()
    with patch("gpuvigil.models.detectors.node.oom_risk.CERTAIN", values[Kind.OOM_RISK][1]):
        for each in workload_scores.as_recorded(runs, registry):
            tally[each.kind, each.run.partition("/")[0], "false"] += each.is_false_warning
        for trial in workload_scores.with_faults(runs, seed, registry=registry):
            tally[
                FAULTS[trial.fault].kind, trial.run.partition("/")[0], "missed" if trial.delay_s is None else "found"
            ] += 1
    return tally


def report(traces: Path, seed: int, run_all: RunAll) -> Iterator[str]:
    tallies = run_all([partial(_try_candidate, traces, seed, number) for number in range(CANDIDATES)])
    runs = workloads.runs(traces)
    repositories, all_false = {run.repository for run in runs}, 0
    yield "### Leave one repository out\n"
    yield row("Number", "Candidates", "False, and missed, for each", "Chosen", "Held out: false", "Held out: found")
    yield row(*["---"] * 6)
    for kind, number in NUMBERS.items():

        def total(tally: Tally, outcome: str, among: set[str], kind: Kind = kind) -> int:
            return sum(tally[kind, repository, outcome] for repository in among)

        chosen, held_out = set(), Counter()
        for repository in repositories:
            others = repositories - {repository}
            costs = [FALSE_COST * total(each, "false", others) + total(each, "missed", others) for each in tallies]
            best = median_low(place for place, cost in enumerate(costs) if cost == min(costs))
            chosen.add(number.candidates[best])
            held_out.update({each: total(tallies[best], each, {repository}) for each in ("false", "found", "missed")})
        all_false += held_out["false"]
        yield row(
            f"`{kind}`: {number.name}",
            ", ".join(map(str, number.candidates)),
            ", ".join(
                f"{total(each, 'false', repositories)} + {total(each, 'missed', repositories)}" for each in tallies
            ),
            " or ".join(map(str, sorted(chosen))),
            str(held_out["false"]),
            f"{held_out['found']}/{held_out['found'] + held_out['missed']}",
        )
    false_rate = rate(all_false, sum(run.gpu_days for run in runs))
    yield f"\nHeld out, these kinds give {false_rate} false warnings per 1,000 GPU-days.\n"
