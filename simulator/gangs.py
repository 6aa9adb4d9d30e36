"""Gangs are synchronous training jobs on several nodes.

All ranks run at the speed of the slowest, and stop if one does.
"""

from collections.abc import Sequence

import numpy as np

from gpuvigil.schemas.surroundings import Steps
from gpuvigil.simulator.condition import Condition
from gpuvigil.simulator.hardware import GPUS_PER_NODE, Floats
from gpuvigil.simulator.load import Load

COLLECTIVE_SHARE = 0.15
# A short wait is spent spinning inside a collective's kernel, which counts as busy.
SPIN_WAIT_SHARE = 0.08
REPORT_EVERY_S = 10
TOKENS = 16_384


class Gangs:
    def __init__(self, gangs: Sequence[Sequence[int]], nodes: int, seed: int, step_s: float) -> None:
        self._gangs = [list(gang) for gang in gangs]
        self._rng, self._step_s = np.random.default_rng([seed, 3]), step_s
        self._compute_s = self._rng.uniform(0.3, 3, len(gangs))
        self._done = np.zeros(len(gangs))
        self.leader = np.arange(nodes)
        for gang in self._gangs:
            self.leader[gang] = gang[0]
        self.steps: dict[int, list[Steps]] = {}

    def propagate_stalls(self, condition: Condition) -> None:
        for gang in self._gangs:
            is_gone = condition.off[gang] | condition.frozen[gang] | (condition.status[gang] != "")
            condition.hung[gang] = (is_gone | condition.hung[gang]).any()
            condition.duty[gang] = condition.duty[gang].min()

    def working_share(self, now_s: float, speed: Floats, load: Load, condition: Condition) -> Floats:
        """The share of each GPU's time that is not spent waiting for other ranks.

        Also makes the step reports that are due.
        """
        share, self.steps = np.ones_like(speed), {}
        for number, gang in enumerate(self._gangs):
            first, compute_s = gang[0], self._compute_s[number]
            own_s = compute_s / (speed[gang] * condition.host_speed[gang] * np.maximum(condition.duty[gang], 0.01))
            network_s = COLLECTIVE_SHARE * compute_s * condition.congestion[gang].max()
            step_s = (own_s.max() + network_s) * self._rng.normal(1, 0.01)
            share[gang] = np.minimum((own_s + COLLECTIVE_SHARE * compute_s) / step_s + SPIN_WAIT_SHARE, 1)
            trains = load.in_step[first, 0] and load.duty[first, 0] and not condition.hung[first, 0]
            self._done[number] += trains * self._step_s / step_s
            if now_s % REPORT_EVERY_S < self._step_s and (count := int(self._done[number])) and trains:
                self._done[number] -= count
                for place, node in enumerate(gang):
                    self.steps[node] = _reports(load.jobs[node][0] or "", place, count, step_s, own_s[place])
        return share


def _reports(job: str, place: int, count: int, step_s: float, own_s: Floats) -> list[Steps]:
    shared = {"job": job, "count": count, "step_s": round(step_s, 4), "tokens_per_s": round(TOKENS / step_s)}
    return [
        Steps(rank=place * GPUS_PER_NODE + gpu, gpus=[gpu], collective_s=round(max(step_s - seconds, 0), 4), **shared)
        for gpu, seconds in enumerate(own_s.tolist())
    ]
