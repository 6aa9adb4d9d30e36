"""Some GPUs are saturated while like ones, of the same job or holding the same memory, have little to do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from heapq import nsmallest

from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.detectors.base import Patience
from gpuvigil.models.detectors.fleet.unlike_peers import Score
from gpuvigil.models.features.gpu_groups import Load
from gpuvigil.models.features.peers import Fleet
from gpuvigil.schemas.alerts import Evidence
from gpuvigil.schemas.kinds import Action, Kind, Severity

SATURATED_PCT = 90.0
SPARE_PCT = 15.0
# GPUs that take turns are in balance. Nor is one rank that evaluates alone for some minutes worth a ticket.
SPARE_FOR_S = 300.0
PATIENCE = Patience(fire_s=600, fire_samples=36, clear_s=600)
SMOOTHING = 0.1
LISTED = 8

Place = tuple[str, int]
Explain = Callable[[], Diagnosis]
Spare = list[tuple[float, str, int]]


@dataclass
class Imbalance:
    # For GPUs that have been idle beside a saturated one: since when, and their smoothed utilisation.
    spare: dict[Place, tuple[float, float]] = field(default_factory=dict)

    def judge(self, fleet: Fleet, now: float, is_healthy: Callable[[str, int], bool]) -> dict[int, Explain]:
        """By the `id` of each load whose pool is out of balance, what to say of its saturated GPUs."""
        before, self.spare = self.spare, {}
        found: dict[int, Explain] = {}
        for pool in fleet.pools:
            gpus = {(load.node, index): busy for load in pool for index, busy in load.utilization.items()}
            is_saturated = max(gpus.values()) >= SATURATED_PCT
            lasting = []
            for place, busy in gpus.items():
                if place in before or (is_saturated and busy < SPARE_PCT):
                    since, usual = before.get(place, (now, busy))
                    usual += SMOOTHING * (busy - usual)
                    if usual < SPARE_PCT and is_healthy(*place):
                        self.spare[place] = since, usual
                        lasting += [(usual, *place)] * (now - since >= SPARE_FOR_S and busy < 3 * SPARE_PCT)
            if lasting and is_saturated:
                found |= dict.fromkeys(map(id, pool), cache(partial(_explain, lasting)))
        return found


def scores(load: Load, explain: Explain | None) -> Iterator[tuple[int, Score]]:
    for index, busy in load.utilization.items():
        score = (busy / SATURATED_PCT) ** 2 if explain else 0
        yield index, Score(Kind.LOAD_IMBALANCE, score, PATIENCE, explain or partial(_explain, []))


def _explain(spare: Spare) -> Diagnosis:
    freest = nsmallest(LISTED, spare)
    like = "a like GPU stays" if len(spare) == 1 else f"{len(spare):,} like GPUs stay"
    text = f"is saturated while {like} under {SPARE_PCT:.0f} %, such as GPU {freest[0][2]} on {freest[0][1]}"
    evidence: Evidence = {
        "spare_gpus": len(spare),
        "headroom": [f"{node}/{index}" for _, node, index in freest],
        "headroom_pct": [round(100 - busy) for busy, _, _ in freest],
    }
    return Diagnosis(Severity.INFO, Action.CHECK_JOB, text, evidence)
