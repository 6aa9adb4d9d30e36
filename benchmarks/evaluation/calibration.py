"""Whether forecasts come true as often as they say."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from benchmarks.evaluation.report import row
from gpuvigil.models.forecast.scorecard import EDGES


def calibration(probabilities: np.ndarray, outcomes: np.ndarray) -> Iterator[str]:
    ranges = np.searchsorted(EDGES[1:-1], probabilities, "right")
    groups = {
        f"{100 * low:g} to {100 * high:g} %": ranges == place for place, (low, high) in enumerate(pairwise(EDGES))
    }
    yield row("Forecast", "Forecasts", "Their mean", "Came true")
    yield row(*["---"] * 4)
    for name, own in (groups | {"All": ranges >= 0}).items():
        if own.any():
            yield row(
                name, f"{own.sum():,}", *(f"{100 * each[own].mean():.2f} %" for each in (probabilities, outcomes))
            )
    yield ""


def log_loss(probabilities: np.ndarray | float, outcomes: np.ndarray) -> float:
    return float(-np.log(np.where(outcomes, probabilities, 1 - probabilities)).mean())
