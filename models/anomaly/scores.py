"""What the models share: the scale of their scores, the sequential test, and the alert budget.

A GPU's score is that of its surest model, so one is enough.
"""

import math

from gpuvigil.models.core.debounce import Hold
from gpuvigil.schemas.units import DAY_S

MODELS = 2
# A score below this share of the threshold is normal.
NORMAL_BELOW = 0.7
SURE_FROM = 1.5
HOLD_SAMPLES = 12
THRESHOLD_STEP = 1.08
# Each model is another chance of a rare score, which Bonferroni's correction allows for.
CORRECTION = math.log10(MODELS)


def adapted(threshold: float, lowest: float, incidents: int, gpu_s: float, per_100_gpu_days: float) -> float:
    """Each incident raises a threshold and GPU time lowers it, so it settles where tickets come at the given rate."""
    budgeted = gpu_s / DAY_S * per_100_gpu_days / 100
    return max(threshold * math.pow(THRESHOLD_STEP, incidents - budgeted), lowest)


def sequential_test(fire_s: float, resolve_s: float) -> Hold:
    """A CUSUM of the time above the threshold. Scores are noisy, so a normal window only takes some of that back."""
    return Hold(
        fire_s=fire_s,
        fire_samples=HOLD_SAMPLES,
        resolve_s=resolve_s,
        resolve_samples=HOLD_SAMPLES,
        sound_below=NORMAL_BELOW,
        sound_cancels=2,
        borderline_cancels=0.5,
        fire_slack=0,
        resolve_slack=0,
    )


def weight_of(ratio: float) -> float:
    """How much a window counts in the test, by its score over the threshold. One that is barely above counts less."""
    return min((ratio - NORMAL_BELOW) / (SURE_FROM - NORMAL_BELOW), 1) if ratio >= 1 else 1
