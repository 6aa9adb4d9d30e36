"""Does a node's past say where the next faults fall? On InfiniteHBD's record of 400 servers over 348 days.

The hazard is fitted on the first half by maximum likelihood. The predictor starts from it, and runs through the
whole record in time order. Both are judged on the second half.
"""

import gzip
import json
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from benchmarks.evaluation.calibration import calibration, log_loss
from benchmarks.evaluation.report import row
from gpuvigil.models.forecast.hazard import HORIZON_S, Hazard
from gpuvigil.models.forecast.predictor import Holding, Predictor
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.telemetry import Gpu
from gpuvigil.schemas.units import DAY_S

NODES = 400  # the file names only those that had a fault
TOP = NODES // 20
RESAMPLES = 2000
START_S = 20_000 * DAY_S  # any midnight: the record counts days
STEPS_PER_DAY = 4
HORIZON_DAYS = round(HORIZON_S / DAY_S)


class Faults(NamedTuple):
    days: np.ndarray
    nodes: np.ndarray
    ends: np.ndarray

    @property
    def midpoint(self) -> int:
        return int(self.days.max() / 2)


def read(traces: Path) -> Faults:
    events = json.loads(gzip.decompress((traces / "other/infinitehbd-faults.json.gz").read_bytes()))
    starts = [event for event in events if event["event_type"] == "fault_start"]
    _, nodes = np.unique([event["node_id"] for event in starts], return_inverse=True)
    ends = defaultdict(deque)
    for event in events:
        if event["event_type"] == "fault_end":
            ends[_identity(event)].append(event["event_time"])
    days = np.array([event["event_time"] for event in starts])
    return Faults(days, nodes, np.array([ends[_identity(event)].popleft() for event in starts]))


def _identity(event: dict) -> tuple[str, ...]:
    return event["node_id"], *event["fault_type"].values()


def fit(faults: Faults) -> Hazard:
    """Every node is at risk throughout, and is censored at the midpoint."""
    end = faults.midpoint
    days, nodes = faults.days[faults.days < end], faults.nodes[faults.days < end]
    ages = days[:, None] - days
    earlier = (nodes[:, None] == nodes) & (ages > 0)

    def loss(logarithms: np.ndarray) -> float:
        base, lasting, recent, fades_in = np.exp(logarithms)
        at_faults = 1 + (earlier * (lasting + recent * np.exp(-np.abs(ages) / fades_in))).sum(-1)
        exposure = NODES * end + (lasting * (end - days) - recent * fades_in * np.expm1((days - end) / fades_in)).sum()
        return base * exposure - np.log(base * at_faults).sum()

    best = minimize(loss, np.log([0.003, 0.5, 5, 5]), method="Nelder-Mead", options={"maxiter": 5000})
    return Hazard(*np.exp(best.x).tolist())


def forecast(faults: Faults, days: int) -> tuple[np.ndarray, Predictor]:
    """Each midnight's probabilities, by day and node. The record has no GPUs, so each server stands for one."""
    predictor, midnights = Predictor(), []
    summaries = [_summary(str(node)) for node in range(NODES)]
    steps = {step / STEPS_PER_DAY for step in range(days * STEPS_PER_DAY)}
    for day in sorted({*steps, *(each for each in (*faults.days, *faults.ends) if each < days)}):
        now = START_S + day * DAY_S
        if day in steps:
            predictor.roster.observe(summaries, now)
        # A forecast at the very time of a fault must not know of it.
        holding = ((faults.days < day) if day in steps else (faults.days <= day)) & (day <= faults.ends)
        predictor.observe_faults(now, [Holding(f"{node}/0", "fault") for node in faults.nodes[holding]])
        if day in steps:
            probabilities = predictor.forecast(now, {}).probabilities
            midnights += [probabilities] * (day % 1 == 0)
    return np.array(midnights), predictor


def _summary(node: str) -> Summary:
    return Summary.model_construct(node=node, gpus=[Gpu(index=0)], seconds=DAY_S / STEPS_PER_DAY, features={})


def by_formula(faults: Faults, days: int, weigh: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Each midnight's sum, by day and node, of the weights of past faults by their age in days."""
    ages = np.arange(days)[:, None] - faults.days
    return np.array([np.bincount(faults.nodes[own > 0], weigh(own[own > 0]), NODES) for own in ages])


def caught(faults: Faults, scores: np.ndarray, judged: np.ndarray) -> np.ndarray:
    """For each judged fault, the chance that its node was among the top ones that day. Ties are drawn by lot."""
    of_the_day = scores[faults.days[judged].astype(int)]
    own = of_the_day[np.arange(len(of_the_day)), faults.nodes[judged], None]
    return np.clip((TOP - (of_the_day > own).sum(-1)) / (of_the_day == own).sum(-1), 0, 1)


def followed(faults: Faults, days: int) -> np.ndarray:
    """By midnight and node, whether a fault began within the horizon."""
    ahead = faults.days - np.arange(days)[:, None]
    return np.array([np.isin(range(NODES), faults.nodes[(own > 0) & (own <= HORIZON_DAYS)]) for own in ahead])


def _share(nodes: np.ndarray, caught: np.ndarray) -> str:
    """With a 95 % range from resampling nodes, since one node's faults are not independent."""
    hits, totals = np.bincount(nodes, caught, NODES), np.bincount(nodes, minlength=NODES)
    picks = np.random.default_rng(0).integers(NODES, size=(RESAMPLES, NODES))
    low, high = 100 * np.quantile(hits[picks].sum(-1) / totals[picks].sum(-1), [0.025, 0.975])
    return f"{100 * caught.mean():.1f} % ({low:.1f} to {high:.1f})"


def report(traces: Path) -> Iterator[str]:
    faults = read(traces)
    hazard, later, days = fit(faults), faults.days >= faults.midpoint, int(faults.days.max()) + 1
    learned, predictor = forecast(faults, days)
    repeats = by_formula(faults, days, lambda age: hazard.added_within_horizon(age * DAY_S))
    expected = -np.expm1(-hazard.per_day * HORIZON_DAYS - repeats)
    scores = {
        "The predictor": learned,
        "The hazard alone": expected,
        "Count of past faults": by_formula(faults, days, np.ones_like),
    }
    hits, nodes = {name: caught(faults, each, later) for name, each in scores.items()}, faults.nodes[later]
    yield f"### Real, InfiniteHBD: in time order, judged on the last {later.sum()} of {len(later)} faults\n"
    yield row("Ranked each midnight by", f"Share of faults on the top {TOP} of {NODES} nodes")
    yield row("---", "---")
    yield from (row(name, _share(nodes, each)) for name, each in hits.items())
    yield row("The predictor less the hazard", _share(nodes, hits["The predictor"] - hits["The hazard alone"]))
    yield ""

    judged = slice(faults.midpoint, days - HORIZON_DAYS)
    outcomes = followed(faults, days)[judged]
    yield from calibration(learned[judged], outcomes)
    ours, alone, flat = (log_loss(each, outcomes) for each in (learned[judged], expected[judged], outcomes.mean()))
    yield f"Log loss: {ours:.4f}, against {alone:.4f} for the hazard and {flat:.4f} for the base rate in hindsight."
    ages = faults.days[:, None] - faults.days
    unheralded = ~((faults.nodes[:, None] == faults.nodes) & (ages > 0) & (ages <= 7)).any(-1)
    record = predictor.scorecard.track_record()
    yield f"{100 * unheralded[later].mean():.0f} % of those faults had none before them on their node within a week."
    yield f"The predictor gave {record.warnings} warnings, and has {'' if record.alerting else 'not '}earned alerts."
    yield (
        f"The hazard, fitted on the first half: a fault adds {hazard.lasting:.2f} times the base rate for good, and "
        f"{hazard.recent:.1f} times more that fades with a time constant of {hazard.fades_in_days:.2f} days.\n"
    )
