"""GPUs that are slow or hot beside their peers on other nodes. A node cannot see that when all its GPUs are."""

import math
from collections.abc import Iterable, Sequence

from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.detectors.base import FleetDetector, FleetWindow
from gpuvigil.models.detectors.fleet.job_cost import job_cost
from gpuvigil.models.detectors.fleet.suspects import GpuSuspects, Score, fleet_hold
from gpuvigil.models.detectors.node.cooling_degraded import RISE_ABOVE_PEERS, CoolingDegraded, CoolingDegradedSettings
from gpuvigil.models.detectors.node.slow_gpu import SlowGpu, SlowGpuSettings
from gpuvigil.models.features.baselines.clock import is_uncapped
from gpuvigil.models.features.baselines.hot_spot import ROOM_C
from gpuvigil.models.features.gpu_groups import GpuGroup
from gpuvigil.models.features.peers import Fleet
from gpuvigil.schemas.jobs import is_replica
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding, NodeReport, Summary
from gpuvigil.schemas.telemetry import Gpu

# The nodes of a team run one program, so they differ only by their air. A single GPU also differs by its slot.
ABOVE_TEAM_C = 12.5
RISE_ABOVE_TEAM = 0.35
SLOT_ALLOWANCE = 0.6
COHORT_SIGMAS = 4.0
LIKE_DRAW = 0.95
LEAST_LOAD = 0.4
# No sensitivity can raise a lower score to 1.
LOWEST_SUSPECT_SCORE = 0.1


class StragglerSettings(SlowGpuSettings):
    kind = Kind.STRAGGLER


@state
class UnlikePeers(FleetDetector):
    suspects: GpuSuspects = stored("suspects", factory=GpuSuspects)

    def observe_window(self, window: FleetWindow) -> None:
        for summary in window.summaries:
            has_suspects, gpus = self.suspects.drop_departed(summary, window), {gpu.index: gpu for gpu in summary.gpus}
            for group in window.current_groups(summary.node):
                # A group shares its readings, so it is scored with the settings of its first GPU.
                first = gpus[next(iter(group.utilization))]
                cooling = window.policy.settings(CoolingDegradedSettings, summary, first)
                for score in (_heat(group, window.fleet, cooling), _speed(group, window, summary, first)):
                    if score and (has_suspects or score.value >= LOWEST_SUSPECT_SCORE):
                        for index in group.compared:
                            self.suspects.update(summary, gpus[index], score, window)

    def findings(self, reports: Sequence[NodeReport], window: FleetWindow) -> Iterable[Finding]:
        return self.suspects.findings()

    def forget(self, node: str) -> None:
        self.suspects.by_node.pop(node, None)


def _speed(group: GpuGroup, window: FleetWindow, summary: Summary, gpu: Gpu) -> Score | None:
    """At its power cap a GPU lowers its clock by design, so it is then compared only with a team that draws as much."""
    fleet, job = window.fleet, gpu.jobs[0] if gpu.jobs else None
    clock, draw, team, cohort = group.clock_mhz, group.busy_w or 0, fleet.team(group), fleet.cohort(group)
    uncapped = draw > 0 and is_uncapped(
        draw, min(group.utilization[index] for index in group.compared), cohort.ceiling_w
    )
    typical = team and team.clock
    if not typical or not (uncapped or LIKE_DRAW * draw <= typical.busy_w):
        typical, team = cohort.clock if uncapped else None, None
    if not (clock and typical):
        return None
    expected = typical.clock_mhz
    shortfall = 1 - clock / expected
    job_gpus = fleet.gpus_across_nodes(group.job) if job and not is_replica(job) else 0

    def explain() -> Diagnosis:
        whose = "its job's other nodes" if team and job else "like GPUs on other nodes"
        text = f"runs at {clock:.0f} MHz under load, {100 * shortfall:.0f} % below the {expected:.0f} MHz of {whose}"
        evidence = measured(sm_clock_mhz=clock, expected_clock_mhz=expected, power_w=draw)
        if job_gpus:
            words, loss = job_cost(group.job, job_gpus, shortfall)
            text, evidence = text + words, evidence | loss
        return Diagnosis(Severity.WARNING, Action.INSPECT, text, evidence | {"compared_with": "other_nodes"})

    settings = window.policy.settings(StragglerSettings if job_gpus else SlowGpuSettings, summary, gpu)
    allowed, hold = settings.slower_by_pct / 100, fleet_hold(settings, SlowGpu.fire_samples)
    error = math.hypot(group.clock_error_mhz, typical.error_mhz) / expected
    return Score(settings.kind, shortfall / allowed, hold, explain, error / allowed)


def _heat(group: GpuGroup, fleet: Fleet, settings: CoolingDegradedSettings) -> Score | None:
    temperature, draw, team, cohort = group.temperature_c, group.power_w, fleet.team(group), fleet.cohort(group)
    peers = team if team and team.heat else cohort
    typical = peers.heat
    if not (temperature and draw and typical) or min(draw, typical.power_w) < LEAST_LOAD * cohort.ceiling_w:
        return None
    # Scaled up for peers that draw less, and never down: the coolant may be warmer than a room.
    rise = (typical.temperature_c - ROOM_C) * max(draw / typical.power_w, 1)
    if peers.is_team:
        allowed = max(ABOVE_TEAM_C, RISE_ABOVE_TEAM * rise) * (1 + SLOT_ALLOWANCE / len(group.compared))
    else:
        allowed = max(settings.above_peers_c, RISE_ABOVE_PEERS * rise, COHORT_SIGMAS * typical.scatter_c)
    excess = temperature - ROOM_C - rise

    def explain() -> Diagnosis:
        text = (
            f"is {excess:.0f} °C hotter than its power explains: {temperature:.0f} °C at {draw:.0f} W, "
            f"where like GPUs on other nodes run at {ROOM_C + rise:.0f} °C"
        )
        evidence = measured(temperature_c=temperature, expected_c=ROOM_C + rise, power_w=draw)
        return Diagnosis(Severity.WARNING, Action.INSPECT, text, evidence | {"compared_with": "other_nodes"})

    score = (max(excess, 0) / allowed) ** 2
    # A lighter load may hide the fault, so only a load like its peers' can resolve it.
    if score < 1 and draw < 0.85 * typical.power_w:
        return None
    return Score(Kind.COOLING_DEGRADED, score, fleet_hold(settings, CoolingDegraded.fire_samples), explain)
