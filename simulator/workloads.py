"""The workloads of a node: training, inference, single-GPU jobs, or none."""

import math
from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np

from gpuvigil.simulator.hardware import GPUS_PER_NODE, Floats

MINUTE, HOUR = 60.0, 3600.0
LONGEST_JOB_S = 10 * HOUR

Span = tuple[float, float]


class Phase(NamedTuple):
    """Each value is either a single one for the node, or an array with one for each GPU."""

    seconds: float
    duty: float | Floats = 0.0  # the share of time spent computing
    demand: float | Floats = 0.0  # the power wanted while computing, as a share of the limit
    memory: float | Floats = 0.0  # as a share of the total
    in_step: bool = False  # whether the GPUs pause together
    jobs: Sequence[str | None] = (None,) * GPUS_PER_NODE
    hot_spot: float | Floats = 1.0  # at the same power, some programs heat the sensor more than others


def schedule(rng: np.random.Generator, node: int, training_spans: Sequence[Span]) -> Iterator[Phase]:
    """An endless sequence of phases. The node trains throughout each span, since its faults show only under load."""
    now, spans = 0.0, sorted(training_spans)
    for number in count():
        job = str(10_000 + 1000 * node + number % 1000)
        if spans and spans[0][0] <= now:
            phases, until = _training(rng, job, already_running=now == 0), spans.pop(0)[1]
            if until - now > LONGEST_JOB_S:
                spans.insert(0, (now, until))
                until = now + rng.uniform(0.2, 0.8) * LONGEST_JOB_S
        else:
            phases, seconds = _any_job(rng, job, already_running=now == 0)
            until = min(now + seconds, spans[0][0] if spans else math.inf)
        hot_spot = rng.uniform(0.88, 1.12)
        while now < until:
            phase = next(phases)
            yield phase._replace(seconds=min(phase.seconds, until - now), hot_spot=hot_spot * phase.hot_spot)
            now = min(now + phase.seconds, until)
        if not (spans and spans[0][0] <= now):
            gap = min(rng.uniform(0.5, 10) * MINUTE, spans[0][0] - now if spans else math.inf)
            yield Phase(gap)
            now += gap


def _any_job(rng: np.random.Generator, job: str, *, already_running: bool) -> tuple[Iterator[Phase], float]:
    match rng.choice(["training", "inference", "odd jobs", "idle"], p=[0.5, 0.15, 0.15, 0.2]):
        case "training":
            return _training(rng, job, already_running=already_running), rng.uniform(0.5, 10) * HOUR
        case "inference":
            return _inference(rng, job), rng.uniform(4, 20) * HOUR
        case "odd jobs":
            return _single_gpu_jobs(rng, job), rng.uniform(1, 5) * HOUR
        case _:
            return iter([Phase(math.inf)]), rng.uniform(0.1, 5) * HOUR


def _training(rng: np.random.Generator, job: str, *, already_running: bool) -> Iterator[Phase]:
    jobs = (job,) * GPUS_PER_NODE
    demand, memory = rng.uniform(0.75, 1.12), rng.uniform(0.35, 0.8)
    if not already_running:
        # Compiling: minutes of near idleness, while memory climbs in steps.
        for share in (0.05, 0.6, 0.9):
            yield Phase(rng.uniform(20, 150), 0.08, 0.4, share * memory, jobs=jobs)
    while True:
        yield Phase(rng.uniform(10, 40) * MINUTE, 0.99, demand * rng.normal(1, 0.01), memory, True, jobs)
        yield Phase(rng.uniform(15, 150), 0, 0, memory, True, jobs)  # writing a checkpoint
        if rng.random() < 0.4:  # evaluating
            peak = min(memory * rng.uniform(1, 1.4), 0.99)
            yield Phase(rng.uniform(1, 5) * MINUTE, rng.uniform(0.6, 0.9), demand * 0.8, peak, False, jobs, 0.95)


def _inference(rng: np.random.Generator, job: str) -> Iterator[Phase]:
    """A server claims its memory at once, and may then wait for hours."""
    jobs = (job,) * GPUS_PER_NODE
    demand, memory, traffic = rng.uniform(0.5, 0.95), rng.uniform(0.6, 0.95), rng.uniform(0, 0.8)
    while True:
        duty = np.clip(traffic * rng.normal(1, 0.1, GPUS_PER_NODE), 0, 1)
        yield Phase(rng.uniform(1, 6) * MINUTE, duty, demand, memory, jobs=jobs)
        traffic = float(np.clip(traffic + rng.normal(0, 0.1), 0.02, 1))
        if rng.random() < 0.01:
            yield Phase(rng.uniform(0.5, 6) * HOUR, 0, 0, memory, jobs=jobs)


def _single_gpu_jobs(rng: np.random.Generator, job: str) -> Iterator[Phase]:
    """A different user on each GPU, or none."""
    duty, demand, memory, heat = np.zeros((4, GPUS_PER_NODE))
    jobs: list[str | None] = [None] * GPUS_PER_NODE
    for turn in count():
        for gpu in np.flatnonzero(rng.random(GPUS_PER_NODE) < (0.3 if turn else 1)):
            taken = rng.random() < 0.7
            duty[gpu] = taken * rng.choice([1.0, rng.uniform(0.1, 0.9)])
            demand[gpu], memory[gpu] = rng.uniform(0.3, 1.3), taken * rng.uniform(0.03, 0.97)
            heat[gpu] = rng.uniform(0.92, 1.08)
            jobs[gpu] = f"{job}.{turn}{gpu}" if taken else None
        yield Phase(
            rng.uniform(5, 40) * MINUTE, duty.copy(), demand.copy(), memory.copy(), False, tuple(jobs), heat.copy()
        )


class Load:
    """The present phase of every node, as `(nodes, GPUS_PER_NODE)` arrays."""

    def __init__(self, schedules: list[Iterator[Phase]]) -> None:
        self._schedules = schedules
        self._ends = np.zeros(len(schedules))
        self.duty, self.demand, self.memory, self.in_step, self.hot_spot = np.zeros((5, len(schedules), GPUS_PER_NODE))
        self.jobs = [Phase(0).jobs] * len(schedules)

    def advance(self, now: float) -> None:
        for node in np.flatnonzero(self._ends <= now).tolist():
            while self._ends[node] <= now:
                phase = next(self._schedules[node])
                self._ends[node] += phase.seconds
            self.duty[node], self.demand[node], self.memory[node] = phase.duty, phase.demand, phase.memory
            self.in_step[node], self.jobs[node], self.hot_spot[node] = phase.in_step, phase.jobs, phase.hot_spot
