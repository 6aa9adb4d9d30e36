"""Page's CUSUM test, which says when noisy scores are enough to be sure of a fault.

Each window adds the log-likelihood ratio of "the true score is 1.4" against "it is 0.6". That ratio shrinks as
the scores scatter, so noisy or sparse data needs more windows, and no detector has to know its sampling rate.
It works alike on single numbers and on arrays.
"""

import numpy as np

from gpuvigil.models.core.arrays import otherwise
from gpuvigil.models.core.debounce import Numbers

SEPARATION = 1.4 - 0.6
# Even a GPU that always scores 0.6 gets this far by chance only once in more than e**9, or 8,000, windows.
CERTAIN = 9.0
# Real readings have outliers, which the normal distribution lacks. So a score counts as at most this far
# from 1, and it takes three windows to be certain.
FURTHEST = 1.5
MOST_PER_WINDOW = CERTAIN / 3
LEAST_VARIANCE = 0.1**2


def bounded(score: Numbers) -> Numbers:
    return np.clip(score, 1 - FURTHEST, 1 + FURTHEST)


def add_evidence(evidence: Numbers, score: Numbers, variance: Numbers) -> Numbers:
    """`variance` is that of one window's score. A score of NaN changes nothing."""
    ratio = SEPARATION * (bounded(score) - 1) / np.fmax(variance, LEAST_VARIANCE)
    return np.clip(evidence + otherwise(np.minimum(ratio, MOST_PER_WINDOW), 0), 0, CERTAIN + MOST_PER_WINDOW)


def steadied(score: Numbers, evidence: Numbers) -> Numbers:
    """The score for the debouncer. One window's luck neither starts the hold time nor interrupts it."""
    return np.where(evidence >= MOST_PER_WINDOW, np.maximum(score, 1), np.where(score >= 1, np.nan, score))
