"""How far a reading should have moved since it last did. Every array has a first axis of readings."""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, known, only, otherwise
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines.hot_spot import ROOM_C
from gpuvigil.models.features.baselines.power import PowerBaseline
from gpuvigil.models.features.baselines.ranks import Table, of_ranks

COLUMNS = {
    "latest": Column(),
    "missed": Column(0),
    "power_w": Column(),
    # In how many windows in a row it last moved, by how much in the last of them, and the windows since.
    "moves": Column(0),
    "last_move": Column(0),
    "still": Column(0),
}

# A reading on the edge of two values flickers by a step, and its neighbour need not.
FLICKER_C, FLICKER_OF_POWER = 0.7, 0.01
SCATTER_C = 1.0
# A temperature shows at least this share of a lasting change of power within a window.
FOLLOWS_AT_ONCE = 0.3
# In scatters, so that one change that a sensor happens to miss is not enough.
MOST_PER_WINDOW, MOST = 3.0, 16.0
FEWEST_MOVES, MOST_MOVES = 5, 30


class Stuck(NamedTuple):
    signal: Floats
    missed: Floats


def update(window: Window, table: Table, works: Mask, ranks: Mask, load: PowerBaseline, state: GpuState) -> Stuck:
    mean, highest, lowest, latest = (
        only(works, table.stack(feature)) for feature in (window.mean, window.highest, window.lowest, window.latest)
    )
    state.reset(~known(mean) | window.after_gap)
    moved = np.maximum(highest, otherwise(state["latest"], highest)) - np.fmin(lowest, state["latest"])
    power, theirs = table.place["power"], of_ranks(ranks, moved)
    per_watt = np.maximum(mean - ROOM_C, 0) / mean[power]
    # Its ranks' heat says what its own should do only as far as its own power moved too.
    alone = FOLLOWS_AT_ONCE * per_watt * np.abs(load.smoothed - state["power_w"])
    of_heat = otherwise(np.minimum(theirs, per_watt * moved[power]), alone) - FLICKER_C
    due = np.where(table.is_heat, of_heat, theirs - FLICKER_OF_POWER * mean)

    scatter = np.where(table.is_heat, SCATTER_C, table.least_scatter(mean))
    missed = (state["missed"] + np.clip(otherwise(due, 0), 0, MOST_PER_WINDOW * scatter)) * (moved == 0)
    state["missed"], state["latest"], state["power_w"] = missed, latest, load.smoothed
    signal = np.fmax(only(known(due), missed / scatter), _by_own_past(moved, latest, table, state))
    return Stuck(np.minimum(signal, MOST), np.maximum(missed, state["still"] * state["last_move"] * ~table.is_heat))


def _by_own_past(moved: Floats, latest: Floats, table: Table, state: GpuState) -> Floats:
    """A power reading with decimals never repeats under load. A temperature or a whole number may settle for hours."""
    is_still = moved == 0
    state["moves"] = moves = np.where(is_still, state["moves"], np.where(state["still"] > 0, 0, state["moves"]) + 1)
    state["last_move"] = np.where(moved > 0, moved, state["last_move"])
    state["still"] = still = (state["still"] + 1) * is_still
    # By the rule of succession, each still window had a chance of one in `moves` + 2.
    deviations = np.sqrt(2 * still * np.log(np.minimum(moves, MOST_MOVES) + 2))
    return only(known(moved) & ~table.is_heat, deviations * ((moves >= FEWEST_MOVES) & (latest % 1 > 0)))
