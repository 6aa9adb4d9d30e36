"""Forecasts each GPU's next hard fault, waits for the outcome, scores the forecast, and then learns from it."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import PlainSerializer, PlainValidator

from gpuvigil.models.core.arrays import Floats, Mask
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.forecast.hazard import HORIZON_S
from gpuvigil.models.forecast.inputs import INPUTS, LESSER_KINDS, Cases, Values, from_faults, levels_of
from gpuvigil.models.forecast.logistic import Logistic
from gpuvigil.models.forecast.past import SAME_FAULT_S, Past, Rows
from gpuvigil.models.forecast.roster import UNTIL, Roster
from gpuvigil.models.forecast.scorecard import Outcome, Scorecard
from gpuvigil.schemas.units import DAY_S, HOUR_S

FORECAST_EVERY_S, LESSON_EVERY_S = HOUR_S, 12 * HOUR_S
# This many training batches precede each fault, so each counts for that fraction.
OVERLAP = round(HORIZON_S / LESSON_EVERY_S)
# An operator has this long to resolve a fault's alert as a false alarm, before anything is learned from it.
REVIEW_S = DAY_S
SETTLES_AFTER_S = HORIZON_S + REVIEW_S
ABSENT_REMEMBERED_S = 30 * DAY_S
# By then all training on a healthy GPU is done, so it can be dropped. A cloud's GPUs seldom come back.
TAKEN_OUT_REMEMBERED_S = REVIEW_S + LESSON_EVERY_S

_LESSON_ROW = np.dtype([("repeats", "<f2"), ("probability", "<f4")])


def _pack(array: NDArray[Any]) -> bytes:
    return array.tobytes()


def _stored_as(dtype: Any) -> PlainValidator:
    return PlainValidator(lambda data: np.frombuffer(data, dtype))


@state
class TrainingBatch:
    """The forecasts of one moment, by the roster's rows, until their outcome is known."""

    time: float = stored("time")
    rows: Annotated[NDArray[Any], _stored_as(_LESSON_ROW), PlainSerializer(_pack)] = stored("rows")  # NaN if absent
    # By input, so that a release may add one. An input that no GPU shows is left out.
    levels: dict[str, Annotated[NDArray[np.uint8], _stored_as("u1"), PlainSerializer(_pack)]] = stored("levels")

    def present(self, count: int) -> Mask:
        """Which of the roster's first `count` rows had a forecast. The roster may have grown since."""
        return np.pad(~np.isnan(self.rows["probability"][:count]), (0, max(count - len(self.rows), 0)))

    def keep(self, kept: Mask) -> None:
        kept = kept[: len(self.rows)]
        self.rows, self.levels = self.rows[kept], {name: each[kept] for name, each in self.levels.items()}


class Holding(NamedTuple):
    key: str
    kind: str
    is_hard: bool = True
    name: str | None = None  # as in `Fault`


class OpenWarning(NamedTuple):
    node: str
    time: float
    keys: list[str]


class Outlook(NamedTuple):
    """The forecasts for all rows of the roster at one moment."""

    values: Values
    cases: Cases
    probabilities: Floats


@state
class Predictor:
    roster: Roster = stored("roster", factory=Roster)
    past: Past = stored("past", factory=Past)
    model: Logistic = stored("model", factory=Logistic)
    scorecard: Scorecard = stored("scorecard", factory=Scorecard)
    batches: list[TrainingBatch] = stored("lessons", factory=list)
    warnings: list[OpenWarning] = stored("warnings", factory=list)  # until the outcome is known
    warned_at: dict[str, float] = stored("warned_at", factory=dict)  # by key
    observed_at: float = stored("observed_at", default=0.0)
    forecast_at: float = stored("forecast_at", default=0.0)
    counted_until: float = stored("counted_until", default=0.0)

    def observe_faults(self, now: float, holding: Iterable[Holding]) -> None:
        """Takes all faults that hold now, on GPUs in the roster."""
        self.observed_at = now
        hard: dict[str, list[str]] = defaultdict(list)
        names: dict[str, str | None] = {}
        for key, kind, is_hard, name in holding:
            if is_hard:
                hard[key].append(kind)
                names[key] = names.get(key) or name
            elif lesser := self.past.hold_lesser(now, key, kind):
                lesser.name = name
        if hard:
            self.roster.forget_symptoms(hard)
        for key, fault in self.past.hold(now, hard).items():
            row = self.roster.rows[key]
            fault.node, fault.name = self.roster.seats[row].node, names[key]
            if any(batch.present(row + 1)[row] for batch in self.batches):
                fault.warned = now - self.warned_at.get(key, -np.inf) <= HORIZON_S

    def is_due(self, now: float) -> bool:
        return bool(self.roster.seats) and now // FORECAST_EVERY_S > self.forecast_at // FORECAST_EVERY_S

    def forecast(self, now: float, due: Mapping[str, float]) -> Outlook:
        """Settles the forecasts whose time is up, and makes new ones. `due` is when each GPU's trend meets a limit."""
        begins_a_batch = now // LESSON_EVERY_S > self.forecast_at // LESSON_EVERY_S
        self.forecast_at = now
        while self.warnings and now - self.warnings[0].time >= SETTLES_AFTER_S:
            self._settle_warning(self.warnings.pop(0))
        while self.batches and now - self.batches[0].time >= SETTLES_AFTER_S:
            self._settle(self.batches.pop(0))
        if begins_a_batch:
            self._count_faults(now - REVIEW_S)
            self._drop_expired(now)

        outlook, in_service = self.outlook(due), self.roster.in_service(now)
        if begins_a_batch:
            self.batches.append(_batch_of(now, outlook, in_service))
        self._open_warnings(np.flatnonzero(in_service & (outlook.probabilities >= self.scorecard.warns_from)), now)
        return outlook

    def outlook(self, due: Mapping[str, float]) -> Outlook:
        """The forecasts as of the last observation. It changes no state."""
        now, roster = self.observed_at, self.roster
        repeats, values = from_faults(self.past.table(roster.rows), roster.layout.nodes, now)
        values |= roster.values(now)
        values["due_s"] = self._by_row((key, max(time - now, 0)) for key, time in due.items())
        ended: dict[str, list[tuple[str, float]]] = {kind: [] for kind in LESSER_KINDS}
        for key, own in self.past.lesser.items():
            # The latest of a kind comes last, and is the one that stays in the column.
            for fault in (fault for fault in own if fault.kinds[0] in ended):
                ended[fault.kinds[0]].append((key, now - fault.end))
        values |= {kind: self._by_row(ages) for kind, ages in ended.items()}
        cases = Cases(repeats, levels_of(values, len(repeats)), roster.layout.traits)
        return Outlook(values, cases, self.model.probabilities(cases))

    def _by_row(self, values: Iterable[tuple[str, float]]) -> Floats:
        rows = self.roster.rows
        column = np.full(len(rows), np.nan)
        for key, value in values:
            if key in rows:
                column[rows[key]] = value
        return column

    def _open_warnings(self, rows: Rows, now: float) -> None:
        """A node has one warning at a time, which all its GPUs share."""
        current = {
            open_warning.node: open_warning for open_warning in self.warnings if now - open_warning.time < HORIZON_S
        }
        for seat in (self.roster.seats[row] for row in rows.tolist()):
            # A GPU that is already failing gets no warning, which would inflate the precision.
            if not self.past.is_sound(seat.key, now):
                continue
            self.warned_at[seat.key] = now
            if seat.node not in current:
                current[seat.node] = OpenWarning(seat.node, now, [])
                self.warnings.append(current[seat.node])
            if seat.key not in current[seat.node].keys:
                current[seat.node].keys.append(seat.key)

    def _settle(self, batch: TrainingBatch) -> None:
        """A GPU that left without a fault counts only for the share of the horizon in which it was seen."""
        count, layout = len(batch.rows), self.roster.layout
        failed = np.zeros(len(self.roster.seats), bool)
        failed[self.past.table(self.roster.rows).begun_in(batch.time, batch.time + HORIZON_S)] = True
        last = batch.time // LESSON_EVERY_S + OVERLAP
        seen = sum(batch.present(count) for batch in self.batches if batch.time // LESSON_EVERY_S <= last)
        weights = np.where(failed[:count], 1, seen / OVERLAP) * batch.present(count)
        if not (rows := np.flatnonzero(weights)).size:
            return
        self.scorecard.add_forecasts(batch.rows["probability"][rows].astype(float), failed[rows], weights[rows])
        levels = np.column_stack([batch.levels.get(name, np.zeros(count, np.uint8)) for name in INPUTS])
        cases = Cases(batch.rows["repeats"].astype(float), levels, layout.traits).pick(rows)
        self.model.learn(cases, failed[rows], weights[rows] / OVERLAP)

    def _settle_warning(self, warning: OpenWarning) -> None:
        """Scores a warning. If its GPUs have left it is not scored, since it may be why they were removed."""
        node, time, keys = warning
        faults = (fault for key in keys for fault in self.past.hard.get(key, ()))
        came_true = any(time < fault.start <= time + HORIZON_S for fault in faults)
        rows = [self.roster.rows[key] for key in keys if key in self.roster.rows]
        if came_true or self.roster.in_service(time + HORIZON_S)[rows].any():
            self.scorecard.add_warning(Outcome(node, came_true))

    def _count_faults(self, until: float) -> None:
        """Counts faults for the recall. Faults that begin together on one node count once."""
        faults = (hard_fault for own in self.past.hard.values() for hard_fault in own if hard_fault.warned is not None)
        began: dict[str, float] = {}
        for fault in sorted(faults, key=lambda hard_fault: (hard_fault.start, not hard_fault.warned)):
            if fault.start - began.get(fault.node, -np.inf) > SAME_FAULT_S:
                began[fault.node] = fault.start
                if self.counted_until < fault.start <= until:
                    self.scorecard.add_fault(warned=bool(fault.warned))
        self.counted_until = until

    def _drop_expired(self, now: float) -> None:
        self.past.drop_expired(now)
        self.warned_at = {key: time for key, time in self.warned_at.items() if now - time <= HORIZON_S}
        roster, absent_s = self.roster, now - self.roster.table[:, UNTIL]
        kept = absent_s < ABSENT_REMEMBERED_S
        for row in np.flatnonzero(kept & (absent_s > TAKEN_OUT_REMEMBERED_S)).tolist():
            key = roster.seats[row].key
            kept[row] = bool(self.past.all_of(key)) or key in roster.logged_since or not roster.was_taken_out(key)
        if not kept.all():
            roster.keep(kept)
            for batch in self.batches:
                batch.keep(kept)


def _batch_of(now: float, outlook: Outlook, in_service: Mask) -> TrainingBatch:
    rows = np.zeros(len(in_service), _LESSON_ROW)
    rows["repeats"], rows["probability"] = outlook.cases.repeats, np.where(in_service, outlook.probabilities, np.nan)
    columns = zip(INPUTS, outlook.cases.levels.T, strict=True)
    return TrainingBatch(now, rows, {name: levels.copy() for name, levels in columns if levels.any()})
