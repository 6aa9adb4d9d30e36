"""Corrects a node's wrong clock by the broker's, and a jump of the broker's by the senders'."""

from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.base import LATEST
from gpuvigil.schemas.telemetry import Telemetry

TOLERATED_S = 10.0
STEADY_RECORDS = 3
FURTHEST_AHEAD_S = 60.0
_LAST_SECOND = LATEST.timestamp() - 1


@state
class NodeClock:
    """A wrong clock shows as a steady gap between sending and appending.

    Records that waited out an outage show a gap too, but they arrive in a burst, so theirs shrinks.
    """

    correction: float = stored("correction", default=0.0)
    gap: float = stored("gap", default=0.0)
    sent_at: float = stored("sent_at", default=0.0)
    steady_for: int = stored("steady_for", default=0)

    def time_of(self, record: Telemetry, appended_at: float | None) -> float:
        if record.sent_at and appended_at is not None:
            self._observe(record.sent_at.timestamp(), appended_at)
        time = record.time.timestamp() + self.correction
        # After one reading from the far future, all that the node sends would otherwise count as late.
        if appended_at is not None and time > appended_at + FURTHEST_AHEAD_S and not record.recording:
            return appended_at
        return min(max(time, 0), _LAST_SECOND)

    def _observe(self, sent_at: float, appended_at: float) -> None:
        gap = appended_at - sent_at
        steady = abs(gap - self.gap) < 0.5 * (sent_at - self.sent_at) and self.sent_at > 0
        self.steady_for = self.steady_for + 1 if steady else 0
        self.gap, self.sent_at = gap, sent_at
        # Nothing is appended before it is sent, so one record proves that a clock runs ahead.
        runs_ahead = gap < self.correction - TOLERATED_S
        runs_behind = gap > self.correction + TOLERATED_S and self.steady_for >= STEADY_RECORDS
        if runs_ahead or runs_behind:
            self.correction = gap if abs(gap) > TOLERATED_S else 0.0


@state
class BrokerClock:
    """Takes jumps out of the times that the broker stamps on one partition.

    A step in those times is taken for a jump, until a sender's own clock shows that the time did pass.
    """

    appended_at: float = stored("appended_at", default=0.0)
    error: float = stored("error", default=0.0)
    tick_gap: float = stored("tick_gap", default=0.0)  # as `NodeClock.gap`, for the worker that writes the ticks

    def is_steady(self, appended_at: float) -> bool:
        return not self.error and abs(appended_at - self.appended_at) <= TOLERATED_S

    def time_of(self, appended_at: float, expected: float | None) -> float:
        """`expected` is when the record would have been appended, going by its sender's clock."""
        step, least = appended_at - (self.appended_at or appended_at), min(self.error, 0)
        self.appended_at = appended_at
        if abs(step) > TOLERATED_S:
            self.error += step
        if expected is not None and least - FURTHEST_AHEAD_S <= appended_at - expected < self.error - TOLERATED_S:
            self.error = max(appended_at - expected, least)
        if abs(self.error) <= TOLERATED_S:
            self.error = 0.0
        return appended_at - self.error

    def time_of_tick(self, appended_at: float, sent_at: float) -> float:
        time = self.time_of(appended_at, sent_at + self.tick_gap)
        self.tick_gap = time - sent_at
        return time
