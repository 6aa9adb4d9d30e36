"""What is normal for one model of GPU in one cluster, learned from a moving sample of its sound GPUs."""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, StoredFloats
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.features.signals import SIGNALS
from gpuvigil.models.online.river_model import WINDOW, RiverModel
from gpuvigil.models.settings import AnomalySettings

# A fixed number, so that a large fleet, or a faulty one, cannot overwrite the model at once.
LEARNED_PER_WINDOW = 2

FIRST_THRESHOLD = 4.0
LOWEST_THRESHOLD = 3.5
THRESHOLD_STEP = 1.08


def _prior() -> Floats:
    """Signals are scaled to the scatter of sound GPUs, so the models can score before they have learned."""
    return np.random.RandomState(0).standard_normal((WINDOW, len(SIGNALS))) * 0.7


class _Components:
    """A PCA's reconstruction error, plus the distance along its components, each in its own scatter."""

    def __init__(self, reference: Floats) -> None:
        variances, directions = np.linalg.eigh(reference.T @ reference / len(reference))
        # A signal that has been flat so far must not make its first movement look enormous.
        principal = variances > 1
        self._directions, self._variances = directions[:, principal], variances[principal]

    def distance(self, points: Floats) -> Floats:
        along = points @ self._directions
        error = points - along @ self._directions.T
        distance: Floats = np.sqrt((error**2).sum(-1) + (along**2 / self._variances).sum(-1))
        return distance


@state
class Cohort:
    signals: list[str] = stored("signals", factory=lambda: list(SIGNALS))
    reference: StoredFloats = stored("reference", factory=_prior)
    upcoming: list[list[float]] = stored("upcoming", factory=list)
    turn: int = stored("turn", default=0)
    # The distance that counts as anomalous. Each alert raises it and GPU time lowers it, so it settles
    # where alerts come at the budgeted rate.
    threshold: float = stored("bar", default=FIRST_THRESHOLD)

    def __post_init__(self) -> None:
        self._components = _Components(self.reference)
        self._river: RiverModel | None = None

    def score(self, points: Floats) -> Floats:
        return self._components.distance(points) / self.threshold

    def river_agrees(self, point: Floats, settings: AnomalySettings) -> bool:
        self._river = self._river or RiverModel(settings, self.reference)
        return self._river.finds_rare(point)

    def adapt_threshold(self, alerts: int, budgeted_alerts: float) -> None:
        self.threshold = max(self.threshold * THRESHOLD_STEP ** (alerts - budgeted_alerts), LOWEST_THRESHOLD)

    def learn(self, points: Floats, sound: Mask) -> None:
        candidates = points[sound]
        for _ in range(min(LEARNED_PER_WINDOW, len(candidates), WINDOW - len(self.upcoming))):
            # A large prime stride visits every GPU in turn, whatever their number.
            self.turn += 1
            self.upcoming.append(candidates[self.turn * 104_729 % len(candidates)].tolist())
        if len(self.upcoming) == WINDOW:
            self.reference, self.upcoming = np.array(self.upcoming), []
            self.__post_init__()
