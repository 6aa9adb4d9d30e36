"""Training jobs: compiling, steps, checkpoints or slow saves, and evaluation."""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from gpuvigil.schemas.units import MINUTE_S
from gpuvigil.simulator.allocator import cache_that_overflows
from gpuvigil.simulator.hardware import GPUS_PER_NODE
from gpuvigil.simulator.load import Phase, limited
from gpuvigil.simulator.transients import RIPPLE_MEAN

STEADY_SHARE = 0.55


def steady_training(rng: np.random.Generator, job: str, *, already_running: bool) -> Iterator[Phase]:
    """An endless job with even power, fixed memory and short checkpoints, under which every fault shows."""
    return _phases(rng, _steady_steps(rng, job), None, already_running=already_running)


def any_training(rng: np.random.Generator, job: str, seconds: float, *, already_running: bool) -> Iterator[Phase]:
    steps, save_s = _steady_steps(rng, job), None
    if rng.random() > STEADY_SHARE:
        steps = _with_any_power(rng, steps)
        steps = _with_allocator(rng, steps) if rng.random() < 0.6 else steps
        save_s = rng.uniform(2, 12) * MINUTE_S if rng.random() < 0.5 else None
    phases = limited(_phases(rng, steps, save_s, already_running=already_running), seconds)
    return chain(_ending_with_steps(phases), _save(rng, steps, save_s)) if save_s else phases


def _steady_steps(rng: np.random.Generator, job: str) -> Phase:
    return Phase(0, 0.99, rng.uniform(0.75, 1.12), rng.uniform(0.35, 0.8), True, (job,) * GPUS_PER_NODE)


def _with_any_power(rng: np.random.Generator, steps: Phase) -> Phase:
    match rng.choice(["swinging", "capped", "steady"], p=[0.35, 0.35, 0.3]):
        case "swinging":
            low, high = rng.uniform(0.2, 0.3), rng.uniform(0.8, 0.97)
            mean = low + RIPPLE_MEAN * (high - low)
            return steps._replace(demand=mean, ripple=high - low, batch_s=rng.uniform(2, 10))
        case "capped":
            return steps._replace(
                demand=rng.uniform(1.4, 1.8), clock_dips=rng.uniform(0.03, 0.1), batch_s=rng.uniform(2, 10)
            )
        case _:
            return steps._replace(batch_s=rng.uniform(2, 10))


def _with_allocator(rng: np.random.Generator, steps: Phase) -> Phase:
    match rng.choice(["levels off", "is released", "jitters"], p=[0.4, 0.3, 0.3]):
        case "levels off":
            memory = rng.uniform(0.45, 0.8)
            cache = rng.uniform(0.6, 1) * (1 - memory)
        case "is released":
            memory = rng.uniform(0.6, 0.88)
            cache = cache_that_overflows(memory, steps.batch_s / (rng.uniform(10, 60) * MINUTE_S))
        case _:
            memory = rng.uniform(0.82, 0.9)
            cache = cache_that_overflows(memory, steps.batch_s / rng.uniform(20, 90))
    return steps._replace(memory=memory, cache=cache)


def _phases(rng: np.random.Generator, steps: Phase, save_s: float | None, *, already_running: bool) -> Iterator[Phase]:
    if not already_running:
        # Compiling: minutes of near idleness, while memory climbs in steps.
        for share in (0.05, 0.6, 0.9):
            yield Phase(rng.uniform(20, 150), 0.08, 0.4, share * steps.memory, jobs=steps.jobs)
    # A job whose saves are slow makes fewer of them.
    between_s = (20 * MINUTE_S, 90 * MINUTE_S) if save_s else (10 * MINUTE_S, 40 * MINUTE_S)
    while True:
        yield steps._replace(seconds=rng.uniform(*between_s), demand=steps.demand * rng.normal(1, 0.01))
        if save_s:
            yield from _save(rng, steps, save_s)
        else:
            yield steps._replace(seconds=rng.uniform(15, 150), duty=0, demand=0)  # writing a checkpoint
        if rng.random() < 0.4:  # evaluating
            peak = np.minimum(steps.memory * rng.uniform(1, 1.4), 0.99)
            yield steps._replace(
                seconds=rng.uniform(1, 5) * MINUTE_S,
                duty=rng.uniform(0.6, 0.9),
                demand=steps.demand * 0.8,
                memory=steps.memory if steps.cache else peak,
                in_step=False,
                hot_spot=0.95,
                ripple=steps.ripple * 0.5,
            )


def _ending_with_steps(phases: Iterator[Phase]) -> Iterator[Phase]:
    """Leaves out a save that the job's end cuts short, so that the final save does not run on from it."""
    saving: list[Phase] = []
    for phase in phases:
        saving.append(phase)
        if np.any(phase.duty):
            yield from saving
            saving.clear()


def _save(rng: np.random.Generator, steps: Phase, usual_s: float) -> Iterator[Phase]:
    """Rank 0 fetches a shard and writes it, again and again, while the other ranks spin in a barrier."""
    spinning = np.where(np.arange(GPUS_PER_NODE) == 0, 0.0, 100.0)
    waiting = steps._replace(duty=0, demand=0, waiting_pct=spinning)

    def shards() -> Iterator[Phase]:
        while True:
            yield waiting._replace(seconds=rng.uniform(15, 35), waiting_pct=np.maximum(spinning, rng.uniform(5, 15)))
            yield waiting._replace(seconds=rng.uniform(45, 130), constant_power=rng.random() < 0.2)

    yield from limited(shards(), float(np.clip(usual_s * rng.normal(1, 0.1), 2 * MINUTE_S, 12 * MINUTE_S)))
