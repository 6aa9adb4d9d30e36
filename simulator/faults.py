"""What can go wrong. A fault changes a GPU's condition, and the physics works out the readings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from gpuvigil.schemas.kinds import Kind
from gpuvigil.simulator.hardware import GPUS_PER_NODE
from gpuvigil.simulator.workloads import HOUR, MINUTE, Span


class Condition:
    """How each GPU departs from a sound one, for one step."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.resistance, self.clock_cap = np.ones((2, *shape))
        self.leaked = np.zeros(shape)  # the share of its free memory
        self.lost = np.zeros(shape, dtype=bool)
        self.xids: list[tuple[int, int, int]] = []


class Moment(NamedTuple):
    """One step of one fault."""

    at: tuple[int, list[int]]  # the node and its GPUs, as an index
    size: float  # from 0, mild, to 1, severe
    age_s: float
    progress: float
    is_first: bool


def _log_xids(condition: Condition, now: Moment, *codes: int) -> None:
    node, gpus = now.at
    if now.is_first:
        condition.xids += [(node, gpu, code) for gpu in gpus for code in codes]


def _cooling_failure(condition: Condition, now: Moment) -> None:
    condition.resistance[now.at] = 1 + (2.5 + now.size) * min(now.age_s / 30, 1)


def _clock_lock(condition: Condition, now: Moment) -> None:
    condition.clock_cap[now.at] = 0.76 - 0.2 * now.size


def _falls_off_the_bus(condition: Condition, now: Moment) -> None:
    _log_xids(condition, now, 79)
    condition.lost[now.at] = True


def _uncorrectable_error(condition: Condition, now: Moment) -> None:
    _log_xids(condition, now, 48, 63, 45)


def _bad_address(condition: Condition, now: Moment) -> None:
    _log_xids(condition, now, 31, 43)


def _memory_leak(condition: Condition, now: Moment) -> None:
    condition.leaked[now.at] = now.progress


class Scenario(NamedTuple):
    kind: Kind  # the alert that it should raise
    effect: Callable[[Condition, Moment], None]
    shows_within_s: float
    lasts_s: Span


SCENARIOS = {
    "falls_off_the_bus": Scenario(Kind.GPU_LOST, _falls_off_the_bus, 1, (20 * MINUTE, 2 * HOUR)),
    "uncorrectable_error": Scenario(Kind.XID, _uncorrectable_error, 1, (MINUTE, MINUTE)),
    "clock_lock": Scenario(Kind.SLOW_GPU, _clock_lock, 3 * MINUTE, (30 * MINUTE, 2 * HOUR)),
    "cooling_failure": Scenario(Kind.OVERHEATING, _cooling_failure, 4 * MINUTE, (30 * MINUTE, 2 * HOUR)),
    "memory_leak": Scenario(Kind.OOM_RISK, _memory_leak, 6 * MINUTE, (25 * MINUTE, 55 * MINUTE)),
    "bad_address": Scenario(Kind.APP_FAULT, _bad_address, 1, (MINUTE, MINUTE)),
}


@dataclass(frozen=True)
class Fault:
    """Times are seconds from the start of the simulation."""

    scenario: str
    node: int
    gpus: list[int] = field(default_factory=lambda: [0])
    start_s: float = 0.0
    seconds: float = HOUR
    size: float = 0.5

    @property
    def kind(self) -> Kind:
        return SCENARIOS[self.scenario].kind

    @property
    def end_s(self) -> float:
        return self.start_s + self.seconds

    @property
    def training_span(self) -> Span:
        """Load on both sides: first to learn from, then to show the recovery."""
        return self.start_s - 30 * MINUTE, self.end_s + 30 * MINUTE

    def apply(self, condition: Condition, now_s: float, step_s: float) -> None:
        age_s = now_s - self.start_s
        if 0 <= age_s < max(self.seconds, step_s):
            moment = Moment((self.node, self.gpus), self.size, age_s, age_s / self.seconds, age_s < step_s)
            SCENARIOS[self.scenario].effect(condition, moment)


def a_few_faults(gpus: int, seconds: float, seed: int) -> list[Fault]:
    """At most one a node, and only those that can show in the time that there is."""
    rng = np.random.default_rng([seed, 1])
    nodes = -(-gpus // GPUS_PER_NODE)
    fitting = [name for name, scenario in SCENARIOS.items() if scenario.shows_within_s <= 0.6 * seconds]
    faulty = rng.permutation(nodes)[: max(min(-(-nodes * 3 // 4), len(fitting)), nodes // 50) if fitting else 0]
    names = rng.permutation(fitting).tolist()
    faults = []
    for number, node in enumerate(faulty.tolist()):
        name = names[number % len(names)]
        gpu = int(rng.integers(min(GPUS_PER_NODE, gpus - node * GPUS_PER_NODE)))
        # However long the run, there is something to see in its first minutes.
        horizon_s = min(seconds, max(10 * MINUTE * (number + 1), SCENARIOS[name].shows_within_s / 0.6))
        start_s = round(rng.uniform(0.25, 0.4) * horizon_s)
        faults.append(Fault(name, node, [gpu], start_s, round(rng.uniform(*SCENARIOS[name].lasts_s)), rng.random()))
    return sorted(faults, key=lambda fault: fault.start_s)
