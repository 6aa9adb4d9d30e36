"""How the forecasts have turned out, and whether they are precise enough to raise alerts."""

import math
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, StoredFloats
from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.health import CalibrationBin, TrackRecord

EDGES = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.6, 0.9, 1.0)
# Precision is that of the latest warnings, so that a predictor that goes wrong stops alerting.
LATEST_WARNINGS = 200
# The bound is retested after each warning and one node can fail repeatedly, so several nodes must confirm it.
MIN_NODES = 10
Z_95 = 1.96
WARNS_FROM, NEEDS_PRECISION = 0.9, 0.5


class Outcome(NamedTuple):
    node: str
    came_true: bool


@state
class Scorecard:
    warns_from: float = stored("warns_from", default=WARNS_FROM)
    needs_precision: float = stored("needs_precision", default=NEEDS_PRECISION)
    # For each range of probability: the forecasts, the sum of their probabilities, and those that a fault followed.
    bins: StoredFloats = stored("bins", factory=lambda: np.zeros((3, len(EDGES) - 1)))
    faults: int = stored("faults", default=0)
    foreseen: int = stored("foreseen", default=0)
    warnings: int = stored("warnings", default=0)
    latest: list[Outcome] = stored("latest", factory=list)

    def set_standard(self, warns_from: float, needs_precision: float) -> None:
        """Sets the thresholds. A new warning threshold starts the record of warnings afresh."""
        if warns_from != self.warns_from:
            self.faults, self.foreseen, self.warnings, self.latest = 0, 0, 0, []
        self.warns_from, self.needs_precision = warns_from, needs_precision

    def add_forecasts(self, probabilities: Floats, failed: Mask, weights: Floats) -> None:
        ranges = np.searchsorted(EDGES[1:-1], probabilities, "right")
        self.bins += [np.bincount(ranges, weights * each, len(EDGES) - 1) for each in (1, probabilities, failed)]

    def add_warning(self, outcome: Outcome) -> None:
        self.warnings, self.latest = self.warnings + 1, [*self.latest, outcome][-LATEST_WARNINGS:]

    def add_fault(self, *, warned: bool) -> None:
        self.faults, self.foreseen = self.faults + 1, self.foreseen + warned

    def may_alert(self) -> bool:
        nodes = {outcome.node for outcome in self.latest if outcome.came_true}
        return len(nodes) >= MIN_NODES and self._precision_low() >= self.needs_precision

    def track_record(self) -> TrackRecord:
        forecasts, _, followed = self.bins.sum(-1).tolist()
        precision, base_rate = _share(self._hits(), len(self.latest)), _share(followed, forecasts)
        return TrackRecord(
            forecasts=round(forecasts),
            faults=self.faults,
            warnings=self.warnings,
            precision=precision,
            precision_low=round(self._precision_low(), 4) if self.latest else None,
            recall=_share(self.foreseen, self.faults),
            base_rate=base_rate,
            lift=round(precision / base_rate, 1) if precision is not None and base_rate else None,
            calibration=[
                CalibrationBin(
                    low=low,
                    high=high,
                    forecasts=math.ceil(count),
                    predicted=rounded(predicted / count),
                    observed=rounded(observed / count),
                )
                for low, high, count, predicted, observed in zip(EDGES, EDGES[1:], *self.bins.tolist(), strict=False)
                if count
            ],
            warns_from=self.warns_from,
            needs_precision=self.needs_precision,
            alerting=self.may_alert(),
        )

    def _hits(self) -> int:
        return sum(outcome.came_true for outcome in self.latest)

    def _precision_low(self) -> float:
        return wilson_interval(self._hits(), len(self.latest))[0]


def wilson_interval(hits: int, trials: int) -> tuple[float, float]:
    middle = hits + Z_95**2 / 2
    reach = Z_95 * math.sqrt(hits * (trials - hits) / trials + Z_95**2 / 4)
    return max((middle - reach) / (trials + Z_95**2), 0), min((middle + reach) / (trials + Z_95**2), 1)


def rounded(share: float) -> float:
    return float(f"{share:.3g}")


def _share(part: float, whole: float) -> float | None:
    return rounded(part / whole) if whole else None
