"""A node that has stopped reporting.

Silence is counted as its own partition's log moves on, never by a clock. So a worker's lag counts for
nothing, an outage of the broker for one step, and the node's own idea of the time does not come into it.
"""

from dataclasses import dataclass

from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.core.inventory import WHOLE_NODE, Sample
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.timeline import WINDOW_S

MISSED_SAMPLES = 3.5
# Its pace is known only from this many.
FIRST_RECORDS = 3
# The longest recent pause counts, so that a source that skips its repeats is not taken for a quicker one.
PACE_FADES = 0.98


@dataclass
class Silence:
    records: int = 0
    pace_s: float = 0.0
    quiet_s: float = 0.0
    marked_at: float | None = None
    is_heard: bool = False  # since the last mark
    is_expected: bool = False
    finding: Finding | None = None

    def findings(self) -> dict[str, Finding]:
        return {WHOLE_NODE: self.finding} if self.finding else {}

    def hear(self) -> None:
        self.is_heard = self.is_expected = True
        self.quiet_s, self.finding = 0.0, None

    def note_sample(self, pause_s: float) -> None:
        self.records += 1
        if self.records > 1:
            # One long pause is an outage, not a new pace.
            capped_s = min(pause_s, max(2 * self.pace_s, WINDOW_S)) if self.pace_s else pause_s
            self.pace_s = max(capped_s, PACE_FADES * self.pace_s)

    def pass_time(self, time: float, silent_after_s: float, *, is_live: bool) -> bool:
        """Returns whether it has been quiet for too long."""
        patience_s = max(silent_after_s, MISSED_SAMPLES * self.pace_s)
        step_s, self.marked_at = time - (self.marked_at or time), time
        if not is_live and step_s > patience_s:
            # The whole recording paused, or one file ended long before the next begins.
            self.is_expected = False
        if self.is_expected and not self.is_heard:
            self.quiet_s += min(step_s, 2 * WINDOW_S) if is_live else step_s
        self.is_heard = False
        return self.records >= FIRST_RECORDS and self.quiet_s >= patience_s - WINDOW_S / 2

    def diagnose(self, last: Sample) -> None:
        diagnosis = Diagnosis(Severity.WARNING, Action.INSPECT, "has stopped reporting", {"gpus": len(last.gpus)})
        self.finding = self.finding or diagnosis.as_fact(Kind.NODE_SILENT, last, WHOLE_NODE, last.time)
