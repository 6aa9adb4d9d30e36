"""What is normal for one model of GPU in one cluster: River's half-space trees, and a PCA."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from gpuvigil.models.anomaly.signals import SIGNALS
from gpuvigil.models.arrays import Floats, Mask, StoredFloats

WINDOW = 250
TREES = 25
HEIGHT = 8
SEED = 0
# A fixed number, so that a large fleet, or a sick one, cannot overwrite the model at once.
LEARNED_PER_WINDOW = 2
# The trees split this range of each signal.
REACH = 6.0
RARE_QUANTILE = 0.95


def _prior() -> Floats:
    """Signals are scaled to unit scatter, so the model can judge before it has learned anything."""
    return np.random.RandomState(SEED).standard_normal((WINDOW, len(SIGNALS))) * 0.7


class _Trees:
    """Half-space trees score by their last full window, so they are rebuilt from it and never stored."""

    def __init__(self, reference: Floats) -> None:
        # River takes a second to load, and most runs never get this far.
        from river.anomaly import HalfSpaceTrees

        limits = dict.fromkeys(SIGNALS, (-REACH, REACH))
        self._model = HalfSpaceTrees(TREES, HEIGHT, len(reference), limits, SEED)  # type: ignore[arg-type]
        for point in reference:
            self._model.learn_one(_named(point))
        self._rare_above = float(np.quantile([self._score(point) for point in reference], RARE_QUANTILE))

    def find_rare(self, point: Floats) -> bool:
        return self._score(point) > self._rare_above

    def _score(self, point: Floats) -> float:
        return float(self._model.score_one(_named(point)))


def _named(point: Floats) -> dict[str, float]:
    return dict(zip(SIGNALS, point.tolist(), strict=True))


class _Components:
    """Reconstruction error, plus the distance along the components, each in its own scatter."""

    def __init__(self, reference: Floats) -> None:
        variances, directions = np.linalg.eigh(reference.T @ reference / len(reference))
        # A signal that has been flat so far must not make its first wobble look enormous.
        principal = variances > 1
        self._directions, self._variances = directions[:, principal], variances[principal]

    def distance(self, points: Floats) -> Floats:
        along = points @ self._directions
        error = points - along @ self._directions.T
        distance: Floats = np.sqrt((error**2).sum(-1) + (along**2 / self._variances).sum(-1))
        return distance


@dataclass
class Cohort:
    signals: list[str] = field(default_factory=lambda: list(SIGNALS))
    reference: StoredFloats = field(default_factory=_prior)
    upcoming: list[list[float]] = field(default_factory=list)
    turn: int = 0

    def distance(self, points: Floats) -> Floats:
        return self._components.distance(points)

    def trees_agree(self, point: Floats) -> bool:
        return self._trees.find_rare(point)

    def learn(self, points: Floats, sound: Mask) -> None:
        candidates = points[sound]
        for _ in range(min(LEARNED_PER_WINDOW, len(candidates))):
            # A large prime stride visits every GPU in turn, whatever their number.
            self.turn += 1
            self.upcoming.append(candidates[self.turn * 104_729 % len(candidates)].tolist())
        if len(self.upcoming) >= WINDOW:
            self.reference, self.upcoming = np.array(self.upcoming), []
            vars(self).pop("_trees", None)
            vars(self).pop("_components", None)

    @cached_property
    def _trees(self) -> _Trees:
        return _Trees(self.reference)

    @cached_property
    def _components(self) -> _Components:
        return _Components(self.reference)
