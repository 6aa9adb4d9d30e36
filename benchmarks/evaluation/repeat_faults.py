"""Does a node's past say where the next faults fall? On InfiniteHBD's record of 400 servers over 348 days.

The hazard is fitted on the first half by maximum likelihood, and judged on the second.
"""

import gzip
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from gpuvigil.models.online.hazard import Hazard

NODES = 400  # the file names only those that had a fault
TOP = NODES // 20
RESAMPLES = 2000


class Faults(NamedTuple):
    days: np.ndarray
    nodes: np.ndarray

    @property
    def midpoint(self) -> int:
        return int(self.days.max() / 2)


def read(traces: Path) -> Faults:
    events = json.loads(gzip.decompress((traces / "other/infinitehbd-faults.json.gz").read_bytes()))
    starts = [event for event in events if event["event_type"] == "fault_start"]
    _, nodes = np.unique([event["node_id"] for event in starts], return_inverse=True)
    return Faults(np.array([event["event_time"] for event in starts]), nodes)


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
    return Hazard(*np.exp(best.x[1:]).tolist())


def _caught(faults: Faults, weigh: Callable[[float], float], *, daily: bool) -> np.ndarray:
    """For each fault of the second half, the chance that its node was among the top ones. Ties are drawn by lot."""
    chances = []
    for day, node in zip(*faults, strict=True):
        if day >= faults.midpoint:
            now = int(day) if daily else faults.midpoint
            past = faults.days < now
            scores = np.bincount(faults.nodes[past], [weigh(now - each) for each in faults.days[past]], NODES)
            above, level = (scores > scores[node]).sum(), (scores == scores[node]).sum()
            chances.append(np.clip((TOP - above) / level, 0, 1))
    return np.array(chances)


def _share(faults: Faults, caught: np.ndarray) -> str:
    """With a 95 % range from resampling nodes, since one node's faults are not independent."""
    nodes = faults.nodes[faults.days >= faults.midpoint]
    hits, totals = np.bincount(nodes, caught, NODES), np.bincount(nodes, minlength=NODES)
    picks = np.random.default_rng(0).integers(NODES, size=(RESAMPLES, NODES))
    low, high = 100 * np.quantile(hits[picks].sum(-1) / totals[picks].sum(-1), [0.025, 0.975])
    return f"{100 * caught.mean():.1f} % ({low:.0f} to {high:.0f})"


def report(traces: Path) -> Iterator[str]:
    faults = read(traces)
    hazard, later = fit(faults), int((faults.days >= faults.midpoint).sum())
    yield f"### Repeat faults: fitted on {len(faults.days) - later} real faults, judged on the {later} that follow\n"
    yield f"| Share of faults on the top {TOP} of {NODES} nodes | Fitted hazard | Count of past faults | Chance |"
    yield "| --- | --- | --- | --- |"
    for name, daily in (("Ranked each midnight", True), ("Ranked once, at the midpoint", False)):
        shares = (_share(faults, _caught(faults, weigh, daily=daily)) for weigh in (hazard.added_by, lambda _: 1))
        yield f"| {name} | {' | '.join(shares)} | {100 * TOP / NODES:.0f} % |"
    yield ""
    yield (
        f"A fault adds {hazard.lasting:.2f} times the base rate for good, and {hazard.recent:.1f} times more that "
        f"fades with a time constant of {hazard.fades_in_days:.2f} days.\n"
    )
