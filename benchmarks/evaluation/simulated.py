"""Simulated fleets, at three sampling rates, with every fault and every harmless disturbance."""

from collections.abc import Iterator
from functools import partial
from itertools import cycle

import numpy as np

from benchmarks.evaluation.cases import Case, Label
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.units import HOUR_S
from gpuvigil.simulator.faults import Fault, draw_fault
from gpuvigil.simulator.fleet import START, Fleet, node_name
from gpuvigil.simulator.scenarios import SCENARIOS

# Seeds below this are for tuning. docs/results.md names what was changed in answer to those from here up.
HELD_OUT_SEED = 1000

NODES = 24
# Seconds between samples, hours, and how many such fleets.
FLEETS = ((1, 5, 2), (10, 24, 2), (30, 48, 2))
# Between one fault's end and the next one's start on a node, so that each alert has one possible cause.
APART_S = 4 * HOUR_S
# A reboot should raise nothing but this.
_DISTURBING = (None, Kind.NODE_SILENT)


def plan(seed: int, seconds: float) -> list[Fault]:
    """Each scenario that fits comes in turn. A third of the nodes have no fault, only disturbances."""
    rng = np.random.default_rng([seed, 2])
    fitting = [name for name, each in SCENARIOS.items() if each.lasts_s[1] + 1.5 * HOUR_S <= seconds]
    fitting = [name for name in fitting if not SCENARIOS[name].needs_gang]
    faults = [name for name in rng.permutation(fitting).tolist() if SCENARIOS[name].kind not in _DISTURBING]
    disturbances = cycle(name for name in fitting if SCENARIOS[name].kind in _DISTURBING)
    planned, free_from = [], [0.0] * NODES

    def place(name: str, node: int) -> bool:
        scenario = SCENARIOS[name]
        earliest, latest = free_from[node] + HOUR_S, seconds - scenario.lasts_s[1] - 0.5 * HOUR_S
        if earliest > latest or (scenario.from_the_start and free_from[node]):
            return False
        planned.append(draw_fault(name, node, rng.uniform(earliest, min(latest, earliest + seconds / 3)), rng))
        free_from[node] = planned[-1].end_s + APART_S
        return True

    for name in faults:
        place(name, min(range(2 * NODES // 3), key=free_from.__getitem__))
    for node in range(NODES):
        place(next(disturbances), node)
    return planned


def load(seed: int, step_s: int, hours: int) -> tuple[Iterator[Telemetry], list[Label]]:
    faults, zero = plan(seed, hours * HOUR_S), START.timestamp()
    labels = [
        Label(
            fault.kind,
            fault.kind,
            node_name(fault.node),
            frozenset(fault.gpus),
            zero + fault.start_s,
            zero + fault.end_s,
        )
        for fault in faults
        if fault.kind
    ]
    return Fleet(8 * NODES, seed, faults, step_s).records(hours * HOUR_S), labels


def cases(first_seed: int) -> list[Case]:
    shapes = [(step_s, hours) for step_s, hours, count in FLEETS for _ in range(count)]
    return [
        Case("simulated", f"seed {seed}, every {step_s} s", partial(load, seed, step_s, hours))
        for seed, (step_s, hours) in enumerate(shapes, first_seed)
    ]
