import argparse
import logging
import os
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import call
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from benchmarks.evaluation import (
    eight_nodes,
    fleet_cost,
    fleet_report,
    held_out,
    injected,
    large_fleets,
    precursors,
    real,
    real_signs,
    repeat_faults,
    sampling,
    simulated,
    titan,
    unnamed,
    workload_report,
)
from benchmarks.evaluation.contenders import ANOMALY_ALONE, EVERYONE, GPUVIGIL, run
from benchmarks.evaluation.report import report

PARTS = ("workloads", "held-out", "real", "injected", "unnamed", "simulated", "sampling", "fleet", "risk", "cost")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make evaluate", description="Measures detection against two baselines.")
    parser.add_argument("--part", action="append", choices=PARTS, help="only this part; may be repeated")
    parser.add_argument(
        "--seed", type=int, default=simulated.HELD_OUT_SEED, help="tune only on seeds below the default"
    )
    parser.add_argument("--no-baselines", action="store_true", help="gpuvigil alone, in half the time")
    arguments = parser.parse_args()
    parts = arguments.part or PARTS

    folder = os.environ.get("GPUVIGIL_TEST_DATA")
    traces = Path(folder, "traces") if folder else None
    if traces and not traces.is_dir():
        sys.exit(f"{traces} is no folder. CONTRIBUTING.md says what GPUVIGIL_TEST_DATA should hold.")
    if not traces and set(parts) - {"simulated", "sampling", "cost"}:
        print("Skipping what needs real data: set GPUVIGIL_TEST_DATA (see CONTRIBUTING.md).", file=sys.stderr)

    if "workloads" in parts and traces:
        _show(workload_report.report(traces, arguments.seed, _run_all))
    if "held-out" in parts and traces:
        _show(held_out.report(traces, arguments.seed, _run_all))
    cases = simulated.cases(arguments.seed) if "simulated" in parts else []
    if traces:
        cases += real.cases(traces) * ("real" in parts) + injected.cases(traces) * ("injected" in parts)
    contenders = (GPUVIGIL, ANOMALY_ALONE) if arguments.no_baselines else EVERYONE
    outcomes = _run_all([partial(run, case, contenders) for case in cases])
    for part in sorted(
        {outcome.part for outcome in outcomes}, key=lambda part: (PARTS.index(part.split(",")[0]), part)
    ):
        _show(report(part, [outcome for outcome in outcomes if outcome.part == part], contenders))
    if "unnamed" in parts and traces:
        _show(unnamed.report(traces, arguments.seed, _run_all, with_ablation=not arguments.no_baselines))
    if "sampling" in parts:
        _show(sampling.report(arguments.seed, _run_all))
    if "fleet" in parts:
        _show(
            fleet_report.report(
                _run_all(large_fleets.trials(arguments.seed) + eight_nodes.trials(traces, arguments.seed))
            )
        )
    if "risk" in parts:
        if traces:
            _show(repeat_faults.report(traces))
            _show(titan.report(traces, arguments.seed))
            _show(real_signs.report(traces))
        _show(precursors.report(_run_all(precursors.trials(arguments.seed))))
    if "cost" in parts:
        _show(fleet_cost.report())


def _run_all(trials: list[Callable[[], Any]]) -> list[Any]:
    console = Console(stderr=True)
    with ProcessPoolExecutor(initializer=logging.disable) as pool:
        return list(
            track(pool.map(call, trials), "Evaluating", len(trials), console=console, disable=not console.is_terminal)
        )


def _show(lines: Iterable[str]) -> None:
    print(*lines, sep="\n", flush=True)


if __name__ == "__main__":
    main()
