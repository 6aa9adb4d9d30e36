"""How much a reading swings, against how much its ranks' readings do, its own did, or its power explains.

A swing takes in periods from two samples to several minutes. Every array has a first axis of readings.
"""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core import arrays
from gpuvigil.models.core.arrays import Floats, Mask, ewma, known, only, otherwise, quantile
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines.heat import unseen_heat
from gpuvigil.models.features.baselines.hot_spot import ROOM_C
from gpuvigil.models.features.baselines.ranks import LEARNING_S, SOUND, Table, of_ranks
from gpuvigil.models.features.signals import HARMLESS

# Each is kept for the reading itself, and for what is left of a temperature once its ranks' is taken away.
OWN, APART = 0, 1
COLUMNS = {
    "trend": Column(width=2),
    # The average spread within windows, and how far their means lie above and below the trend.
    "within": Column(0, 2),
    "above": Column(0, 2),
    "below": Column(0, 2),
    "usual": Column(width=2),
    "windows": Column(0, 2),
}

TREND_S, AVERAGED_S = 180.0, 160.0
# With no ranks, only time can show how much the room itself swings.
FIRST_WINDOWS, FIRST_ALONE_S = 6, 600.0
# Healthy swings scatter by this much, plus a share of the swing that is expected.
SCATTER_C, SCATTER_OF_LEVEL, SCATTER_OF_SWING = 0.3, 0.5, 0.25
# In scatters. A brief dip is caught by one rank's samples and missed by another's, so a swing must recur to count.
MOST_PER_WINDOW = 8.0
# The share of a change of power that a temperature shows within a few windows.
FOLLOWS = 0.5
# Two heat sinks differ by this share in how they follow the same load.
UNLIKE_RANKS = 0.15
# A fan's control and a room's air conditioning move a temperature by this root mean square.
LEAST_SWING_C = 2.5
BURSTY_PCT = 12.0


class Swings(NamedTuple):
    signal: Floats
    observed: Floats
    expected: Floats


def update(window: Window, table: Table, works: Mask, ranks: Mask, state: GpuState) -> Swings:
    mean, spread = (only(works, table.stack(feature)) for feature in (window.mean, window.spread))
    # Averages are comparable only if they began together, so a GPU starts again when its ranks do.
    state.reset(~known(mean) | window.after_gap | (of_ranks(ranks, state["windows"][..., OWN]) == 0))
    trend = otherwise(state["trend"][..., OWN], mean)
    scatter = np.where(
        table.is_heat, SCATTER_C * (1 + window.derive(unseen_heat)), SCATTER_OF_LEVEL * table.least_scatter(mean)
    )
    most = otherwise(of_ranks(ranks, np.hypot(spread, mean - trend)), np.inf) + MOST_PER_WINDOW * scatter
    mean_apart, spread_apart = _apart_from_ranks(window, table, trend, ranks)
    spreads = np.stack([spread, spread_apart], -1)
    swings, usual = _swings(window, np.stack([mean, mean_apart], -1), spreads, most, state), state["usual"]

    swing, power = swings[..., OWN], table.place["power"]
    theirs, per_watt = of_ranks(ranks, swing), FOLLOWS * np.maximum(mean - ROOM_C, 0) / mean[power]
    among_ranks = theirs + per_watt * np.maximum(swing[power] - theirs[power], 0)
    # Ranks warm alike. Any other reading may swing on one rank by design.
    of_heat = otherwise(among_ranks, np.maximum(usual[..., OWN], per_watt * swing[power]))
    expected = np.where(table.is_heat, of_heat, np.maximum(theirs, usual[..., OWN]))
    expected += _from_load(table, only(~table.is_heat, mean), np.maximum(swing - theirs, 0) / mean)
    signal = np.maximum(swing - expected, 0) / np.hypot(scatter, SCATTER_OF_SWING * expected)

    # Under a load that swings, a swing of its own adds little to the whole, but stands out against the ranks.
    # Two ranks differ from each other alike, so it counts only for the one that moves more.
    apart = np.minimum(swings[..., APART], 1.5 * np.sqrt(np.maximum(swing**2 - expected**2, 0)))
    error = np.hypot(scatter + SCATTER_OF_SWING * usual[..., APART], UNLIKE_RANKS * expected)
    signal = np.fmax(signal, (apart - usual[..., APART]) / error)
    is_small = swing**2 - expected**2 < LEAST_SWING_C**2
    # Samples miss most of a bursty load, and the heat does not.
    is_bursty = swing[table.place["utilization"]] > BURSTY_PCT
    signal = np.where(table.is_heat & (is_small | is_bursty), np.minimum(signal, HARMLESS), signal)

    state["windows"] = windows = state["windows"] + known(swings)
    learned = ewma(usual, only(~(signal >= SOUND)[..., None], swings), window.seconds[..., None] / LEARNING_S)
    is_early = (windows <= FIRST_WINDOWS) | (
        ~known(theirs)[..., None] & (windows * window.seconds[..., None] <= FIRST_ALONE_S)
    )
    # The averages start from nothing, so at first the latest window's spread stands in.
    state["usual"] = np.where(is_early, np.fmax(swings, spreads), learned)
    return Swings(signal, swing, expected)


def _from_load(table: Table, mean: Floats, excess: Floats) -> Floats:
    """Work that comes and goes on one rank swings all its readings by a like share. No reading explains itself."""
    utilization, power = table.place["utilization"], table.place["power"]
    share = np.broadcast_to(excess[utilization], mean.shape).copy()
    share[utilization] = 2 * excess[power]
    return otherwise(share * mean, 0)


def _apart_from_ranks(window: Window, table: Table, trend: Floats, ranks: Mask) -> tuple[Floats, Floats]:
    """The mean and spread of each temperature less its ranks' median, sample by sample."""
    heat = np.flatnonzero(table.is_heat)
    series = np.array([window.series[table.readings[at].metric] for at in heat.tolist()]) - trend[heat, ..., None]
    theirs = quantile(only(ranks[heat][..., None, :], series.swapaxes(-1, -2)[:, :, None]), 0.5)
    mean, spread = np.full((2, *trend.shape), np.nan)
    mean[heat], spread[heat] = arrays.mean(series - theirs), arrays.spread(series - theirs)
    return mean, spread


def _swings(window: Window, mean: Floats, spread: Floats, most: Floats, state: GpuState) -> Floats:
    seconds, away = window.seconds[..., None], mean - otherwise(state["trend"], mean)
    state["trend"] = ewma(state["trend"], mean, np.minimum(seconds / TREND_S, 0.5))
    for part, size in (("within", spread), ("above", away), ("below", -away)):
        state[part] = ewma(state[part], np.clip(size, 0, most[..., None]), np.minimum(seconds / AVERAGED_S, 0.3))
    # A step leaves its trend behind on one side only, and is no swing. The factor gives a sine its root mean square.
    return only(known(mean), np.hypot(state["within"], 2.2 * np.sqrt(state["above"] * state["below"])))
