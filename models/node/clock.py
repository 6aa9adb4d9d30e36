"""Corrects the times of a node whose clock is wrong, by the broker's clock."""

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
