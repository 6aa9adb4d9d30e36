"""Three models of a cohort's healthy points, and the one score that they give together."""

import zlib
from collections.abc import Sequence

import numpy as np

from gpuvigil.models.anomaly.river_model import Scorer, river_scorer
from gpuvigil.models.core.arrays import Floats
from gpuvigil.models.settings import AnomalySettings

# Noise of this size is added to the reference. The models can then score before they have learned, and a signal
# that has been flat so far does not make its first movement look enormous.
LEAST_SCATTER = 0.7
# Each model's scores are put on the scale of a standard normal variable, by these two quantiles of both.
QUANTILES, NORMAL_GAP = (0.5, 0.99), 2.326


def z_score(reference: Floats) -> Scorer:
    """The furthest single signal. It finds a large shift in one signal of many."""
    scatter = np.maximum(1.4826 * np.median(np.abs(reference), 0), LEAST_SCATTER)
    return lambda points: np.abs(points / scatter).max(-1, keepdims=True)


def mahalanobis(reference: Floats, groups: Sequence[Sequence[int]]) -> Scorer:
    """It finds ordinary values that do not go together: among all signals, and in each group, where fewer dilute it."""
    covariance, whitenings = reference.T @ reference / len(reference), []
    for columns in (range(len(covariance)), *groups):
        variances, directions = np.linalg.eigh(covariance[np.ix_(columns, columns)])
        whitening = np.zeros((len(covariance), len(columns)))
        whitening[list(columns)] = directions / np.sqrt(np.maximum(variances, LEAST_SCATTER**2))
        whitenings.append(whitening)
    starts, joined = np.cumsum([0, *(each.shape[1] for each in whitenings[:-1])]), np.hstack(whitenings)
    return lambda points: np.sqrt(np.add.reduceat((points @ joined) ** 2, starts, -1))


def build_models(settings: AnomalySettings, reference: Floats, groups: Sequence[Sequence[int]]) -> dict[str, Scorer]:
    return {
        "z-score": z_score(reference),
        "covariance": mahalanobis(reference, groups),
        # Trees assume no distribution, so they find regions where the cohort has no points.
        "trees": river_scorer(settings, reference, groups),
    }


class Ensemble:
    def __init__(
        self, settings: AnomalySettings, reference: Floats, signals: Sequence[str], groups: Sequence[Sequence[int]]
    ) -> None:
        noise = [np.random.RandomState(zlib.crc32(name.encode())).standard_normal(len(reference)) for name in signals]
        reference = reference + LEAST_SCATTER * np.transpose(noise)
        self._models = [_comparable(model, reference) for model in build_models(settings, reference, groups).values()]

    def score(self, points: Floats) -> Floats:
        scores: Floats = np.mean([model(points) for model in self._models], 0)
        return scores


def _comparable(model: Scorer, reference: Floats) -> Scorer:
    """The highest of its groups' scores. Each group is scaled, and then the highest is, since it has more chances."""
    of_groups = _scaled(model, reference)
    return _scaled(lambda points: of_groups(points).max(-1), reference)


def _scaled(model: Scorer, reference: Floats) -> Scorer:
    middle, rare = np.quantile(model(reference), QUANTILES, 0)
    gain = np.divide(NORMAL_GAP, rare - middle, out=np.zeros_like(middle), where=rare > middle)
    return lambda points: gain * (model(points) - middle)
