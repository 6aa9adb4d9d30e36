"""Delivers the alerts topic to one receiver, in order, at that receiver's own pace.

Its position is committed after each delivery. What the receiver was told before is learned again from the topic, so
`notify` keeps nothing on disk.
"""

import logging
import time
from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

from gpuvigil.broker.connection import StoppedError
from gpuvigil.broker.reader import Position, Stored, TopicReader
from gpuvigil.broker.subscriber import RepeatFilter
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.dead_letters import DeadLetter
from gpuvigil.sinks.history import read_alert
from gpuvigil.sinks.http import RefusedError, UnavailableError
from gpuvigil.sinks.receivers.base import Receiver
from gpuvigil.sinks.shared import Shared

log = logging.getLogger(__name__)

# Of the time before this, a new receiver hears only what is still open.
NEWS_S = 600.0
# Open alerts are sent again every hour. One that is not belongs to a recording that has ended.
ABANDONED_S = 86_400.0
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.5, 60.0
# Kafka forgets a position that is not committed for a week.
RECOMMIT_S = 3600.0


class _Told(NamedTuple):
    alert: Alert
    heard_at: float


class Courier:
    def __init__(self, receiver: Receiver, shared: Shared) -> None:
        settings, self._publisher, metrics, self._stop = shared
        self._settings, self._receiver = settings, receiver
        self._topics = Topics(settings.topic_prefix)
        self._delivered, self._dead_letters = (
            metrics.delivered.labels(receiver.name),
            metrics.dead_letters.labels(receiver.name),
        )
        self._is_up, self._lag = metrics.receiver_up.labels(receiver.name), metrics.lag.labels(receiver.name)
        self._repeats = RepeatFilter()
        self._told: dict[str, _Told] = {}  # the open alerts that the receiver knows

    def run(self) -> None:
        group = f"{self._topics.notify_group}.{self._receiver.name}"
        with closing(TopicReader(self._settings, self._topics.alerts, self._stop, group)) as reader:
            positions = _positions(reader)
            is_history = _history(reader, positions)
            reader.start()
            self._is_up.set(1)
            refresh_at = recommit_at = 0.0
            while not self._stop.is_set():
                for stored in reader.read():
                    position = positions[stored.partition]
                    is_due = stored.offset >= position.offset
                    was_sent = not is_history(stored) and self._take(stored, is_due=is_due)
                    if is_due:
                        positions[stored.partition] = position._replace(offset=stored.offset + 1)
                    if was_sent:
                        reader.commit({stored.partition: positions[stored.partition]})
                self._lag.set(reader.lag)
                if reader.has_caught_up and (now := time.monotonic()) >= refresh_at:
                    refresh_at = now + self._receiver.settings.resend_s
                    self._refresh()
                    if now >= recommit_at:
                        recommit_at = now + RECOMMIT_S
                        reader.commit(positions)

    def _take(self, stored: Stored, *, is_due: bool) -> bool:
        """Returns whether anything was sent. What is not due has been delivered before."""
        alert = read_alert(stored)
        if isinstance(alert, str):
            return is_due and self._set_aside(stored, alert)
        told = self._told.get(alert.id)
        if not self._repeats.is_new(alert):
            if told:
                self._told[alert.id] = told._replace(heard_at=stored.written_at)
            return False
        # Whoever has heard of an alert hears the rest of it, or would never learn that it is over.
        if not told and (alert.state == "resolved" or alert.suppressed or not self._receiver.settings.takes(alert)):
            return False
        if is_due:
            try:
                self._persist(lambda: self._receiver.send(alert, told.alert if told else None))
                self._delivered.inc()
            except RefusedError as refusal:
                self._set_aside(stored, f"{self._receiver.name} refused it: {refusal}")
        if alert.state == "firing":
            self._told[alert.id] = _Told(alert, stored.written_at)
        else:
            del self._told[alert.id]
        return is_due

    def _refresh(self) -> None:
        open_alerts = [each.alert for each in self._told.values() if time.time() - each.heard_at < ABANDONED_S]
        try:
            self._persist(lambda: self._receiver.refresh(open_alerts))
        except RefusedError as refusal:
            log.warning("%s refused the open alerts: %s.", self._receiver.name, refusal)

    def _persist(self, attempt: Callable[[], None]) -> None:
        pause_s = FIRST_PAUSE_S
        while not self._stop.is_set():
            try:
                attempt()
            except UnavailableError as error:
                self._is_up.set(0)
                if pause_s == FIRST_PAUSE_S:
                    log.warning("Cannot deliver to %s: %s. Retrying until it works.", self._receiver.name, error)
                self._stop.wait(max(pause_s, error.retry_after_s))
                pause_s = min(2 * pause_s, LONGEST_PAUSE_S)
            else:
                self._is_up.set(1)
                if pause_s > FIRST_PAUSE_S:
                    log.info("%s answers again.", self._receiver.name)
                return
        raise StoppedError

    def _set_aside(self, stored: Stored, reason: str) -> bool:
        log.warning("A record of %s went to %s: %s.", stored.topic, self._topics.dead_letters, reason)
        letter = DeadLetter.of(stored.value, reason, stored.topic, stored.partition, stored.offset)
        self._publisher.deliver(
            self._topics.dead_letters, letter.encode(), f"{stored.topic}/{stored.partition}", self._stop
        )
        self._dead_letters.inc()
        return True


def _positions(reader: TopicReader) -> dict[int, Position]:
    """Each is noted with the offset at which the receiver was new, so that every start agrees on what it was told."""
    positions, bounds = reader.committed(), reader.bounds()
    # A position beyond the end is from a topic that has been made anew.
    if new := [each for each in bounds if each not in positions or positions[each].offset > bounds[each][1]]:
        news = reader.offsets_at(time.time() - NEWS_S)
        positions |= {partition: Position(0, str(news[partition])) for partition in new}
        reader.commit(positions)
    return positions


def _history(reader: TopicReader, positions: dict[int, Position]) -> Callable[[Stored], bool]:
    """Tells the records from before the receiver's time, other than the last word on each alert that was open then."""
    horizons = {partition: int(each.note) if each.note.isdecimal() else 0 for partition, each in positions.items()}
    latest: dict[str, tuple[Alert, Stored]] = {}
    for stored in reader.to_the_end() if any(horizons.values()) else ():
        if stored.offset >= horizons[stored.partition] or isinstance(alert := read_alert(stored), str):
            continue
        if alert.id not in latest or alert.revision >= latest[alert.id][0].revision:
            latest[alert.id] = alert, stored

    def counts(stored: Stored) -> bool:
        return stored.offset < positions[stored.partition].offset or time.time() - stored.written_at < ABANDONED_S

    kept = {
        (each.partition, each.offset) for alert, each in latest.values() if alert.state == "firing" and counts(each)
    }
    return lambda stored: stored.offset < horizons[stored.partition] and (stored.partition, stored.offset) not in kept
