"""The alerts that operators resolved as false alarms. Their findings are no faults, even while they go on."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.alerts import Subject, key_of
from gpuvigil.schemas.summaries import Finding
from gpuvigil.schemas.units import DAY_S


class FalseAlarm(NamedTuple):
    start: float
    end: float
    # None until the next window, since the operator's clock says nothing of a recording's.
    seen_at: float | None = None


@state
class FalseAlarms:
    alarms: dict[tuple[str, str], FalseAlarm] = stored("alarms", factory=dict)  # by kind and key

    def add(self, kind: str, subject: Subject, start: float, end: float) -> None:
        self.alarms[_key(kind, subject)] = FalseAlarm(start, end)

    def others(self, findings: Iterable[Finding], now: float) -> list[Finding]:
        """A false alarm is forgotten a day after its finding has ended."""
        self.alarms = {
            key: false_alarm._replace(seen_at=false_alarm.seen_at or now)
            for key, false_alarm in self.alarms.items()
            if now - (false_alarm.seen_at or now) < DAY_S
        }
        others = []
        for finding in findings:
            alarm = self.alarms.get(key := _key(finding.kind, finding.subject))
            if alarm and alarm.start <= finding.since.timestamp() <= alarm.end:
                self.alarms[key] = alarm._replace(seen_at=now)
            else:
                others.append(finding)
        return others


def _key(kind: str, subject: Subject) -> tuple[str, str]:
    return kind, key_of(subject)
