"""Faults laid over other people's training runs, at the runs' own sampling rates.

Where a fault may be laid depends only on the recording, and never on what a detector makes of it.
"""

import math
import random
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from benchmarks.evaluation.cases import Label
from benchmarks.evaluation.workloads import Run
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.units import MIB, MINUTE_S

# A GPU must be at work for this long before its fault, and then until the deadline.
LEAD_S = 10 * MINUTE_S
WORKING_PCT, WORKING_SHARE = 30, 0.9
COOLANT_C, THERMAL_LAG_S = 28.0, 60.0
# A leak needs this share of the memory to be free.
LEAK_ROOM = 0.1

Series = dict[str, np.ndarray]  # by metric, an array of samples and GPUs


class Onset(NamedTuple):
    before: Series
    after: Series  # the effect changes these in place
    age_s: np.ndarray
    gpu: int
    within_s: float
    rng: random.Random

    def usual(self, metric: str, gpu: int) -> float:
        return float(np.nanmean(self.before[metric][:, gpu]))

    def settle(self, gpu: int, share_of_rise: float) -> None:
        """The temperature moves, with a lag, to this multiple of its rise above the coolant."""
        share = 1 + (share_of_rise - 1) * (1 - np.exp(-self.age_s / THERMAL_LAG_S))
        self.after["temperature_c"][:, gpu] = np.round(
            COOLANT_C + share * (self.after["temperature_c"][:, gpu] - COOLANT_C)
        )


def _thermal_resistance(onset: Onset) -> list[int]:
    onset.settle(onset.gpu, 1.3)
    return [onset.gpu]


def _clock_low(onset: Onset) -> list[int]:
    """Power falls with the clock, apart from the quarter that a GPU draws anyway."""
    onset.after["sm_clock_mhz"][:, onset.gpu] *= 0.78
    onset.after["power_w"][:, onset.gpu] *= 0.835
    onset.settle(onset.gpu, 0.835)
    return [onset.gpu]


def _frozen(onset: Onset) -> list[int]:
    for values in onset.after.values():
        values[:, onset.gpu] = values[0, onset.gpu]
    return [onset.gpu]


def _hang(onset: Onset, *, one_is_dead: bool = False) -> list[int]:
    """Every GPU that was at work spins, at 20 to 45 % of the power that it drew."""
    after, rng = onset.after, onset.rng
    ranks = [gpu for gpu in range(after["power_w"].shape[1]) if onset.usual("utilization_pct", gpu) >= WORKING_PCT]
    share = rng.uniform(0.2, 0.45)
    for gpu in ranks:
        is_dead = one_is_dead and gpu == onset.gpu
        watts = share * onset.usual("power_w", gpu) * (0.85 if is_dead else 1)
        after["power_w"][:, gpu] = [round(rng.gauss(watts, 0.01 * watts), 2) for _ in onset.age_s]
        after["utilization_pct"][:, gpu] = 0 if is_dead else 100
        after["temperature_c"][:, gpu] = onset.usual("temperature_c", gpu)
        onset.settle(gpu, share)
        for metric in after.keys() & {"memory_used_bytes", "sm_clock_mhz", "memory_utilization_pct"}:
            held = {"memory_used_bytes": onset.before[metric][-1, gpu], "sm_clock_mhz": np.nanmax(onset.before[metric])}
            after[metric][:, gpu] = held.get(metric, 0)
    return ranks


def _leak(onset: Onset) -> list[int]:
    """On top of what the job does with its memory, which is full ten minutes after the deadline."""
    used, total = onset.after["memory_used_bytes"][:, onset.gpu], onset.usual("memory_total_bytes", onset.gpu)
    leaked = (total - np.nanmax(used)) * onset.age_s / (onset.within_s + 10 * MINUTE_S)
    used += leaked // (2 * MIB) * 2 * MIB
    return [onset.gpu]


def _has_room(after: Series, gpu: int) -> bool:
    used, total = after["memory_used_bytes"][:, gpu], after["memory_total_bytes"][:, gpu]
    return bool(np.nanmax(used) < (1 - LEAK_ROOM) * np.nanmax(total))


class Fault(NamedTuple):
    kind: Kind
    within_min: tuple[int, int]  # the deadline is drawn from this range
    effect: Callable[[Onset], list[int]]  # returns the faulty GPUs
    needs: tuple[str, ...] = ()
    fits: Callable[[Series, int], bool] = lambda after, gpu: True
    lead_s: float = LEAD_S
    fits_before: Callable[[Series, int], bool] = lambda before, gpu: True


def has_other_ranks(after: Series, gpu: int) -> bool:
    return bool((np.nanmean(after["utilization_pct"], 0) >= 2 * WORKING_PCT).sum() > 1)


FAULTS = {
    "thermal resistance +30 %": Fault(Kind.COOLING_DEGRADED, (20, 20), _thermal_resistance),
    "clock 22 % low": Fault(Kind.SLOW_GPU, (15, 15), _clock_low, ("sm_clock_mhz",)),
    "frozen readings": Fault(Kind.GPU_LOST, (10, 10), _frozen),
    "hang": Fault(Kind.JOB_HUNG, (25, 25), _hang),
    "hang, one rank dead": Fault(
        Kind.JOB_HUNG, (25, 25), lambda onset: _hang(onset, one_is_dead=True), (), has_other_ranks
    ),
    "leak, full in 25 to 55 min": Fault(Kind.OOM_RISK, (15, 45), _leak, ("memory_total_bytes",), _has_room),
}


def lay_over(
    run: Run, name: str, seed: int, faults: Mapping[str, Fault] = FAULTS
) -> tuple[list[Telemetry], Label] | None:
    """The run up to the deadline, with the fault at a random place that suits it. None if it has no such place."""
    fault, rng = faults[name], random.Random(f"{run.name} {name} {seed}")
    within_s = rng.uniform(*fault.within_min) * MINUTE_S
    times = np.array([record.time.timestamp() for record in run.records])
    series = series_of(run.records)
    if run.faults or run.unclear or not series.keys() >= {*fault.needs}:
        return None
    for place, gpu in _places(series, rng):
        first, stop = np.searchsorted(times, [times[place] - fault.lead_s, times[place] + within_s])
        if times[place] - times[0] < fault.lead_s or stop == len(times):
            continue
        before = {metric: values[first:place] for metric, values in series.items()}
        after = {metric: values[place : stop + 1].copy() for metric, values in series.items()}
        if _works(before, gpu) and _works(after, gpu) and fault.fits(after, gpu) and fault.fits_before(before, gpu):
            start = float(times[place])
            gpus = fault.effect(Onset(before, after, times[place : stop + 1] - start, gpu, within_s, rng))
            faulty = [with_readings(record, after, row) for row, record in enumerate(run.records[place : stop + 1])]
            label = Label(name, fault.kind, faulty[0].node, frozenset(gpus), start, start + within_s, start + within_s)
            return run.records[:place] + faulty, label
    return None


def _places(series: Series, rng: random.Random, tries: int = 200) -> Iterator[tuple[int, int]]:
    samples, gpus = series["utilization_pct"].shape
    for _ in range(tries):
        place, gpu = rng.randrange(samples), rng.randrange(gpus)
        if series["utilization_pct"][place, gpu] >= WORKING_PCT:
            yield place, gpu


def _works(series: Series, gpu: int) -> bool:
    """A rank that spins is busy by utilisation too, but moves no memory."""
    works = (series["utilization_pct"][:, gpu] >= WORKING_PCT) & (series["memory_utilization_pct"][:, gpu] != 0)
    return len(works) > 0 and works.mean() >= WORKING_SHARE


def series_of(records: list[Telemetry]) -> Series:
    gpus = 1 + max(gpu.index for record in records for gpu in record.gpus)
    series = {
        metric: np.full((len(records), gpus), np.nan)
        for metric in {name for record in records for name in record.metrics}
    }
    for row, record in enumerate(records):
        for metric, values in record.metrics.items():
            series[metric][row, [gpu.index for gpu in record.gpus]] = np.array(values, float)
    return series


def with_readings(record: Telemetry, series: Series, row: int) -> Telemetry:
    readings = {metric: values[row, [gpu.index for gpu in record.gpus]].tolist() for metric, values in series.items()}
    metrics = {metric: [None if math.isnan(each) else each for each in values] for metric, values in readings.items()}
    return record.model_copy(update={"metrics": metrics})
