"""Signals that creep towards a limit over days, and when they would meet it.

Each is averaged over three hours, and a line is fitted to those averages, with older ones fading.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, among, known, only, otherwise
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.node.memory_errors import STORM_PER_HOUR
from gpuvigil.models.detectors.node.overheating import operating_limit
from gpuvigil.models.features.baselines import Expected

SPAN_H = 3.0
FADES_IN_H = 7 * 24.0
FIRST_SPANS = 8
# Neighbouring spans err alike, so the fit's own error is too small by about half.
SURE_SIGMAS, RANGE_SIGMAS = 8.0, 4.0
# Where the driver gives up on remapping.
MAX_ROWS = 512

# What rises, and the least rise that matters: in °C, in e-folds of the rate, and in rows.
TRENDS = {"temperature": 4.0, "corrected_errors": 1.0, "remapped_rows": 3.0}
BOUNDS = ("soonest_h", "likely_h", "latest_h")

_EACH = Remember(0, len(TRENDS))
REMEMBERS = {
    "span": Remember(),
    "total": _EACH,
    "seconds": _EACH,
    "headroom": Remember(width=len(TRENDS)),
    # The fit's weighted sums, with times in hours before the latest span.
    **dict.fromkeys(("n", "t", "tt", "y", "ty", "yy"), _EACH),
}


def follow_trends(window: Window, expected: Expected, memory: Memory) -> dict[str, Floats]:
    """Features for the windows that begin a span: the hours left, and 0 for a GPU that has no such trend."""
    span = np.floor(window.end / 3600 / SPAN_H)
    passed_h = (span - memory["span"]) * SPAN_H
    memory["span"] = span
    features = _close_span(passed_h[..., None], memory) if (passed_h > 0).any() else {}

    # Against the ranks of its own job, neither the room nor the program moves it.
    temperature = only(expected.power.steady & expected.power.loaded, window.mean["temperature_c"])
    rows = window.latest["remapped_rows_uncorrected_total"]
    per_hour = window.growth["ecc_corrected_total"] * 3600 / window.elapsed
    now = np.stack([temperature - among(window.same_job, temperature), per_hour, rows], -1)
    memory["total"] += otherwise(now, 0) * window.seconds[..., None]
    memory["seconds"] += known(now) * window.seconds[..., None]
    headroom_c = window.derive(operating_limit) - temperature
    headroom = np.stack([headroom_c, np.full(window.shape, np.nan), MAX_ROWS - rows], -1)
    memory["headroom"] = otherwise(headroom, memory["headroom"])
    return features


def _close_span(passed_h: Floats, memory: Memory) -> dict[str, Floats]:
    closes, shift_h = passed_h > 0, otherwise(passed_h, 0)
    value = only(closes & (memory["seconds"] >= 900), memory["total"] / memory["seconds"])
    # Errors multiply, so their line is fitted to the logarithm.
    value[..., 1] = np.log1p(value[..., 1])
    headroom = memory["headroom"]
    headroom[..., 1] = np.log1p(STORM_PER_HOUR) - value[..., 1]
    for name in ("total", "seconds"):
        memory[name] *= ~closes

    n, t, tt, y, ty, yy = (memory[name] * np.exp(-shift_h / FADES_IN_H) for name in ("n", "t", "tt", "y", "ty", "yy"))
    tt, ty, t = tt - 2 * shift_h * t + shift_h**2 * n, ty - shift_h * y, t - shift_h * n
    n, y, yy = n + known(value), y + otherwise(value, 0), yy + otherwise(value, 0) ** 2
    for name, total in zip(("n", "t", "tt", "y", "ty", "yy"), (n, t, tt, y, ty, yy), strict=True):
        memory[name] = total

    spread = tt - t**2 / n
    slope = (ty - t * y / n) / spread
    error = np.sqrt(np.maximum(yy - y**2 / n - slope**2 * spread, 0) / (n - 2) / spread)
    rise = slope * np.sqrt(12 * spread / n)
    rises = (n >= FIRST_SPANS) & (slope > SURE_SIGMAS * error) & (rise >= list(TRENDS.values())) & (headroom > 0)
    # However straight the line has been, the future is known no better than this.
    doubt = np.maximum(RANGE_SIGMAS * error, slope / 4)
    return {
        f"trend.{name}.{bound}": only(closes, np.where(rises, headroom / (slope + side * doubt), 0))[..., place]
        for place, name in enumerate(TRENDS)
        for bound, side in zip(BOUNDS, (1, 0, -1), strict=True)
    }
