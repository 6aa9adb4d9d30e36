"""What each reading of a GPU should be, from its own past and from what its job's other ranks did since.

A GPU's expected level moves as the median of its job's ranks moves, so a change that they make together is the
job's own. Every array has a first axis of readings.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, any_of, ewma, known, only, otherwise, quantile
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.samples import ByMetric
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.readings import Reading
from gpuvigil.schemas.metrics import METRICS

COLUMNS = {
    "level": Column(),
    "usual": Column(),  # where its own readings have been, whatever the job did
    # The last window's distance from the level, before and after the load is allowed for, and its recent average.
    "raw": Column(),
    "residual": Column(),
    "average": Column(0),
    "unlike": Column(0),  # the share by which it has lately differed from its ranks, or else from its past
    # The covariance of its changes with those of the load, and the variance of the load's.
    "with_load": Column(0),
    "load_variance": Column(0),
    "noise": Column(0),  # the variance from one window to the next
    "wander": Column(0),  # and that of the average
    "signal": Column(0),
    "windows": Column(0),
}

AVERAGED_S, LEARNING_S = 120.0, 1800.0
MOST_PER_WINDOW = 12.0  # in scatters, so that a short, large departure is soon forgotten
# Beyond this many scatters a GPU learns nothing.
SOUND = 2.5
FIRST_WINDOWS = 4
# Ranks follow a change of phase only to within this share of it.
PHASE_ERROR = 0.15
# A reading may differ by this much of the share by which the GPU's load does.
LOAD_ERROR = 0.5
LEAST_LOAD_CHANGE = 0.02
FULL_SPEED_PCT = 50.0
ALONE = 1.5  # a GPU with no ranks has nothing to show what the room does


class Levels(NamedTuple):
    signal: Floats  # in scatters
    observed: Floats
    expected: Floats
    ranks: Mask  # `[reading, node, a, b]` says that b is a healthy rank of a's job


class Table:
    """The readings' constants, as columns that broadcast over nodes and GPUs."""

    def __init__(self, readings: Sequence[Reading]) -> None:
        def column(field: str) -> Any:
            return np.array([getattr(reading.noise, field) for reading in readings])[:, None, None]

        self.readings = readings
        self.floor, self.share, self.below, self.above = map(column, ("floor", "share", "below", "above"))
        self.is_physical: Mask = column("is_physical")
        self.is_heat: Mask = np.array([reading.unit.symbol == "°C" for reading in readings])[:, None, None]
        ranges = [
            METRICS[reading.metric][1:3] if reading.metric in METRICS else (-np.inf, np.inf) for reading in readings
        ]
        self.low, self.high = np.transpose(ranges)[..., None, None]
        self.place = {reading.name: place for place, reading in enumerate(readings)}

    @cached_property
    def load(self) -> list[int]:
        """For each reading, the place of the one that stands for the load: the power, or for that the utilisation."""
        return [self.place["utilization" if reading.name == "power" else "power"] for reading in self.readings]

    def stack(self, feature: ByMetric) -> Floats:
        return np.array([feature[reading.metric] for reading in self.readings])

    def least_scatter(self, level: Floats) -> Floats:
        scatter: Floats = np.hypot(self.floor, self.share * level)
        return scatter


def of_ranks(ranks: Mask, values: Floats) -> Floats:
    return quantile(only(ranks, values[..., None, :]), 0.5)


def update(window: Window, table: Table, works: Mask, same_job: Mask, is_odd: Mask, state: GpuState) -> Levels:
    """A GPU that `is_odd` in any way is no reference for its ranks."""
    offset = np.array(
        [
            window.mean[reading.noise.gap_to] if reading.noise.gap_to else np.zeros(window.shape)
            for reading in table.readings
        ]
    )
    read = only(works, table.stack(window.mean) - offset)
    # This clock is read at the window's end, and the driver lowers it whenever the load is light.
    read[table.place["memory_clock"], ~(window.latest["utilization_pct"] >= FULL_SPEED_PCT)] = np.nan
    ranks = same_job & (known(read) & ~is_odd)[..., None, :]
    is_alone = ~any_of(same_job & known(read)[..., None, :])
    theirs, usual, before = of_ranks(ranks, read), otherwise(state["usual"], read), otherwise(state["level"], read)

    common = _common_move(read - before, ranks, np.abs(state["signal"]) < SOUND)
    level = before + np.where(is_alone & table.is_physical, 0, common)
    by_load = _part_from_load(window, table, read - level, read[table.load], state)
    now = read - by_load

    # A GPU is not blamed for staying where it was while most ranks moved, nor for coming closer to them.
    low, high = np.fmin(np.fmin(level, usual), theirs), np.fmax(np.fmax(level, usual), theirs)
    least = table.least_scatter(theirs)
    lowest, highest = theirs - table.below * least, theirs + table.above * least
    sound = np.fmax(low, lowest), np.fmin(high, highest)
    nearest = np.clip(now, *sound)
    # The load can excuse a departure, but never make one: its part is only an estimate.
    as_read = read - np.clip(read, *sound)
    distance = np.clip(now - nearest, np.minimum(as_read, 0), np.maximum(as_read, 0))

    weight, reference = _averaging(window), otherwise(theirs, usual)
    state["unlike"] = unlike = ewma(state["unlike"], 2 * (read - reference) / np.fmax(read + reference, 1e-9), weight)
    scatter = np.sqrt(
        (table.least_scatter(nearest) * np.where(is_alone, ALONE, 1)) ** 2
        + np.maximum(state["wander"], state["noise"] * weight / (2 - weight))
        + (PHASE_ERROR * (level - usual)) ** 2
        + (LOAD_ERROR * _unlike_load(table, unlike) * (nearest + offset)) ** 2
    )
    is_judged = known(now - level) & np.where(is_alone, table.is_physical, known(theirs))
    departure = only(is_judged, np.clip(distance / scatter, -MOST_PER_WINDOW, MOST_PER_WINDOW))
    state["signal"] = signal = ewma(state["signal"], departure, weight)
    _learn(window, now, level, scatter, departure, state)

    expected = np.where((level < lowest) | (level > highest), theirs, level + by_load) + offset
    return Levels(only(is_judged, signal), read + offset, np.clip(expected, table.low, table.high), ranks)


def _learn(window: Window, now: Floats, level: Floats, scatter: Floats, departure: Floats, state: GpuState) -> None:
    residual = now - level
    state["windows"] = windows = state["windows"] + known(residual)
    is_early = windows <= FIRST_WINDOWS
    signal = np.where(is_early, 0, state["signal"])
    rate = np.where(known(residual) & (np.abs(signal) < SOUND), _learning_rate(window, windows), 0)
    # A fault that comes on slowly must not become the norm, so learning slows as the signal grows.
    slowly = rate / (1 + signal**2) ** 2
    # The first windows of a sudden one come before the signal has grown, so each counts only so far.
    reach = np.where(is_early, np.inf, SOUND * scatter)
    counted = np.clip(residual, -reach, reach)

    state["level"] = otherwise(level + slowly * counted, state["level"])
    state["usual"] = ewma(state["usual"], only(~(np.abs(departure) >= SOUND), now), slowly)
    state["noise"] = ewma(state["noise"], np.minimum((residual - state["residual"]) ** 2 / 2, 4 * reach**2), rate)
    state["average"] = average = ewma(state["average"], counted, _averaging(window))
    state["wander"] = ewma(state["wander"], average**2, slowly)
    state["residual"] = residual


def _part_from_load(window: Window, table: Table, residual: Floats, load: Floats, state: GpuState) -> Floats:
    """Samples catch each rank at another point of a step, and its readings then rise and fall with its load.

    How closely is learned from the changes between windows, which a lasting fault does not enter.
    """
    change, state["raw"] = residual - state["raw"], residual
    covariance, variance = state["with_load"], state["load_variance"] + (LEAST_LOAD_CHANGE * load) ** 2
    # The step at which a fault begins is no evidence of how the readings go together, so a large one is cut down.
    of_load = np.minimum(3**2 * variance / change[table.load] ** 2, 1) * change[table.load] / 2
    of_load = only(~any_of(np.abs(state["signal"]) >= SOUND, 0) & known(change), of_load)
    rate = _learning_rate(window, state["windows"] + 1)
    state["with_load"] = ewma(covariance, of_load * change, rate)
    state["load_variance"] = ewma(state["load_variance"], of_load * change[table.load], rate)
    return otherwise(covariance / variance * residual[table.load], 0)


def _averaging(window: Window) -> Floats:
    return np.minimum(window.seconds / AVERAGED_S, 0.5)


def _learning_rate(window: Window, windows: Floats) -> Floats:
    """A plain mean at first."""
    return np.maximum(1 / np.maximum(windows, 1), np.minimum(window.seconds / LEARNING_S, 0.1))


def _common_move(move: Floats, ranks: Mask, is_sound: Mask) -> Floats:
    """The median. A tie goes to no move, so that it takes more than half of the ranks to speak for the job."""
    own = only(is_sound, move)[..., None]
    votes = np.concatenate([only(ranks, move[..., None, :]), own], -1)
    count = known(votes).sum(-1, keepdims=True)
    return quantile(np.concatenate([votes, only((count % 2 == 0) & (count > 0), 0.0)], -1), 0.5)


def _unlike_load(table: Table, unlike: Floats) -> Floats:
    """For each reading, the share by which it may differ because its GPU was given more or less to do."""
    utilization, power, memory = (table.place[name] for name in ("utilization", "power", "memory_temperature"))
    size = np.abs(unlike)
    share = np.broadcast_to(np.maximum(size[utilization], size[power] / 2), unlike.shape).copy()
    # These two are the load, so they explain each other only as far as they agree.
    agree = unlike[utilization] * unlike[power] > 0
    share[[utilization, power]] = 2 * np.minimum(size[utilization], size[power]) * agree
    # Memory warms by a few degrees with its own work, and not in proportion to its temperature.
    share[memory] = 0.2 * np.maximum(share[memory], size[table.place["memory_activity"]])
    # A lower power state slows the core as well as the memory.
    share[table.place["memory_clock"]] = 2 * size[table.place["core_clock"]]
    return share
