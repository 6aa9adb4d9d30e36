"""Running averages of each GPU's readings over hours and days, and the predictor's inputs that come from them.

They are the columns of one array, with a row for each GPU.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, ewma, known, only, otherwise
from gpuvigil.models.features.baselines.hot_spot import ROOM_C
from gpuvigil.models.forecast.inputs import STEADY_RISE, WARMING, Values
from gpuvigil.models.forecast.past import Rows
from gpuvigil.schemas.units import DAY_S, HOUR_S

FEATURES = (
    "ecc_corrected_total.rate",
    "remapped_rows_uncorrected_total.latest",
    "temperature_c.mean",
    "temperature_c.expected",
    "power_w.mean",
)
WIDTH = 10
REMAPPED, REMAPPED_AT, QUICK_ERRORS, ERRORS, SLOW_ERRORS, RESIDUAL, USUAL, COMPARED_S, HEAT, SLOW_HEAT = range(WIDTH)
_ERRORS_OVER_S = {QUICK_ERRORS: HOUR_S, ERRORS: 4 * HOUR_S, SLOW_ERRORS: DAY_S}
_HEAT_OVER_S = {HEAT: 4 * HOUR_S, SLOW_HEAT: DAY_S}

# The few errors an hour of a healthy GPU come by chance, and how they change means nothing.
MANY_ERRORS = 20
# A GPU barely warmer than the room says little about its cooling. A window's weight grows between these two rises.
LEAST_RISE_C, FULL_RISE_C = 15.0, 35.0
LIKE_DRAW = 0.1
# A GPU's usual heat among its node's GPUs is first estimated over the first period, then averaged over the second.
USUAL_AFTER_S, USUAL_OVER_S = 6 * HOUR_S, 7 * DAY_S
# Limits how far one window raises that average, so that a slow fault is not learned as normal.
MOST_PULL = 0.05


def update(table: Floats, readings: Floats, span_s: Floats, nodes: Rows, now: float) -> None:
    """Takes one window of each row's GPU. `readings` follow `FEATURES`, and `nodes` numbers each row's, in order."""
    column, (rate, remapped, temperature, expected, power) = table.T, readings
    column[REMAPPED_AT, remapped > column[REMAPPED]] = now
    column[REMAPPED] = otherwise(remapped, column[REMAPPED])
    for place, over_s in _ERRORS_OVER_S.items():
        _move(column[place], np.maximum(rate, 0) * HOUR_S, span_s / over_s)

    # Poor cooling multiplies the rise above the room, so heat is counted in shares of that.
    rise_c, expected_c = np.maximum(temperature - ROOM_C, 1), np.maximum(expected - ROOM_C, 1)
    _move(column[RESIDUAL], np.clip(rise_c / expected_c - 1, -0.5, 1), _loaded(span_s, expected_c) / _HEAT_OVER_S[HEAT])
    _compare_heat(column, rise_c, power, span_s, nodes)


def _compare_heat(column: Floats, rise_c: Floats, power: Floats, span_s: Floats, nodes: Rows) -> None:
    """Compares heat with the node's other GPUs at similar power, which cancels out the room and the workload."""
    peers_c, peers_w = _node_medians(rise_c, nodes), _node_medians(power, nodes)
    is_alike = (np.abs(power - peers_w) < LIKE_DRAW * peers_w) & (peers_c >= LEAST_RISE_C)
    standing = only(is_alike, np.log(rise_c / peers_c))
    loaded_s = only(known(standing), _loaded(span_s, peers_c))
    column[COMPARED_S] = otherwise(column[COMPARED_S], 0) + otherwise(loaded_s, 0)
    departure, is_settled = standing - otherwise(column[USUAL], 0), column[COMPARED_S] > USUAL_AFTER_S
    for place, over_s in _HEAT_OVER_S.items():
        _move(column[place], only(is_settled, departure), loaded_s / over_s)
    pull = np.where(is_settled, np.minimum(departure, MOST_PULL), departure)
    step = pull * np.minimum(loaded_s / np.clip(column[COMPARED_S], 1, USUAL_OVER_S), 1)
    column[USUAL] = otherwise(column[USUAL], 0) + otherwise(step, 0)


def forget_symptoms(table: Floats, rows: list[int]) -> None:
    """Resets the averages after a fault, since they do not describe the repaired GPU."""
    table[np.ix_(rows, [*_ERRORS_OVER_S, *_HEAT_OVER_S, RESIDUAL])] = 0


def values(table: Floats, now: float) -> Values:
    column = table.T
    errors, heat = only(column[ERRORS] >= MANY_ERRORS, column[ERRORS]), np.expm1(column[HEAT])
    surge, warming = column[QUICK_ERRORS] / errors, only(heat >= 0.1, column[HEAT] - column[SLOW_HEAT])
    return {
        "errors_per_hour": column[ERRORS],
        "error_surge": surge,
        "error_growth": errors / (column[SLOW_ERRORS] + 1),
        "rising_errors_per_hour": only((surge >= STEADY_RISE[0]) & (surge < STEADY_RISE[1]), column[QUICK_ERRORS]),
        "remapped_rows": column[REMAPPED],
        "remapped_s": now - column[REMAPPED_AT],
        "residual_pct": 100 * column[RESIDUAL],
        "heat_pct": 100 * heat,
        "warming_pct": 100 * warming,
        "rising_heat_pct": 100 * only(warming >= WARMING, heat),
    }


def _loaded(span_s: Floats, rise_c: Floats) -> Floats:
    loaded_s: Floats = span_s * np.minimum(rise_c / FULL_RISE_C, 1) ** 2
    return loaded_s


def _move(average: Floats, latest: Floats, time_constants: Floats) -> None:
    """An average starts at 0, so that one window's reading does not stand for hours."""
    average[:] = ewma(otherwise(average, 0), latest, -np.expm1(-time_constants))


def _node_medians(readings: Floats, nodes: Rows) -> Floats:
    """For each GPU, the lower median of its node, if at least three there have a reading."""
    ordered = readings[np.lexsort((readings, nodes))]
    counts = np.bincount(nodes, known(readings)).astype(np.intp)[nodes]
    return only(counts >= 3, ordered[np.searchsorted(nodes, nodes) + np.maximum(counts - 1, 0) // 2])
