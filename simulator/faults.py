"""A scenario, placed on some GPUs at some time."""

from dataclasses import dataclass, field

import numpy as np

from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.units import HOUR_S, MINUTE_S
from gpuvigil.simulator.condition import Condition
from gpuvigil.simulator.hardware import GPUS_PER_NODE
from gpuvigil.simulator.scenarios import SCENARIOS, FaultStep
from gpuvigil.simulator.workloads import Span

MAX_FAULTS_IN_SMALL_FLEET = 6


@dataclass(frozen=True)
class Fault:
    """Times are seconds from the start of the simulation."""

    scenario: str
    node: int
    gpus: list[int] = field(default_factory=lambda: [0])
    start_s: float = 0.0
    seconds: float = HOUR_S
    size: float = 0.5

    @property
    def kind(self) -> Kind | None:
        return SCENARIOS[self.scenario].kind

    @property
    def end_s(self) -> float:
        return self.start_s + self.seconds

    @property
    def training_span(self) -> Span:
        """The node trains before the fault, so that a baseline is learned, and after it, to show the recovery."""
        return self.start_s - 30 * MINUTE_S, self.end_s + 30 * MINUTE_S

    def apply(self, condition: Condition, now_s: float, step_s: float) -> None:
        age_s = now_s - self.start_s
        if 0 <= age_s < max(self.seconds, step_s):
            moment = FaultStep((self.node, self.gpus), self.size, age_s, age_s / self.seconds, step_s)
            SCENARIOS[self.scenario].effect(condition, moment)


def draw_fault(name: str, node: int, start_s: float, rng: np.random.Generator, gpus: int = GPUS_PER_NODE) -> Fault:
    scenario = SCENARIOS[name]
    affected = list(range(gpus)) if scenario.whole_node else [int(rng.integers(gpus))]
    start_s = 0 if scenario.from_the_start else round(start_s)
    return Fault(name, node, affected, start_s, round(rng.uniform(*scenario.lasts_s)), rng.random())


def random_faults(gpus: int, seconds: float, seed: int) -> list[Fault]:
    """Draws at most one fault a node, and only faults that can be detected within the length of the run."""
    rng = np.random.default_rng([seed, 1])
    nodes = -(-gpus // GPUS_PER_NODE)
    single_node = {
        name: scenario for name, scenario in SCENARIOS.items() if scenario.needs_load and not scenario.needs_gang
    }
    fitting = [name for name, scenario in single_node.items() if scenario.shows_within_s <= 0.6 * seconds]
    names = rng.permutation(fitting).tolist()
    count = max(min(-(-nodes * 3 // 4), MAX_FAULTS_IN_SMALL_FLEET), nodes // 50) if names else 0
    faults = []
    for number, node in enumerate(rng.permutation(nodes)[:count].tolist()):
        name = names[number % len(names)]
        # Even in a long run, the first faults start within its first minutes.
        horizon_s = min(seconds, max(20 * MINUTE_S * (number + 1), SCENARIOS[name].shows_within_s / 0.6))
        on_the_node = min(GPUS_PER_NODE, gpus - node * GPUS_PER_NODE)
        faults.append(draw_fault(name, node, rng.uniform(0.25, 0.4) * horizon_s, rng, on_the_node))
    return sorted(faults, key=lambda fault: fault.start_s)
