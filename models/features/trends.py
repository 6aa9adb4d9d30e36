"""Signals that creep towards a limit over days, and when they would meet it.

Each is averaged over three hours, and a line is fitted to those averages, with older ones fading.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, known, of_peers, only, otherwise
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.features.limits import STORM_PER_HOUR, operating_limit

SPAN_H = 3.0
FADES_IN_H = 7 * 24.0
FIRST_SPANS = 8
# Neighbouring spans have correlated errors, so the fit's own error is too small by about half.
SURE_SIGMAS, RANGE_SIGMAS = 8.0, 4.0
# Where the driver gives up on remapping.
MAX_ROWS = 512

# What rises, and the least rise that matters: in °C, in e-folds of the rate, and in rows.
TRENDS = {"temperature": 4.0, "corrected_errors": 1.0, "remapped_rows": 3.0}
BOUNDS = ("soonest_h", "likely_h", "latest_h")

_EACH = Column(0, len(TRENDS))
COLUMNS = {
    "span": Column(),
    "total": _EACH,
    "seconds": _EACH,
    "headroom": Column(width=len(TRENDS)),
    # The fit's weighted sums, with times in hours before the latest span.
    **dict.fromkeys(("n", "t", "tt", "y", "ty", "yy"), _EACH),
}


def update_trends(window: Window, baselines: Baselines, state: GpuState) -> dict[str, Floats]:
    """Features for the windows that begin a span: the hours left, and 0 for a GPU that has no such trend."""
    span = np.floor(window.end / 3600 / SPAN_H)
    passed_h = (span - state["span"]) * SPAN_H
    state["span"] = span
    features = _close_span(passed_h[..., None], state) if (passed_h > 0).any() else {}

    # It is taken relative to the job's other ranks, which cancels the room and the program.
    temperature = only(baselines.power.steady & baselines.power.loaded, window.mean["temperature_c"])
    rows = window.latest["remapped_rows_uncorrected_total"]
    per_hour = window.corrected_errors * 3600 / window.elapsed
    now = np.stack([temperature - of_peers(window.same_job, temperature), per_hour, rows], -1)
    state["total"] += otherwise(now, 0) * window.seconds[..., None]
    state["seconds"] += known(now) * window.seconds[..., None]
    headroom_c = window.derive(operating_limit) - temperature
    headroom = np.stack([headroom_c, np.full(window.shape, np.nan), MAX_ROWS - rows], -1)
    state["headroom"] = otherwise(headroom, state["headroom"])
    return features


def _close_span(passed_h: Floats, state: GpuState) -> dict[str, Floats]:
    closes, shift_h = passed_h > 0, otherwise(passed_h, 0)
    value = only(closes & (state["seconds"] >= 900), state["total"] / state["seconds"])
    # Errors multiply, so their line is fitted to the logarithm.
    value[..., 1] = np.log1p(value[..., 1])
    headroom = state["headroom"]
    headroom[..., 1] = np.log1p(STORM_PER_HOUR) - value[..., 1]
    for name in ("total", "seconds"):
        state[name] *= ~closes

    n, t, tt, y, ty, yy = (state[name] * np.exp(-shift_h / FADES_IN_H) for name in ("n", "t", "tt", "y", "ty", "yy"))
    tt, ty, t = tt - 2 * shift_h * t + shift_h**2 * n, ty - shift_h * y, t - shift_h * n
    n, y, yy = n + known(value), y + otherwise(value, 0), yy + otherwise(value, 0) ** 2
    for name, total in zip(("n", "t", "tt", "y", "ty", "yy"), (n, t, tt, y, ty, yy), strict=True):
        state[name] = total

    spread = tt - t**2 / n
    slope = (ty - t * y / n) / spread
    error = np.sqrt(np.maximum(yy - y**2 / n - slope**2 * spread, 0) / (n - 2) / spread)
    rise = slope * np.sqrt(12 * spread / n)
    rises = (n >= FIRST_SPANS) & (slope > SURE_SIGMAS * error) & (rise >= list(TRENDS.values())) & (headroom > 0)
    # However straight the line has been, the future is known no better than this.
    uncertainty = np.maximum(RANGE_SIGMAS * error, slope / 4)
    return {
        f"trend.{name}.{bound}": only(closes, np.where(rises, headroom / (slope + side * uncertainty), 0))[..., place]
        for place, name in enumerate(TRENDS)
        for bound, side in zip(BOUNDS, (1, 0, -1), strict=True)
    }
