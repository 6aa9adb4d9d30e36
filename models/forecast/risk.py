"""A GPU's history of faults and trends, and the fixed formula that ranks it."""

from collections import Counter

from gpuvigil.models.core.diagnosis import duration
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.features.trends import BOUNDS
from gpuvigil.models.forecast.hazard import FITTED
from gpuvigil.schemas.alerts import Subject
from gpuvigil.schemas.health import Trend
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.units import DAY_S, HOUR_S

RECENT_S = 30 * DAY_S
# Judgement, not a fit: the public record has no telemetry. A trend that is due counts as a fresh fault.
PER_REMAPPED_ROW = 1.0

_TREND_WORDS = {
    "temperature": ("it runs ever warmer than its peers", "its limit"),
    "corrected_errors": ("its corrected memory errors multiply", "1,000 an hour"),
    "remapped_rows": ("it keeps remapping rows", "the last spare one"),
}


@state
class History:
    subject: Subject = stored("subject")
    seen_at: float = stored("heard_at")
    faults: list[tuple[float, str]] = stored("faults", factory=list)
    faulty_at: float = stored("faulty_at", default=0.0)
    rows: int = stored("rows", default=0)
    due: dict[str, tuple[float, ...]] = stored("due", factory=dict)  # by trend, the times of its `BOUNDS`
    finding: Finding | None = stored("finding", default=None)

    def recent(self, now: float) -> list[str]:
        return [name for time, name in self.faults if now - time < RECENT_S]

    def retract(self, kind: str, start: float, end: float) -> None:
        name = "Xid" if kind == Kind.XID else kind
        kept = [fault for fault in self.faults if not (start <= fault[0] <= end and fault[1].startswith((name, kind)))]
        if kept[-1:] != self.faults[-1:]:
            self.faulty_at = kept[-1][0] if kept else 0.0
        self.faults = kept

    def trends(self, now: float) -> list[Trend]:
        return [
            Trend(
                signal=name,
                **{bound: round(max(at - now, 0) / HOUR_S, 1) for bound, at in zip(BOUNDS, due, strict=True)},
            )
            for name, due in sorted(self.due.items(), key=lambda item: item[1][1])
        ]

    def score(self, now: float) -> float:
        # The last fault's age counts from when it ended.
        times = [*(time for time, _ in self.faults[:-1]), self.faulty_at] if self.faults else []
        of_faults = sum(FITTED.added_by((now - time) / DAY_S) for time in times)
        of_trends = sum(FITTED.recent / (1 + max(due[1] - now, 0) / (7 * DAY_S)) for due in self.due.values())
        return round(1 + of_faults + of_trends + PER_REMAPPED_ROW * self.rows, 2)

    def reasons(self, now: float) -> list[str]:
        reasons = []
        if self.faults:
            names = Counter(name for _, name in self.faults).most_common(4)
            listed = ", ".join(f"{name}{f' {count} times' * (count > 1)}" for name, count in names)
            sound_s = now - self.faulty_at
            when = f"{duration(sound_s)} ago" if sound_s > HOUR_S else "within the past hour"
            reasons.append(f"it has had {listed}, last seen {when}")
        for trend in self.trends(now):
            what, limit = _TREND_WORDS[trend.signal]
            span = f"{duration(trend.soonest_h * HOUR_S)} to {duration(trend.latest_h * HOUR_S)}"
            reasons.append(f"{what}, and would reach {limit} in {span}")
        if self.rows:
            reasons.append(f"it has remapped {self.rows} row{'s' * (self.rows > 1)} after uncorrectable errors")
        return reasons
