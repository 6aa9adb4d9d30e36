"""A load that is slow or hot beside its peers on other nodes. Its own node cannot show that if all of it is."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.detectors.base import Patience
from gpuvigil.models.detectors.node.cooling_degraded import ABOVE_PEERS_C, RISE_ABOVE_PEERS, CoolingDegraded
from gpuvigil.models.detectors.node.slow_gpu import SHORTFALL, SlowGpu
from gpuvigil.models.features.baselines.clock import NEAR_CAP
from gpuvigil.models.features.baselines.hot_spot import ROOM_C
from gpuvigil.models.features.gpu_groups import Load
from gpuvigil.models.features.peers import Fleet
from gpuvigil.schemas.alerts import Evidence
from gpuvigil.schemas.jobs import is_replica, workload_of
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding

# The nodes of a team run one program, so they differ only by their air. One GPU adds the luck of its slot.
ABOVE_TEAM_C = 12.5
RISE_ABOVE_TEAM = 0.35
SLOT_LUCK = 0.6
COHORT_SIGMAS = 4.0
LIKE_DRAW = 0.95
LEAST_LOAD = 0.4


class Score(NamedTuple):
    kind: Kind
    score: float
    patience: Patience
    explain: Callable[[], Diagnosis]


def compare(load: Load, fleet: Fleet, job: str | None) -> Iterator[Score]:
    """`job` is the name that one of its GPUs has. Nothing is yielded where nothing can be said."""
    if score := _heat(load, fleet):
        yield score
    if score := _speed(load, fleet, job):
        yield score


def _speed(load: Load, fleet: Fleet, job: str | None) -> Score | None:
    """At its power cap a GPU gives up clock by design, so then only a team that draws as much can say."""
    clock, draw, team, cohort = load.clock_mhz, load.busy_w or 0, fleet.team(load), fleet.cohort(load)
    uncapped = 0 < draw < NEAR_CAP * cohort.ceiling_w
    pace = team and team.pace
    if not pace or not (uncapped or LIKE_DRAW * draw <= pace.busy_w):
        pace, team = cohort.pace if uncapped else None, None
    if not (clock and pace):
        return None
    shortfall = 1 - clock / pace.clock_mhz
    job_gpus = fleet.gpus_across_nodes(load.job) if job and not is_replica(job) else 0

    def explain() -> Diagnosis:
        whose = "its job's other nodes" if team and job else "like GPUs on other nodes"
        text = (
            f"runs at {clock:.0f} MHz under load, {100 * shortfall:.0f} % below the {pace.clock_mhz:.0f} MHz of {whose}"
        )
        evidence = measured(sm_clock_mhz=clock, expected_clock_mhz=pace.clock_mhz, power_w=draw)
        if job_gpus:
            words, loss = holding_back(load.job, job_gpus, shortfall)
            text, evidence = text + words, evidence | loss
        return Diagnosis(Severity.WARNING, Action.INSPECT, text, evidence | {"compared_with": "other_nodes"})

    return Score(Kind.STRAGGLER if job_gpus else Kind.SLOW_GPU, shortfall / SHORTFALL, SlowGpu.patience, explain)


def _heat(load: Load, fleet: Fleet) -> Score | None:
    temperature, draw, team, cohort = load.temperature_c, load.power_w, fleet.team(load), fleet.cohort(load)
    peers = team if team and team.warmth else cohort
    warmth = peers.warmth
    if not (temperature and draw and warmth) or min(draw, warmth.power_w) < LEAST_LOAD * cohort.ceiling_w:
        return None
    # Scaled up for peers that draw less, and never down: the coolant may be warmer than a room.
    rise = (warmth.temperature_c - ROOM_C) * max(draw / warmth.power_w, 1)
    if peers.is_team:
        allowed = max(ABOVE_TEAM_C, RISE_ABOVE_TEAM * rise) * (1 + SLOT_LUCK / len(load.judged))
    else:
        allowed = max(ABOVE_PEERS_C, RISE_ABOVE_PEERS * rise, COHORT_SIGMAS * warmth.scatter_c)
    excess = temperature - ROOM_C - rise

    def explain() -> Diagnosis:
        text = (
            f"is {excess:.0f} °C hotter than its power explains: {temperature:.0f} °C at {draw:.0f} W, "
            f"where like GPUs on other nodes run at {ROOM_C + rise:.0f} °C"
        )
        evidence = measured(temperature_c=temperature, expected_c=ROOM_C + rise, power_w=draw)
        return Diagnosis(Severity.WARNING, Action.INSPECT, text, evidence | {"compared_with": "other_nodes"})

    score = (max(excess, 0) / allowed) ** 2
    # A lighter load may hide the fault, so only one like its peers' can clear it.
    is_telling = score >= 1 or draw >= 0.85 * warmth.power_w
    return Score(Kind.COOLING_DEGRADED, score, CoolingDegraded.patience, explain) if is_telling else None


def holding_back(job: str, gpus: int, share: float) -> tuple[str, Evidence]:
    """Ranks that work in step all go at the pace of the slowest."""
    lost = gpus * share
    text = f", which costs the {gpus:,} GPUs of job {job} about {lost:,.{int(lost < 10)}f} GPU-hours an hour"
    return text, measured(job_gpus=gpus, gpu_hours_lost_per_hour=lost)


def with_its_cost(finding: Finding, fleet: Fleet) -> Finding:
    """A slow GPU that its own node found keeps its kind, and gains what a straggler's alert says."""
    clock, expected = (finding.evidence.get(name) for name in ("sm_clock_mhz", "expected_clock_mhz"))
    if finding.kind not in (Kind.SLOW_GPU, Kind.OVERHEATING) or not finding.jobs or is_replica(finding.jobs[0]):
        return finding
    job = workload_of(finding.jobs[0])
    gpus = fleet.gpus_across_nodes(job)
    if not (
        gpus and isinstance(clock, int | float) and isinstance(expected, int | float) and 0 < clock < 0.95 * expected
    ):
        return finding
    words, loss = holding_back(job, gpus, 1 - clock / expected)
    return finding.model_copy(update={"text": finding.text + words, "evidence": finding.evidence | loss})
