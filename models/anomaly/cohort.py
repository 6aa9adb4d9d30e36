"""How far the signals of one model of GPU usually stray in one cluster, learned from its healthy GPUs."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gpuvigil.models.anomaly.tail import Tail
from gpuvigil.models.core.arrays import Floats, Mask, StoredFloats, any_of, known, otherwise
from gpuvigil.models.core.stored import state, stored

REMEMBERED, LEARNED_AT_ONCE = 250, 25
# A fixed number, so that a large fleet, or a faulty one, cannot overwrite the model at once.
LEARNED_PER_WINDOW = 2
FURTHEST = 100.0
# The tail's scale for signals with a standard deviation of 1, which counts for this many points of the cohort's own.
FIRST_SCALE, FIRST_WEIGHT = 2.0, 3
# However quiet a cohort is, a departure must be about three standard deviations to matter.
LEAST_SCALE = 1.05
FIRST_THRESHOLD, LOWEST_THRESHOLD = 4.0, 3.5


@state
class Cohort:
    signals: list[str] = stored("signals", factory=list)  # those that its GPUs have shown
    reference: StoredFloats = stored("reference", factory=lambda: np.zeros((0, 0)))
    upcoming: list[list[float]] = stored("upcoming", factory=list)
    turn: int = stored("turn", default=0)
    threshold: float = stored("bar", default=FIRST_THRESHOLD)

    def __post_init__(self) -> None:
        self._tail: Tail | None = None

    def points_of(self, signals: Sequence[str], values: Floats, possible: Iterable[str]) -> Floats:
        """Builds points from values with a column for each of `signals`. A missing signal counts as zero."""
        has_any = any_of(known(values), 0).tolist()
        shown = {name: column for name, column, is_shown in zip(signals, values.T, has_any, strict=True) if is_shown}
        self._take_signals([name for name in possible if name in shown or name in self.signals])
        return np.clip(otherwise(_columns(self.signals, shown, len(values)), 0), -FURTHEST, FURTHEST)

    def rarities(self, points: Floats) -> Floats:
        """Of each signal. It is squared, since the square of a normal variable has an exponential tail."""
        self._tail = self._tail or _tail_of(self.reference)
        return self._tail.rarity(points**2)

    def learn(self, points: Floats, is_healthy: Mask) -> None:
        candidates = points[is_healthy]
        for _ in range(min(LEARNED_PER_WINDOW, len(candidates))):
            # A large prime stride visits every GPU in turn, whatever their number.
            self.turn += 1
            self.upcoming.append(candidates[self.turn * 104_729 % len(candidates)].tolist())
        if self.upcoming and len(self.upcoming) >= min(len(self.reference) / 4, LEARNED_AT_ONCE):
            self.reference = np.vstack([self.reference, self.upcoming])[-REMEMBERED:]
            self.upcoming, self._tail = [], None

    def _take_signals(self, signals: list[str]) -> None:
        """Adds new signals, with zeros for their past, and keeps what was learned of the others."""
        if signals != self.signals:
            count = len(self.reference)
            points = np.reshape([*self.reference, *self.upcoming], (count + len(self.upcoming), len(self.signals)))
            points = _columns(signals, dict(zip(self.signals, points.T, strict=True)), len(points))
            self.signals, self.reference, self.upcoming = signals, points[:count], points[count:].tolist()
            self._tail = None


def _tail_of(reference: Floats) -> Tail:
    if not (count := len(reference)):
        return Tail(np.zeros(1), np.full(1, FIRST_SCALE))
    tail = Tail.of(reference**2)
    scale = (count * np.maximum(tail.scale, LEAST_SCALE) + FIRST_WEIGHT * FIRST_SCALE) / (count + FIRST_WEIGHT)
    return tail._replace(scale=scale)


def _columns(names: Sequence[str], by_name: Mapping[str, Floats], rows: int) -> Floats:
    blank = np.zeros(rows)
    return np.column_stack([by_name.get(name, blank) for name in names])
