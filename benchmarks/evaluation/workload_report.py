"""The results on other people's training runs, as Markdown."""

from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from scipy.stats import chi2

from benchmarks.evaluation import real, workload_scores, workloads
from benchmarks.evaluation.cases import Case
from benchmarks.evaluation.contenders import STATIC, run
from benchmarks.evaluation.laid_over import FAULTS
from benchmarks.evaluation.report import row
from benchmarks.evaluation.scoring import score
from gpuvigil.models.core.diagnosis import duration
from gpuvigil.schemas.kinds import Severity

SEEDS = 3

RunAll = Callable[[list[Callable[[], Any]]], list[Any]]


def rate(count: int, gpu_days: float) -> str:
    """Per 1,000 GPU-days, with the exact 95 % interval of a Poisson count."""
    low, high = chi2.ppf(0.025, 2 * count) / 2 if count else 0, chi2.ppf(0.975, 2 * count + 2) / 2
    return f"{1000 * count / gpu_days:.0f} ({1000 * low / gpu_days:.0f} to {1000 * high / gpu_days:.0f})"


def sound_runs(traces: Path) -> list[workloads.Run]:
    """With the ordinary H100 runs, which alone are dense enough to thin to 5 s."""
    dense = [workloads.Run(f"h100/{name}", real.read(traces, name), [], []) for name in real.ORDINARY_RUNS]
    return workloads.runs(traces) + dense


def _with_faults(traces: Path, seed: int) -> list[workload_scores.Trial]:
    return workload_scores.with_faults(workloads.runs(traces), seed)


def _when_thinned(traces: Path, seed: int) -> Any:
    return workload_scores.when_thinned(sound_runs(traces), seed)


def report(traces: Path, first_seed: int, run_all: RunAll) -> Iterator[str]:
    yield from _as_recorded(workloads.runs(traces))
    seeds = range(first_seed, first_seed + SEEDS)

    trials = [each for own in run_all([partial(_with_faults, traces, seed) for seed in seeds]) for each in own]
    yield "### Faults laid over those runs\n"
    yield row("Fault", "Found in time", "Median delay", "Repositories")
    yield row(*["---"] * 4)
    for name in FAULTS:
        own = [each for each in trials if each.fault == name]
        delays = [each.delay_s for each in own if each.delay_s is not None]
        found, repositories = (
            f"{len(delays)}/{len(own)} = {len(delays) / len(own):.2f}",
            {each.run.partition("/")[0] for each in own},
        )
        yield row(name, found, duration(median(delays)), str(len(repositories)))

    results = run_all([partial(_when_thinned, traces, seed) for seed in seeds])
    counts, raised = sum((each for each, _ in results), Counter()), [each for _, own in results for each in own]
    yield "\n### Healthy runs, thinned\n"
    yield row("One sample in", *(f"{step_s} s" for step_s in sorted(counts)))
    yield row(*["---"] * (len(counts) + 1))
    yield row("Replays", *(str(counts[step_s]) for step_s in sorted(counts)))
    warnings = [(step_s, each) for step_s, each in raised if each.is_false_warning]
    yield row("Warnings", *(str(sum(own == step_s for own, _ in warnings)) for step_s in sorted(counts)))
    yield ""
    yield from (f"- False: {each.kind} ({each.run}, every {step_s} s)" for step_s, each in warnings)


def _as_recorded(runs: list[workloads.Run]) -> Iterator[str]:
    raised, gpu_days = workload_scores.as_recorded(runs), sum(each.gpu_days for each in runs)
    faults, missed = sum(bool(each.faults) for each in runs), workload_scores.missed(runs, raised)
    false = sum(each.is_false_warning for each in raised)
    static = score(
        [run(Case("", each.name, lambda each=each: (each.records, each.faults)), [STATIC]) for each in runs], STATIC
    )
    static_false = sum(call.loud for _, call in static.false_calls)
    repositories = len({each.repository for each in runs})

    yield f"### Other people's workloads: {len(runs)} runs, {repositories} repositories, {gpu_days:.0f} GPU-days\n"
    yield row("", "gpuvigil", STATIC)
    yield row(*["---"] * 3)
    static_found = sum(each.delay_s is not None for each in static.results)
    yield row("Faults found", f"{faults - len(missed)}/{faults}", f"{static_found}/{faults}")
    yield row("False warnings and pages", str(false), str(static_false))
    yield row("Per 1,000 GPU-days, with the 95 % interval", rate(false, gpu_days), rate(static_false, gpu_days))
    yield row(
        "Tickets",
        str(sum(each.severity == Severity.INFO for each in raised)),
        str(len(static.false_calls) - static_false),
    )
    yield ""
    yield from (f"- Missed: {name}" for name in missed)
    for each in raised:
        if each.verdict != "true":
            what = "Ticket" if each.severity == Severity.INFO else f"{each.verdict.capitalize()} {each.severity}"
            yield f"- {what}: {each.kind} ({each.run})"
    yield ""
