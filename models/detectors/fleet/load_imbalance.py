"""Some GPUs are saturated while like ones, of the same job or holding the same memory, have little to do."""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from heapq import nsmallest

from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FleetDetector, FleetWindow
from gpuvigil.models.detectors.fleet.suspects import GpuSuspects, Score, fleet_hold
from gpuvigil.models.settings import HoldSettings, Seconds
from gpuvigil.schemas.alerts import Evidence
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding, NodeReport

SATURATED_PCT = 90.0
SPARE_PCT = 15.0
# GPUs that take turns are in balance. Nor is one rank that evaluates alone for some minutes worth a ticket.
SPARE_FOR_S = 300.0
FIRE_SAMPLES = 36
SMOOTHING = 0.1
LISTED = 8

Slot = tuple[str, int]  # a node and a GPU index
Spare = list[tuple[float, str, int]]  # the utilisation and slot of each


class LoadImbalanceSettings(HoldSettings):
    kind = Kind.LOAD_IMBALANCE
    has_bounded_score = True

    fire_after_s: Seconds = 600
    resolve_after_s: Seconds = 600


@state
class LoadImbalance(FleetDetector):
    # For GPUs that have been idle beside a saturated one: since when, and their smoothed utilisation.
    spare: dict[Slot, tuple[float, float]] = stored("spare", factory=dict)
    suspects: GpuSuspects = stored("suspects", factory=GpuSuspects)

    def observe_window(self, window: FleetWindow) -> None:
        unbalanced = self._find_unbalanced(window)
        for summary in window.summaries:
            has_suspects = self.suspects.drop_departed(summary, window)
            for group in window.current_groups(summary.node):
                explain = unbalanced.get(id(group))
                for gpu in summary.gpus if explain or has_suspects else ():
                    if (busy := group.utilization.get(gpu.index)) is not None:
                        hold = fleet_hold(window.policy.settings(LoadImbalanceSettings, summary, gpu), FIRE_SAMPLES)
                        # A rank that only spins is suspected of a hang, and is not overloaded.
                        value = (busy / SATURATED_PCT) ** 2 if explain and gpu.index in group.compared else 0
                        score = Score(Kind.LOAD_IMBALANCE, value, hold, explain or partial(_explain, []))
                        self.suspects.update(summary, gpu, score, window)

    def findings(self, reports: Sequence[NodeReport], window: FleetWindow) -> Iterable[Finding]:
        return self.suspects.findings()

    def forget(self, node: str) -> None:
        self.suspects.by_node.pop(node, None)

    def _find_unbalanced(self, window: FleetWindow) -> dict[int, Callable[[], Diagnosis]]:
        """By the `id` of each group whose pool is out of balance, what to say of its saturated GPUs."""
        before, self.spare, now = self.spare, {}, window.start
        found: dict[int, Callable[[], Diagnosis]] = {}
        for pool in window.fleet.pools:
            gpus = {(group.node, index): busy for group in pool for index, busy in group.utilization.items()}
            is_saturated = max(gpus.values()) >= SATURATED_PCT
            lasting = []
            for slot, busy in gpus.items():
                if slot in before or (is_saturated and busy < SPARE_PCT):
                    since, usual = before.get(slot, (now, busy))
                    usual += SMOOTHING * (busy - usual)
                    if usual < SPARE_PCT and _is_healthy(*slot, window):
                        self.spare[slot] = since, usual
                        lasting += [(usual, *slot)] * (now - since >= SPARE_FOR_S and busy < 3 * SPARE_PCT)
            if lasting and is_saturated:
                found |= dict.fromkeys(map(id, pool), cache(partial(_explain, lasting)))
        return found


def _is_healthy(node: str, index: int, window: FleetWindow) -> bool:
    findings = (*window.facts.get(node, ()), *window.node_findings.get(node, ()))
    return not any(finding.category != "efficiency" and finding.subject.gpu in (index, None) for finding in findings)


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
