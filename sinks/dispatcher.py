"""Delivers the alerts topic to one receiver, in order, independently of the other receivers.

A receiver is sent each open alert that meets its conditions, and every later revision of an alert that it was sent.
At a start, it is first brought up to date as of its position in the topic, and then gets the records after that.
"""

import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

from gpuvigil.broker.connection import StoppedError
from gpuvigil.broker.reader import Offsets, Position, Stored, TopicReader
from gpuvigil.broker.topics import Topics
from gpuvigil.net.http import RefusedError, UnavailableError
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.dead_letters import DeadLetter
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.kinds import Resolution
from gpuvigil.schemas.timeline import RESEND_S
from gpuvigil.schemas.units import DAY_S
from gpuvigil.sinks.alert_records import read_alert
from gpuvigil.sinks.context import NotifyContext
from gpuvigil.sinks.deliveries import REMEMBERED_S, DeliveryLog
from gpuvigil.sinks.heartbeats import Heartbeats
from gpuvigil.sinks.receivers.base import Receiver

log = logging.getLogger(__name__)

# A new receiver gets every record of this last period. Of older alerts it gets only those that are still open.
BACKFILL_S = 600.0
# An open alert that is not resent for this long belongs to a recording that has ended.
ABANDONED_S = DAY_S
# Workers that have run for this long would have resent an alert that is still open.
RESENT_WITHIN_S = RESEND_S + 300
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.5, 60.0
SAVE_EVERY_S = 60.0


class _Seen(NamedTuple):
    revision: int
    written_at: float


class Dispatcher:
    def __init__(self, receiver: Receiver, context: NotifyContext, *, keeps_log: bool) -> None:
        settings, self._publisher, metrics, self._stop = self._context = context
        self._receiver, self._topics = receiver, Topics(settings.topic_prefix)
        self._delivered, self._dead_letters = (
            metrics.delivered.labels(receiver.name),
            metrics.dead_letters.labels(receiver.name),
        )
        self._is_up, self._lag = metrics.receiver_up.labels(receiver.name), metrics.lag.labels(receiver.name)
        self._log = DeliveryLog(receiver, context, keeps_log=keeps_log)
        self._reader = TopicReader(
            settings, self._topics.alerts, self._stop, f"{self._topics.notify_group}.{receiver.name}"
        )
        self._topic_id = self._reader.topic_id
        self._seen: dict[str, _Seen] = {}  # the alerts that are on the topic
        self._missing_since: dict[str, float] = {}  # the open alerts that were sent, and are not
        self._offsets: Offsets = {}
        self._read_all_at = time.time()
        self._in_hand = 0
        self._refresh_at = self._save_at = 0.0
        self._has_started = False

    def step(self) -> None:
        if not self._has_started:
            self._start()
        reader, batch = self._reader, self._reader.read()
        if reader.topic_id != self._topic_id:
            self._topic_id, self._offsets, self._seen = reader.topic_id, {}, {}
        for done, stored in enumerate(batch):
            self._in_hand = len(batch) - done
            was_sent = self._take(stored)
            self._offsets[stored.partition] = stored.offset + 1
            if was_sent:
                reader.commit({stored.partition: Position(stored.offset + 1, "")})
        self._in_hand = 0
        self._lag.set(reader.lag)
        if reader.has_caught_up and not reader.lag:
            self._tidy()

    def close(self) -> None:
        if self._has_started:
            with suppress(StoppedError):
                self._log.note_progress(self._topic_id, self._offsets, self._read_all_at)
        self._reader.close()

    def _start(self) -> None:
        reader, sent = self._reader, self._log.sent
        committed = {} if self._log.progress else reader.committed()
        self._offsets = self._starting_offsets(committed)
        latest: dict[str, tuple[Alert, Stored]] = {}
        sent_before: dict[str, Alert] = {}
        for stored in reader.to_the_end() if any(self._offsets.values()) else ():
            if stored.offset >= self._offsets.get(stored.partition, 0) or isinstance(alert := read_alert(stored), str):
                continue
            if not self._see(alert, stored):
                continue
            latest[alert.id] = alert, stored
            # With no log to say what was sent, it is taken to be what the receiver's offset has passed.
            was_passed = stored.partition in committed and stored.offset < committed[stored.partition].offset
            if was_passed and (alert.id in sent_before or self._wants(alert)):
                sent_before[alert.id] = alert
        self._log.note_sent(alert for alert in sent_before.values() if alert.state == "firing" and alert.id not in sent)
        self._log.note_progress(self._topic_id, self._offsets, self._read_all_at)
        if not committed:
            # Its metadata is where the records to deliver begin, until some have been delivered.
            reader.commit({partition: Position(0, str(offset)) for partition, offset in self._offsets.items()})
        self._is_up.set(1)
        self._in_hand = 1
        for alert, stored in sorted(latest.values(), key=lambda each: each[0].time):
            if alert.id in sent or (alert.state == "firing" and time.time() - stored.written_at < ABANDONED_S):
                self._offer(alert, stored)
        reader.start({partition: offset for partition, offset in self._offsets.items() if offset})
        self._has_started = True

    def _starting_offsets(self, committed: dict[int, Position]) -> Offsets:
        reader, progress = self._reader, self._log.progress
        if progress and time.time() - progress.time < REMEMBERED_S:
            self._read_all_at = progress.time
            offsets = progress.offsets if progress.topic_id == reader.topic_id else {}
        elif committed:
            offsets = {
                partition: max(position.offset, int(position.metadata) if position.metadata.isdecimal() else 0)
                for partition, position in committed.items()
            }
        else:
            offsets = reader.offsets_at(time.time() - BACKFILL_S)
        # An offset past the end is that of a topic which was made anew, on a Kafka that has no topic ids.
        ends = {partition: end for partition, (_, end) in reader.bounds().items()}
        return {each: offset if (offset := offsets.get(each, 0)) <= end else 0 for each, end in ends.items()}

    def _take(self, stored: Stored) -> bool:
        """Returns whether anything was sent."""
        alert = read_alert(stored)
        if isinstance(alert, str):
            self._dead_letter(stored, alert)
            return True
        # It came and went unread, in a topic that is gone, and the workers have sent its last revision again.
        was_missed = (
            alert.id not in self._seen
            and alert.time.timestamp() > self._read_all_at - BACKFILL_S
            and self._wants(alert)
        )
        is_due = alert.state == "firing" or alert.id in self._log.sent or was_missed
        return self._see(alert, stored) and is_due and self._offer(alert, stored)

    def _see(self, alert: Alert, stored: Stored) -> bool:
        """Returns false for a revision that is outdated."""
        if alert.id in self._seen and alert.revision < self._seen[alert.id].revision:
            return False
        self._seen[alert.id] = _Seen(alert.revision, stored.written_at)
        return True

    def _wants(self, alert: Alert) -> bool:
        return not alert.suppressed and self._receiver.settings.takes(alert)

    def _offer(self, alert: Alert, stored: Stored) -> bool:
        earlier = self._log.sent[alert.id].alert if alert.id in self._log.sent else None
        if not (alert.revision > earlier.revision if earlier else self._wants(alert)):
            return False
        if refusal := self._send(alert, earlier):
            self._dead_letter(stored, f"{self._receiver.name} refused it: {refusal}")
        self._log.note_sent([alert])
        return True

    def _send(self, alert: Alert, earlier: Alert | None) -> RefusedError | None:
        try:
            self._retry(lambda: self._receiver.send(alert, earlier))
        except RefusedError as refusal:
            return refusal
        self._delivered.inc()
        return None

    def _tidy(self) -> None:
        """Runs while everything has been read."""
        now = time.monotonic()
        if now >= self._refresh_at:
            self._refresh_at = now + self._receiver.settings.resend_s
            self._refresh()
        if now >= self._save_at:
            self._save_at, self._read_all_at = now + SAVE_EVERY_S, time.time()
            self._end_missing()
            self._log.forget_ended()
            self._log.note_progress(self._topic_id, self._offsets, self._read_all_at)
            self._reader.commit({partition: Position(offset, "") for partition, offset in self._offsets.items()})
            self._seen = {
                alert_id: seen
                for alert_id, seen in self._seen.items()
                if alert_id in self._log.sent or time.time() - seen.written_at < REMEMBERED_S
            }

    def _open_alerts(self) -> list[Alert]:
        return [delivery.alert for delivery in self._log.sent.values() if delivery.alert.state == "firing"]

    def _refresh(self) -> None:
        abandoned = {alert_id for alert_id, seen in self._seen.items() if time.time() - seen.written_at > ABANDONED_S}
        open_alerts = [alert for alert in self._open_alerts() if alert.id not in abandoned]
        try:
            self._retry(lambda: self._receiver.refresh(open_alerts))
        except RefusedError as refusal:
            log.warning("%s refused the open alerts: %s.", self._receiver.name, refusal)

    def _end_missing(self) -> None:
        """Resolves the alerts that are gone from Kafka, once the workers have had time to resend any that is open."""
        missing, now = [alert for alert in self._open_alerts() if alert.id not in self._seen], time.time()
        self._missing_since = {alert.id: self._missing_since.get(alert.id, now) for alert in missing}
        if now - min(self._missing_since.values(), default=now) < RESENT_WITHIN_S:
            return
        with closing(Heartbeats(self._context)) as heartbeats:
            heartbeats.catch_up()
            judged_until = heartbeats.judged_until or 0
        # Alerts that were sent along with that heartbeat have to be read first.
        bounds = self._reader.bounds()
        if any(end > max(first, self._offsets.get(partition, 0)) for partition, (first, end) in bounds.items()):
            return
        for alert in (alert for alert in missing if judged_until - self._missing_since[alert.id] >= RESENT_WITHIN_S):
            ending = {"state": "resolved", "resolution": Resolution.FORGOTTEN.value, "time": utc(now)}
            self._send(alert.model_copy(update=ending | {"revision": alert.revision + 1}), alert)
            self._log.forget([alert.id])

    def _retry(self, attempt: Callable[[], None]) -> None:
        backoff_s = FIRST_BACKOFF_S
        while not self._stop.is_set():
            self._lag.set(self._reader.lag + self._in_hand)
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

    def _dead_letter(self, stored: Stored, reason: str) -> None:
        log.warning("A record of %s went to %s: %s.", stored.topic, self._topics.dead_letters, reason)
        letter = DeadLetter.of(stored.value, reason, stored.topic, stored.partition, stored.offset)
        self._publisher.deliver(
            self._topics.dead_letters, letter.encode(), f"{stored.topic}/{stored.partition}", self._stop
        )
        self._dead_letters.inc()
