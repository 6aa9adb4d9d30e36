"""Delivers the alerts topic to one receiver, in order, independently of the other receivers.

Its offset is committed after each delivery. After a restart it rereads the topic to learn what the receiver was sent
before, so `notify` keeps nothing on disk.
"""

import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from gpuvigil.broker.connection import StoppedError
from gpuvigil.broker.reader import Position, Stored, TopicReader
from gpuvigil.broker.subscriber import RepeatFilter
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.dead_letters import DeadLetter
from gpuvigil.schemas.errors import InputError
from gpuvigil.sinks.alert_records import read_alert
from gpuvigil.sinks.context import NotifyContext
from gpuvigil.sinks.http import RefusedError, UnavailableError
from gpuvigil.sinks.receivers.base import Receiver

log = logging.getLogger(__name__)

# A new receiver gets every record of this last period. Of older alerts it gets only those that are still open.
BACKFILL_S = 600.0
# Workers resend open alerts every hour. One that is not resent for this long belongs to a recording that has ended.
ABANDONED_S = 86_400.0
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.5, 60.0
# Kafka deletes an offset that has not been committed for a week.
RECOMMIT_S = 3600.0
_FROM_THE_START = Position(0, "0")


class _Sent(NamedTuple):
    alert: Alert
    last_seen_at: float


class Dispatcher:
    def __init__(self, receiver: Receiver, context: NotifyContext) -> None:
        settings, self._publisher, metrics, self._stop = context
        self._settings, self._receiver = settings, receiver
        self._topics = Topics(settings.topic_prefix)
        self._delivered, self._dead_letters = (
            metrics.delivered.labels(receiver.name),
            metrics.dead_letters.labels(receiver.name),
        )
        self._is_up, self._lag = metrics.receiver_up.labels(receiver.name), metrics.lag.labels(receiver.name)
        self._repeats = RepeatFilter()
        self._sent: dict[str, _Sent] = {}  # the open alerts that the receiver has been sent
        self._count_lag: Callable[[], int] = int

    def run(self) -> None:
        group = f"{self._topics.notify_group}.{self._receiver.name}"
        with closing(TopicReader(self._settings, self._topics.alerts, self._stop, group)) as reader:
            positions = _positions(reader)
            is_skipped = _skip_filter(reader, positions)
            reader.start()
            self._is_up.set(1)
            refresh_at, recommit_at, topic_id = 0.0, 0.0, reader.topic_id
            while not self._stop.is_set():
                # A topic that is made anew can give records, at low offsets, before the reader knows of it.
                is_all_new, batch = reader.has_caught_up, reader.read()
                if reader.topic_id != topic_id:
                    positions, is_skipped, topic_id = {}, lambda _: False, reader.topic_id
                if added := {each: _FROM_THE_START for each in reader.partitions if each not in positions}:
                    positions |= added
                    reader.commit(added)
                for done, stored in enumerate(batch):
                    position = positions[stored.partition]
                    is_due = is_all_new or stored.offset >= position.offset
                    self._count_lag = partial(_lag_of, reader, len(batch) - done)
                    was_sent = (is_all_new or not is_skipped(stored)) and self._handle(stored, is_due=is_due)
                    if is_due:
                        positions[stored.partition] = position._replace(offset=stored.offset + 1)
                    if was_sent:
                        reader.commit({stored.partition: positions[stored.partition]})
                self._count_lag = partial(_lag_of, reader, 0)
                self._lag.set(reader.lag)
                if reader.has_caught_up and (now := time.monotonic()) >= refresh_at:
                    refresh_at = now + self._receiver.settings.resend_s
                    self._refresh()
                    if now >= recommit_at:
                        recommit_at = now + RECOMMIT_S
                        reader.commit(positions)

    def _handle(self, stored: Stored, *, is_due: bool) -> bool:
        """Returns whether anything was sent.

        A record that is not due was delivered before, and only updates the state.
        """
        alert = read_alert(stored)
        if isinstance(alert, str):
            return is_due and self._dead_letter(stored, alert)
        sent = self._sent.get(alert.id)
        if not self._repeats.is_new(alert):
            if sent:
                self._sent[alert.id] = sent._replace(last_seen_at=stored.written_at)
            return False
        # A receiver that got one revision of an alert gets all later ones. Otherwise it would miss the resolution.
        if not sent and (alert.state == "resolved" or alert.suppressed or not self._receiver.settings.takes(alert)):
            return False
        if is_due:
            try:
                self._retry(lambda: self._receiver.send(alert, sent.alert if sent else None))
                self._delivered.inc()
            except RefusedError as refusal:
                self._dead_letter(stored, f"{self._receiver.name} refused it: {refusal}")
        if alert.state == "firing":
            self._sent[alert.id] = _Sent(alert, stored.written_at)
        else:
            del self._sent[alert.id]
        return is_due

    def _refresh(self) -> None:
        open_alerts = [each.alert for each in self._sent.values() if time.time() - each.last_seen_at < ABANDONED_S]
        try:
            self._retry(lambda: self._receiver.refresh(open_alerts))
        except RefusedError as refusal:
            log.warning("%s refused the open alerts: %s.", self._receiver.name, refusal)

    def _retry(self, attempt: Callable[[], None]) -> None:
        backoff_s = FIRST_BACKOFF_S
        while not self._stop.is_set():
            self._lag.set(self._count_lag())
            try:
                attempt()
            except UnavailableError as error:
                self._is_up.set(0)
                if backoff_s == FIRST_BACKOFF_S:
                    log.warning("Cannot deliver to %s: %s. Retrying until it works.", self._receiver.name, error)
                self._stop.wait(max(backoff_s, error.retry_after_s))
                with suppress(InputError):
                    self._receiver.read_secrets()
                backoff_s = min(2 * backoff_s, MAX_BACKOFF_S)
            else:
                self._is_up.set(1)
                if backoff_s > FIRST_BACKOFF_S:
                    log.info("%s answers again.", self._receiver.name)
                return
        raise StoppedError

    def _dead_letter(self, stored: Stored, reason: str) -> bool:
        log.warning("A record of %s went to %s: %s.", stored.topic, self._topics.dead_letters, reason)
        letter = DeadLetter.of(stored.value, reason, stored.topic, stored.partition, stored.offset)
        self._publisher.deliver(
            self._topics.dead_letters, letter.encode(), f"{stored.topic}/{stored.partition}", self._stop
        )
        self._dead_letters.inc()
        return True


def _lag_of(reader: TopicReader, in_hand: int) -> int:
    return reader.lag + in_hand


def _positions(reader: TopicReader) -> dict[int, Position]:
    """The committed positions.

    Each one's metadata is the offset at which the receiver was added, so that every restart skips the same older
    records.
    """
    positions, bounds = reader.committed(), reader.bounds()
    if not positions:
        backfill_from = reader.offsets_at(time.time() - BACKFILL_S)
        positions = {partition: Position(0, str(offset)) for partition, offset in backfill_from.items()}
    for partition, (_, end) in bounds.items():
        # The partition was added, or the topic made anew.
        if partition not in positions or positions[partition].offset > end:
            positions[partition] = _FROM_THE_START
    reader.commit(positions)
    return positions


def _skip_filter(reader: TopicReader, positions: dict[int, Position]) -> Callable[[Stored], bool]:
    """Returns a test for the records to skip.

    Those are the ones from before the receiver was added, except the latest record of each alert that was open then.
    """
    first_offsets = {
        partition: int(each.metadata) if each.metadata.isdecimal() else 0 for partition, each in positions.items()
    }
    latest: dict[str, tuple[Alert, Stored]] = {}
    for stored in reader.to_the_end() if any(first_offsets.values()) else ():
        if stored.offset >= first_offsets.get(stored.partition, 0) or isinstance(alert := read_alert(stored), str):
            continue
        if alert.id not in latest or alert.revision >= latest[alert.id][0].revision:
            latest[alert.id] = alert, stored

    def is_relevant(stored: Stored) -> bool:
        return stored.offset < positions[stored.partition].offset or time.time() - stored.written_at < ABANDONED_S

    kept = {
        (each.partition, each.offset)
        for alert, each in latest.values()
        if alert.state == "firing" and is_relevant(each)
    }
    return lambda stored: (
        stored.offset < first_offsets.get(stored.partition, 0) and (stored.partition, stored.offset) not in kept
    )
