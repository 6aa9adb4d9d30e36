"""What is normal for one model of GPU in one cluster, learned from a moving sample of its healthy GPUs."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpuvigil.models.anomaly.ensemble import Ensemble
from gpuvigil.models.anomaly.river_model import WINDOW
from gpuvigil.models.core.arrays import Floats, Mask, StoredFloats, any_of, known, otherwise
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.features.signals import SIGNAL, Signal
from gpuvigil.models.settings import AnomalySettings

# A fixed number, so that a large fleet, or a faulty one, cannot overwrite the model at once.
LEARNED_PER_WINDOW = 2
FURTHEST = 100.0

FIRST_THRESHOLD = 4.0
LOWEST_THRESHOLD = 3.5
THRESHOLD_STEP = 1.08


@state
class Cohort:
    signals: list[str] = stored("signals", factory=list)  # those that its GPUs have shown
    reference: StoredFloats = stored("reference", factory=lambda: np.zeros((WINDOW, 0)))
    upcoming: list[list[float]] = stored("upcoming", factory=list)
    turn: int = stored("turn", default=0)
    # The score that counts as anomalous. Each incident raises it and GPU time lowers it, so it settles
    # where alerts come at the budgeted rate.
    threshold: float = stored("bar", default=FIRST_THRESHOLD)

    def __post_init__(self) -> None:
        self._ensemble: Ensemble | None = None

    def points_of(self, signals: Sequence[str], values: Floats, possible: Iterable[str]) -> Floats:
        """Builds points from values with a column for each of `signals`. A missing signal counts as zero."""
        has_any = any_of(known(values), 0).tolist()
        shown = {name: column for name, column, is_shown in zip(signals, values.T, has_any, strict=True) if is_shown}
        self._take_signals([name for name in possible if name in shown or name in self.signals])
        return np.clip(otherwise(_columns(self.signals, shown, len(values)), 0), -FURTHEST, FURTHEST)

    def score(self, points: Floats, settings: AnomalySettings, signals: Mapping[str, Signal]) -> Floats:
        if not self._ensemble:
            groups = defaultdict(list)
            for column, name in enumerate(self.signals):
                groups[signals[name.removeprefix(SIGNAL)].group].append(column)
            self._ensemble = Ensemble(settings, self.reference, self.signals, list(groups.values()))
        return self._ensemble.score(points)

    def adapt_threshold(self, incidents: int, budgeted: float) -> None:
        self.threshold = max(self.threshold * THRESHOLD_STEP ** (incidents - budgeted), LOWEST_THRESHOLD)

    def learn(self, points: Floats, sound: Mask) -> None:
        candidates = points[sound]
        for _ in range(min(LEARNED_PER_WINDOW, len(candidates), WINDOW - len(self.upcoming))):
            # A large prime stride visits every GPU in turn, whatever their number.
            self.turn += 1
            self.upcoming.append(candidates[self.turn * 104_729 % len(candidates)].tolist())
        if len(self.upcoming) == WINDOW:
            self.reference, self.upcoming, self._ensemble = np.array(self.upcoming), [], None

    def _take_signals(self, signals: list[str]) -> None:
        """Adds new signals, with zeros for their past, and keeps what was learned of the others."""
        if signals != self.signals:
            points = np.array([*self.reference, *self.upcoming])
            points = _columns(signals, dict(zip(self.signals, points.T, strict=True)), len(points))
            self.signals, self.reference, self.upcoming = signals, points[:WINDOW], points[WINDOW:].tolist()
            self._ensemble = None


def _columns(names: Sequence[str], by_name: Mapping[str, Floats], rows: int) -> Floats:
    blank = np.zeros(rows)
    return np.column_stack([by_name.get(name, blank) for name in names])
