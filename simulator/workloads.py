"""The workloads of a node: training, inference, single-GPU jobs, a desktop's small jobs, or none."""

import math
from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from gpuvigil.schemas.units import HOUR_S, MINUTE_S
from gpuvigil.simulator.hardware import GPUS_PER_NODE
from gpuvigil.simulator.load import Phase, limited
from gpuvigil.simulator.training import any_training, steady_training

LONGEST_JOB_S = 10 * HOUR_S

Span = tuple[float, float]


def schedule(
    rng: np.random.Generator, node: int, training_spans: Sequence[Span], first_job: int = 0
) -> Iterator[Phase]:
    """An endless sequence of phases. The node trains steadily in each span, since its faults show only under load."""
    now, spans = 0.0, sorted(training_spans)
    for number in count(first_job):
        job = str(10_000 + 1000 * node + number % 1000)
        if spans and spans[0][0] <= now:
            phases, until = steady_training(rng, job, already_running=now == 0), spans.pop(0)[1]
            if until - now > LONGEST_JOB_S:
                spans.insert(0, (now, until))
                until = now + rng.uniform(0.2, 0.8) * LONGEST_JOB_S
        else:
            phases, until = _any_job(rng, job, already_running=now == 0), spans[0][0] if spans else math.inf
        hot_spot = rng.uniform(0.88, 1.12)
        while now < until and (phase := next(phases, None)):
            yield phase._replace(seconds=min(phase.seconds, until - now), hot_spot=hot_spot * phase.hot_spot)
            now = min(now + phase.seconds, until)
        if not (spans and spans[0][0] <= now):
            gap = min(rng.uniform(0.5, 10) * MINUTE_S, spans[0][0] - now if spans else math.inf)
            yield Phase(gap)
            now += gap


def _any_job(rng: np.random.Generator, job: str, *, already_running: bool) -> Iterator[Phase]:
    match rng.choice(["training", "inference", "odd jobs", "idle"], p=[0.5, 0.15, 0.15, 0.2]):
        case "training":
            return any_training(rng, job, rng.uniform(0.5, 10) * HOUR_S, already_running=already_running)
        case "inference":
            return limited(_inference(rng, job), rng.uniform(4, 20) * HOUR_S)
        case "odd jobs":
            return limited(_single_gpu_jobs(rng, job), rng.uniform(1, 5) * HOUR_S)
        case _:
            return iter([Phase(rng.uniform(0.1, 5) * HOUR_S)])


def _inference(rng: np.random.Generator, job: str) -> Iterator[Phase]:
    """A server claims its memory at once, and may then wait for hours."""
    jobs = (job,) * GPUS_PER_NODE
    demand, memory, traffic = rng.uniform(0.5, 0.95), rng.uniform(0.6, 0.95), rng.uniform(0, 0.8)
    while True:
        duty = np.clip(traffic * rng.normal(1, 0.1, GPUS_PER_NODE), 0, 1)
        yield Phase(rng.uniform(1, 6) * MINUTE_S, duty, demand, memory, jobs=jobs)
        traffic = float(np.clip(traffic + rng.normal(0, 0.1), 0.02, 1))
        if rng.random() < 0.01:
            yield Phase(rng.uniform(0.5, 6) * HOUR_S, 0, 0, memory, jobs=jobs)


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
            rng.uniform(5, 40) * MINUTE_S, duty.copy(), demand.copy(), memory.copy(), False, tuple(jobs), heat.copy()
        )


def desktop_schedule(rng: np.random.Generator) -> Iterator[Phase]:
    """People start small jobs by hand, one on a GPU, so none has a name. Each works in bursts and waits in between."""
    usual_duty, demand, memory, active_share = np.zeros((4, GPUS_PER_NODE))
    for turn in count():
        for gpu in np.flatnonzero(rng.random(GPUS_PER_NODE) < (0.25 if turn else 1)):
            taken = rng.random() < 0.7
            usual_duty[gpu], memory[gpu] = taken * rng.uniform(0.15, 0.8), taken * rng.uniform(0.05, 0.5)
            demand[gpu], active_share[gpu] = rng.uniform(0.5, 1), rng.uniform(0.3, 0.95)
        shape = (rng.integers(5, 30), GPUS_PER_NODE)
        duties = np.minimum(usual_duty * rng.lognormal(0, 0.35, shape), 1) * (rng.random(shape) < active_share)
        for duty in duties:
            yield Phase(rng.uniform(20, 150), duty, demand.copy(), memory.copy())
