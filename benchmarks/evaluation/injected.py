"""Faults laid over real 1 Hz training runs.

A run is used as recorded up to its first long pause. Its steady stretch is then played backwards and
forwards, which keeps its noise and leaves room for faults that take longer than the run lasted.
"""

import random
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from functools import lru_cache, partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from benchmarks.evaluation import real
from benchmarks.evaluation.cases import Case, Label
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.telemetry import Telemetry, by_metric
from gpuvigil.schemas.units import MIB, MINUTE_S

FAULT_S = 25 * MINUTE_S
# The logs have no such columns. These are an H100's.
TOTAL_BYTES, LIMIT_W = 81_559 * MIB, 700.0
CONTEXT_W = 118.0
IDLE_W = 70.0

_USUAL = {"usual_clock_mhz": "sm_clock_mhz", "usual_c": "temperature_c", "usual_w": "power_w"}

Readings = dict[str, float]


class Victim:
    """One GPU under a fault. Temperature follows any change of power, with a lag."""

    def __init__(self, first: Readings, idle_c: float, seed: str) -> None:
        self.first, self.idle_c, self.rng, self.age_s = first, idle_c, random.Random(seed), 0
        self._resistance = (first["usual_c"] - idle_c) / (first["usual_w"] - IDLE_W)
        self._slow_w = 0.0

    def drawing(self, now: Readings, watts: float) -> Readings:
        extra_w = watts - now["power_w"]
        self._slow_w += (extra_w - self._slow_w) / 36
        warmer_c = self._resistance * (0.6 * extra_w + 0.4 * self._slow_w)
        return now | {"power_w": round(watts, 2), "temperature_c": round(now["temperature_c"] + warmer_c)}


def _thermal_resistance(victim: Victim, now: Readings) -> Readings:
    return now | {"temperature_c": round(victim.idle_c + 1.3 * (now["temperature_c"] - victim.idle_c))}


def _clock_held_low(victim: Victim, now: Readings) -> Readings:
    # 020b's slow GPU draws about as much less as it is slower.
    held = {"sm_clock_mhz": round(0.82 * victim.first["usual_clock_mhz"])}
    return victim.drawing(now, CONTEXT_W + 0.82 * (now["power_w"] - CONTEXT_W)) | held


def _power_noise(victim: Victim, now: Readings) -> Readings:
    return now | {"power_w": round(max(now["power_w"] + victim.rng.gauss(0, 0.1 * LIMIT_W), 60), 2)}


def _hang(victim: Victim, now: Readings) -> Readings:
    spinning = {"utilization_pct": 100, "sm_clock_mhz": 1980, "memory_used_bytes": victim.first["memory_used_bytes"]}
    return victim.drawing(now, CONTEXT_W + 15 + victim.rng.gauss(0, 1.5)) | spinning


def _starved(victim: Victim, now: Readings) -> Readings:
    if victim.age_s % 10 < 3:
        return victim.drawing(now, now["power_w"])
    return victim.drawing(now, CONTEXT_W + victim.rng.gauss(0, 1.5)) | {"utilization_pct": 0, "sm_clock_mhz": 1980}


def _leak(victim: Victim, now: Readings) -> Readings:
    leaked = (TOTAL_BYTES - victim.first["memory_used_bytes"]) * victim.age_s / FAULT_S
    return now | {"memory_used_bytes": min(now["memory_used_bytes"] + leaked // (2 * MIB) * 2 * MIB, TOTAL_BYTES)}


class Injection(NamedTuple):
    kind: Kind
    within_s: float
    effect: Callable[[Victim, Readings], Readings | None]
    whole_job: bool = False


INJECTIONS = {
    "thermal resistance +30 %": Injection(Kind.COOLING_DEGRADED, 5 * MINUTE_S, _thermal_resistance),
    "clock held 18 % low": Injection(Kind.SLOW_GPU, 5 * MINUTE_S, _clock_held_low),
    "frozen readings": Injection(Kind.GPU_LOST, 3 * MINUTE_S, lambda victim, _: victim.first),
    "vanished GPU": Injection(Kind.GPU_LOST, MINUTE_S, lambda *_: None),
    "power noise, 10 % of the limit": Injection(Kind.POWER_UNSTABLE, 10 * MINUTE_S, _power_noise),
    "hang": Injection(Kind.JOB_HUNG, 10 * MINUTE_S, _hang, whole_job=True),
    "starved job": Injection(Kind.INPUT_BOUND, 20 * MINUTE_S, _starved, whole_job=True),
    "leak, full in 25 min": Injection(Kind.OOM_RISK, FAULT_S - 10 * MINUTE_S, _leak),
}


def per_gpu(record: Telemetry) -> list[Readings]:
    known = {"memory_total_bytes": TOTAL_BYTES, "power_limit_w": LIMIT_W}
    return [
        known | {name: value for name, values in record.metrics.items() if (value := values[place]) is not None}
        for place in range(len(record.gpus))
    ]


@lru_cache(maxsize=4)
def lengthened(traces: Path, run: str) -> tuple[list[Telemetry], int]:
    """The run, and the place at which its training starts."""
    records = real.read(traces, run)
    starts_at = real.training_starts(records)
    start = next(place for place, record in enumerate(records) if record.time.timestamp() >= starts_at)
    pauses = (
        at
        for at in range(start, len(records))
        if all(max(each.metrics["power_w"]) < 300 for each in records[at : at + 8])
    )
    stop = next(pauses) - 5
    steady = records[start + 2 * MINUTE_S : stop]
    more = islice(cycle(steady[-2:0:-1] + steady), FAULT_S + 10 * MINUTE_S)
    last = records[stop - 1].time
    return records[:stop] + [
        each.model_copy(update={"time": last + timedelta(seconds=n)}) for n, each in enumerate(more, 1)
    ], start


def victims_of(records: list[Telemetry], gpus: Iterable[int], onset: int, seed: str) -> dict[int, Victim]:
    idle, first, before = per_gpu(records[0]), per_gpu(records[onset]), records[onset - MINUTE_S : onset]
    return {
        gpu: Victim(
            first[gpu] | {name: fmean(each.metrics[of][gpu] for each in before) for name, of in _USUAL.items()},
            idle[gpu]["temperature_c"],
            f"{seed} {gpu}",
        )
        for gpu in gpus
    }


def load(traces: Path, run: str, name: str, variant: int) -> tuple[Iterator[Telemetry], list[Label]]:
    records, training = lengthened(traces, run)
    injection, rng = INJECTIONS[name], random.Random(f"{run} {name} {variant}")
    onset = training + rng.randrange(3 * MINUTE_S, 7 * MINUTE_S)
    gpus = range(len(records[0].gpus))
    victims = victims_of(records, gpus if injection.whole_job else [rng.choice(gpus)], onset, f"{run} {name} {variant}")

    def faulty() -> Iterator[Telemetry]:
        for place, record in enumerate(records[: onset + FAULT_S]):
            kept = {}
            for gpu, readings in zip(record.gpus, per_gpu(record), strict=True):
                if place >= onset and (victim := victims.get(gpu.index)):
                    victim.age_s = place - onset
                    readings = injection.effect(victim, readings)
                if readings:
                    kept[gpu] = readings
            yield record.model_copy(update={"gpus": list(kept), "metrics": by_metric(list(kept.values()))})

    start = records[onset].time.timestamp()
    label = Label(name, injection.kind, run, frozenset(victims), start, start + FAULT_S, start + injection.within_s)
    return faulty(), [label]


def cases(traces: Path, variants: int = 3) -> list[Case]:
    return [
        Case("injected", f"{run}, {name}, {variant}", partial(load, traces, run, name, variant))
        for run in real.ORDINARY_RUNS
        for name in INJECTIONS
        for variant in range(variants)
    ]
