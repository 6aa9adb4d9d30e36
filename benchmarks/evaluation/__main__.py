import argparse
import logging
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import track

from benchmarks.evaluation import injected, real, simulated
from benchmarks.evaluation.contenders import ANOMALY_ALONE, EVERYONE, GPUVIGIL, run
from benchmarks.evaluation.report import report

PARTS = ("real", "injected", "simulated")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make evaluate", description="Measures detection against two baselines.")
    parser.add_argument("--part", action="append", choices=PARTS, help="only this part; may be repeated")
    parser.add_argument(
        "--seed", type=int, default=simulated.HELD_OUT_SEED, help="tune only on seeds below the default"
    )
    parser.add_argument("--no-baselines", action="store_true", help="gpuvigil alone, in half the time")
    arguments = parser.parse_args()
    parts = arguments.part or PARTS

    cases = simulated.cases(arguments.seed) if "simulated" in parts else []
    if folder := os.environ.get("GPUVIGIL_TEST_DATA"):
        traces = Path(folder, "traces")
        if not traces.is_dir():
            sys.exit(f"{traces} is no folder. CONTRIBUTING.md says what GPUVIGIL_TEST_DATA should hold.")
        cases += real.cases(traces) * ("real" in parts) + injected.cases(traces) * ("injected" in parts)
    elif set(parts) - {"simulated"}:
        print("Skipping the real and injected parts: set GPUVIGIL_TEST_DATA (see CONTRIBUTING.md).", file=sys.stderr)

    contenders = (GPUVIGIL, ANOMALY_ALONE) if arguments.no_baselines else EVERYONE
    with ProcessPoolExecutor(initializer=logging.disable) as pool:
        running = pool.map(partial(run, contenders=contenders), cases)
        console = Console(stderr=True)
        outcomes = list(track(running, "Evaluating", len(cases), console=console, disable=not console.is_terminal))
    for part in sorted(
        {outcome.part for outcome in outcomes}, key=lambda part: (PARTS.index(part.split(",")[0]), part)
    ):
        print(*report(part, [outcome for outcome in outcomes if outcome.part == part], contenders), sep="\n")


if __name__ == "__main__":
    main()
