"""How often a node reports, and how long it has now been quiet.

Quiet time is counted as the node's own partition of the log moves on, and never by a clock. So a worker's lag
adds nothing to it, an outage of the broker adds one step, and the node's own clock plays no part.
"""

from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.timeline import WINDOW_S

MISSED_SAMPLES = 3.5
# Its interval is known only after this many.
FIRST_RECORDS = 3
# The interval is the longest recent pause, because some sources skip readings that have not changed.
INTERVAL_DECAY = 0.98


@state
class Activity:
    records: int = stored("records", default=0)
    interval_s: float = stored("pace_s", default=0.0)
    quiet_s: float = stored("quiet_s", default=0.0)
    ticked_at: float | None = stored("marked_at", default=None)
    has_reported: bool = stored("is_heard", default=False)  # since the last tick
    is_expected: bool = stored("is_expected", default=False)
    goodbye: bool | None = stored("goodbye", default=None)  # as in its latest record

    def note_record(self) -> None:
        """Any record counts, however late."""
        self.has_reported = self.is_expected = True
        self.quiet_s = 0.0

    def note_sample(self, pause_s: float) -> None:
        self.records += 1
        if self.records > 1:
            # One long pause is an outage, not a new interval.
            capped_s = min(pause_s, max(2 * self.interval_s, WINDOW_S)) if self.interval_s else pause_s
            self.interval_s = max(capped_s, INTERVAL_DECAY * self.interval_s)

    def tick(self, time: float, silent_after_s: float, *, is_live: bool) -> bool:
        """Returns whether it has been quiet for too long."""
        limit_s = max(silent_after_s, MISSED_SAMPLES * self.interval_s)
        step_s, self.ticked_at = time - (self.ticked_at or time), time
        if not is_live and step_s > limit_s:
            # The whole recording paused, or one file ended long before the next begins.
            self.is_expected = False
        if self.is_expected and not self.has_reported:
            self.quiet_s += min(step_s, 2 * WINDOW_S) if is_live else step_s
        self.has_reported = False
        return self.records >= FIRST_RECORDS and self.quiet_s >= limit_s - WINDOW_S / 2
