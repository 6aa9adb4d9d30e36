"""The states that one job has been in, and whether its present one is new and does less work."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gpuvigil.models.anomaly import online_model
from gpuvigil.models.anomaly.tail import Tail
from gpuvigil.models.core.arrays import Floats, StoredHalves, known, otherwise, quantile
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.features.baselines.job import WORKING_PCT
from gpuvigil.models.settings import AnomalySettings

# Each minute gives a point, with the means of these over the last four. A reading that the source lacks is NaN.
READINGS = "utilization_pct", "memory_utilization_pct", "power_w", "tensor_active_pct"
# It ends with the mean power less two standard deviations, which tells a pause in full work from slow work.
COLUMNS = *READINGS, "low_power_w"
UTILIZATION, MEMORY, POWER, TENSOR, LOW_POWER = range(len(COLUMNS))
POINT_S, AVERAGED_S = 55.0, 230.0
REMEMBERED, LEARNED_AT_ONCE, ACCEPTED = 250, 10, 60
# A job is judged once it has a past of this many points and this long.
FIRST_POINTS, FIRST_S = 10, 1200.0
# A percentage below this is too coarse to show a change of a few per cent.
LEAST_USUAL = 5.0
# The share of its power that a GPU draws whatever it does.
IDLE_POWER = 0.25
# The rest of a job's points may be its start, and its ways from one state to another.
USUAL_SHARE = 0.7
# A steady job gives the tail no width. It then gets the width at which a change of a quarter is this rare.
RARITY_OF_A_QUARTER = 5.5
_QUARTER_CHANGES = np.array([[0.75] * 5, [1.25] * 5, [0.75, 1.25, 0.75, 1.25, 0.75]])
NEAR, VERY_NEAR, STEADY_POINTS = 0.1, 0.03, 60

Point = list[float]


def _no_points() -> StoredHalves:
    return np.zeros((0, len(COLUMNS)), np.float16)


class Model(NamedTuple):
    usual: Floats  # the median readings while it works
    mean: Floats  # and the mean ones, with its pauses
    columns: list[int]  # the readings that the model sees
    scorer: online_model.Scorer
    tail: Tail
    has_a_pace: bool
    is_steady: bool  # for so long that any lasting loss counts, however uneven

    @classmethod
    def of(cls, past: Floats, accepted: Floats, settings: AnomalySettings) -> "Model | None":
        """None if the job has hardly worked."""
        working = past[past[:, UTILIZATION] >= WORKING_PCT]
        if 2 * len(working) < len(past):
            return None
        usual = quantile(working.T, 0.5)
        usual[~(usual >= LEAST_USUAL)] = np.nan
        columns = np.flatnonzero(known(usual)).tolist()
        shares = otherwise((np.vstack([past, accepted]) / usual)[:, columns], 1)
        scorer = online_model.fit(settings, tuple(COLUMNS[column] for column in columns), shares)
        scores = scorer(np.vstack([shares[: len(past)], _QUARTER_CHANGES[:, : len(columns)]]))
        tail = Tail.of(scores[: len(past)], USUAL_SHARE)
        least = max((scores[len(past) :].max() - tail.median) / (RARITY_OF_A_QUARTER * math.log(10)), 1e-12)
        is_steady = len(past) >= STEADY_POINTS and bool((_distances(past / usual) < NEAR).mean() >= 0.9)
        mean = usual * otherwise(past / usual, 1).mean(0)
        return cls(
            usual,
            mean,
            columns,
            scorer,
            tail._replace(scale=np.maximum(tail.scale, least)),
            keeps_a_pace(past / usual),
            is_steady,
        )

    def rarity(self, point: Point) -> float:
        return float(self.tail.rarity(self.scorer(otherwise((point / self.usual)[None, self.columns], 1)))[0])


def keeps_a_pace(shares: Floats) -> bool:
    """Training keeps near its usual readings, or returns to them between pauses. A server's traffic wanders."""
    distances = _distances(shares)
    return bool((distances < NEAR).mean() >= 0.6 or (distances < VERY_NEAR).mean() >= 0.4)


def _distances(shares: Floats) -> Floats:
    return quantile(np.abs(shares[:, :TENSOR] - 1), 0.5)


def shortfall(now: Floats, before: Floats) -> float:
    """The share by which a job does less work.

    Most readings must agree, since a rank that waits still counts as busy, and power also follows the clock.
    Tensor activity measures the work itself.
    """
    falls = 1 - now / before
    falls[POWER] /= 1 - IDLE_POWER
    *indirect, tensor = falls[:LOW_POWER].tolist()
    agreed = sorted((fall for fall in indirect if not math.isnan(fall)), reverse=True)[1:2] or [0.0]
    return min(float(np.fmax(agreed[0], tensor)), 1)


@state
class JobPast:
    gpus: list[int] = stored("gpus")
    reference: StoredHalves = stored("reference", factory=_no_points)  # what the model has learned
    upcoming: list[Point] = stored("upcoming", factory=list)
    accepted: list[Point] = stored("accepted", factory=list)  # an operator has called these normal
    learned_s: float = stored("learned_s", default=0.0)
    memory_bytes: list[float] = stored("memory_bytes", factory=list)  # at its last few usual points
    unscored_s: float = stored("unscored_s", default=0.0)
    # The last few windows: their readings, and then their seconds.
    windows: list[list[float]] = stored("windows", factory=list)
    score: float | None = stored("score", default=None)  # of the last point
    ticketed: list[Point] = stored("ticketed", factory=list)  # the points of its last ticket

    def __post_init__(self) -> None:
        self._model: Model | None = None
        self._is_fitted = False

    def add_window(self, readings: Sequence[float], seconds: float) -> tuple[Point, float] | None:
        """Returns a point and its seconds, if this window completes one."""
        self.windows.append([*readings, seconds])
        self.unscored_s += seconds
        if self.unscored_s < POINT_S:
            return None
        while sum(window[-1] for window in self.windows[1:]) >= AVERAGED_S:
            del self.windows[0]
        table = np.array(self.windows)
        values, weights = table[:, :-1], table[:, -1] / table[:, -1].sum()
        means = weights @ values
        low_power = means[POWER] - 2 * math.sqrt(weights @ (values[:, POWER] - means[POWER]) ** 2)
        seconds, self.unscored_s = self.unscored_s, 0.0
        return [round(mean, 1) for mean in (*means.tolist(), float(low_power))], seconds

    def model(self, settings: AnomalySettings) -> Model | None:
        if not self._is_fitted and len(self.reference) >= FIRST_POINTS and self.learned_s >= FIRST_S:
            accepted = np.reshape(self.accepted, (-1, len(COLUMNS)))
            self._model, self._is_fitted = Model.of(self.reference.astype(float), accepted, settings), True
        return self._model

    def learn(self, points: Sequence[Point], seconds: float) -> None:
        """What a job does before it first works, such as compiling, is left out."""
        if self.learned_s or any(point[UTILIZATION] >= WORKING_PCT for point in points):
            self.upcoming += points
            self.learned_s += seconds
        if len(self.upcoming) >= LEARNED_AT_ONCE:
            self.reference = np.vstack([self.reference, self.upcoming])[-REMEMBERED:].astype(np.float16)
            self.upcoming, self._is_fitted = [], False

    def accept_ticket(self) -> None:
        """Its points are never forgotten, however long the job stays away from them."""
        self.accepted, self.ticketed, self._is_fitted = (self.accepted + self.ticketed)[-ACCEPTED:], [], False
