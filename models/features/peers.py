"""Whom a load is compared with: its team if it has one, else its cohort.

A team is the loads of one job that hold like memory, since the stages of a pipeline differ by design.
Loads with no job's name make a team if they also began together. A cohort is all loads of one GPU model.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from gpuvigil.models.features.gpu_groups import LIKE_MEMORY, Load, split_at_gaps

SAME_MEMORY = 1.025
SAME_START_S = 600.0
GOOD_CHIPS = 0.97


class Pace(NamedTuple):
    clock_mhz: float
    busy_w: float


class Warmth(NamedTuple):
    temperature_c: float
    power_w: float
    scatter_c: float


class Peers:
    """Worked out once for a window, whatever the number of loads that ask."""

    def __init__(self, loads: Sequence[Load], *, is_team: bool) -> None:
        self.loads, self.is_team = loads, is_team
        # Of two in a cohort, neither is the norm.
        self._fewest = 2 if is_team else 3

    @cached_property
    def ceiling_w(self) -> float:
        limits = [load.limit_w for load in self.loads if load.limit_w]
        return median(limits) if limits else _at(sorted(load.busy_w or 0 for load in self.loads), 0.9)

    @cached_property
    def pace(self) -> Pace | None:
        busy = sorted((load.clock_mhz, load.busy_w or 0, load.node) for load in self.loads if load.clock_mhz)
        if len({node for _, _, node in busy}) < self._fewest:
            return None
        clocks = [clock for clock, _, _ in busy]
        # Most of a team may be slow. In a cohort, the fast ones may only have lighter work.
        clock = max(median(clocks), GOOD_CHIPS * _at(clocks, 0.75)) if self.is_team else median(clocks)
        return Pace(clock, median(draw for own, draw, _ in busy if own >= clock))

    @cached_property
    def warmth(self) -> Warmth | None:
        warm = [
            (load.temperature_c, load.power_w, load.node) for load in self.loads if load.temperature_c and load.power_w
        ]
        if len({node for _, _, node in warm}) < self._fewest:
            return None
        warm.sort()
        if self.is_team:
            cooler = warm[: len(warm) // 2 + 1]
            return Warmth(warm[(len(warm) - 1) // 4][0], median(draw for _, draw, _ in cooler), 0)
        # A cohort may mix air and liquid cooling, which shows as scatter.
        temperatures = [temperature for temperature, _, _ in warm]
        scatter = (_at(temperatures, 0.75) - temperatures[len(warm) // 4]) / 1.35 if len(warm) >= 8 else 0
        return Warmth(median(temperatures), median(draw for _, draw, _ in warm), scatter)


class Fleet:
    """All the loads of one moment."""

    def __init__(self, loads: Iterable[Load]) -> None:
        self.jobs: dict[str, list[Load]] = defaultdict(list)
        by_model: dict[str, list[Load]] = defaultdict(list)
        by_both: dict[tuple[str, str], list[Load]] = defaultdict(list)
        for load in loads:
            by_model[load.model].append(load)
            by_both[load.job, load.model].append(load)
            if load.job:
                self.jobs[load.job].append(load)
        self._cohorts = {model: Peers(own, is_team=False) for model, own in by_model.items()}
        # GPUs that could take each other's work.
        self.pools = [
            pool for (job, _), own in by_both.items() for pool in ([own] if job else _by_memory(own, SAME_MEMORY))
        ]
        self._teams = {id(load): team for pool in self.pools for team in _teams(pool) for load in team.loads}
        self._sizes = {job: sum(len(load.utilization) for load in own) for job, own in self.jobs.items()}
        self._spread = {job for job, own in self.jobs.items() if own[0].node != own[-1].node}

    def team(self, load: Load) -> Peers | None:
        return self._teams.get(id(load))

    def cohort(self, load: Load) -> Peers:
        return self._cohorts[load.model]

    def gpus_across_nodes(self, job: str) -> int:
        """Zero for a job that has one node, or no name."""
        return self._sizes[job] if job in self._spread else 0


def _teams(pool: list[Load]) -> Iterator[Peers]:
    if pool[0].job:
        teams = list(_by_memory(pool, LIKE_MEMORY))
    else:
        together = split_at_gaps(pool, attrgetter("began_at"), lambda first, second: second - first > SAME_START_S)
        # In a large cluster, small steps of memory would chain unrelated jobs together.
        teams = [team for team in together if _highest_memory(team) <= SAME_MEMORY**2 * _lowest_memory(team)]
    return (Peers(team, is_team=True) for team in teams if len(team) > 1)


def _highest_memory(loads: list[Load]) -> float:
    return max(load.memory_bytes for load in loads)


def _lowest_memory(loads: list[Load]) -> float:
    return min(load.memory_bytes for load in loads)


def _by_memory(loads: list[Load], ratio: float) -> Iterator[list[Load]]:
    return split_at_gaps(loads, attrgetter("memory_bytes"), lambda less, more: more > ratio * less)


def _at(ordered: Sequence[float], share: float) -> float:
    return ordered[math.ceil(share * (len(ordered) - 1))]
