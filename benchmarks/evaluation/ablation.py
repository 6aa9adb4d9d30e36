"""Which signals help `anomaly`: `python -m benchmarks.evaluation.ablation`. It uses tuning seeds only.

Each signal in use is left out in turn, and each candidate is added in turn.
"""

import logging
import os
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np

from benchmarks.evaluation import injected, real, simulated
from benchmarks.evaluation.cases import Case
from benchmarks.evaluation.contenders import ANOMALY_ALONE, SETTINGS, Outcome, calls_of
from benchmarks.evaluation.report import THERMAL_CLOCK_AND_POWER
from benchmarks.evaluation.scoring import score
from gpuvigil.models.core.arrays import Floats, centred, mean, of_peers, only, otherwise
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.features.signals import SIGNALS, load_adjusted_signals
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.timeline import as_recording

RELEVANT = THERMAL_CLOCK_AND_POWER | {Kind.ANOMALY}
IN_USE = tuple(SIGNALS)
CANDIDATES = {
    "rates of change": ("temperature_rate", "power_rate"),
    "spectral energy": ("power_peak",),
    "Haar-wavelet energy": ("haar_fine", "haar_coarse"),
    "correlations": ("power~temperature_c", "power~sm_clock_mhz", "power~utilization_pct"),
}
VARIANTS = {
    "as shipped": IN_USE,
    **{f"without {name}": tuple(each for each in IN_USE if each != name) for name in IN_USE},
    **{f"with {name}": IN_USE + added for name, added in CANDIDATES.items()},
}


def _with_candidates(window: Window, baselines: Baselines) -> dict[str, Floats]:
    """Like the signals in use: against the job's other ranks, and scaled to the scatter of sound GPUs."""
    swing = otherwise(centred(window.series["power_w"]), 0) / baselines.power.ceiling[..., None]

    def energy(values: Floats) -> Floats:
        return np.log(np.sqrt(mean(values**2)) + 0.015) / 0.3

    def correlation(metric: str) -> Floats:
        other = centred(window.series[metric])
        return mean(swing * other) / np.sqrt(mean(swing**2) * mean(other**2)) / 0.4

    pairs, half = window.samples // 2 * 2, window.samples // 2
    raw = {
        "temperature_rate": window.slope["temperature_c"] * window.seconds / 1.5,
        "power_rate": window.slope["power_w"] * window.seconds / baselines.power.ceiling / 0.05,
        "power_peak": energy(np.abs(np.fft.rfft(swing)).max(-1, keepdims=True) * 2 / window.samples),
        "haar_fine": energy((swing[..., 0:pairs:2] - swing[..., 1:pairs:2]) / np.sqrt(2)),
        "haar_coarse": energy((mean(swing[..., :half]) - mean(swing[..., half:]))[..., None]),
        **{f"power~{metric}": correlation(metric) for metric in ("temperature_c", "sm_clock_mhz", "utilization_pct")},
    }
    steady = baselines.power.steady & baselines.power.loaded
    candidates = {
        name: only(steady, each - of_peers(window.same_job, only(steady, each))) for name, each in raw.items()
    }
    return load_adjusted_signals(window, baselines) | candidates


def _run(case: Case) -> dict[str, Outcome]:
    records, labels = case.load()
    registry = Registry(SETTINGS[ANOMALY_ALONE])
    node_stage, fleet_stages = NodeStage(registry=registry), {name: FleetStage(registry=registry) for name in VARIANTS}
    alerts = {name: [] for name in VARIANTS}
    log = (Logged(*each) for each in enumerate(as_recording(records, "ablation")))
    while batch := list(islice(log, 8192)):
        with patch("gpuvigil.models.node.evaluation.load_adjusted_signals", _with_candidates):
            summaries = node_stage.process(batch)
        for name, signals in VARIANTS.items():
            with patch.dict(SIGNALS, dict.fromkeys(signals, ("high", "low")), clear=True):
                alerts[name] += fleet_stages[name].process(summaries)
    return {name: Outcome(case.part, case.name, labels, 0, {ANOMALY_ALONE: calls_of(alerts[name])}) for name in alerts}


def main() -> None:
    traces = Path(os.environ["GPUVIGIL_TEST_DATA"], "traces")
    relevant = [name for name, each in injected.INJECTIONS.items() if each.kind in THERMAL_CLOCK_AND_POWER]
    cases = [
        *simulated.cases(first_seed=0)[:3],
        *(case for case in real.cases(traces) if case.part == "real"),
        *(case for case in injected.cases(traces, variants=1) if any(name in case.name for name in relevant)),
    ]
    with ProcessPoolExecutor(initializer=logging.disable) as pool:
        outcomes = list(pool.map(_run, cases))
    print("| Signals | Faults found | False alerts |\n| --- | --- | --- |")
    for name in VARIANTS:
        result = score([each[name] for each in outcomes], ANOMALY_ALONE)
        found = [each.delay_s is not None for each in result.results if each.label.kind in RELEVANT]
        print(f"| {name.replace('signal.', '')} | {sum(found)}/{len(found)} | {len(result.false_calls)} |")


if __name__ == "__main__":
    main()
