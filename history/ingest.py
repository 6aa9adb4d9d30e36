"""Reads summaries, alerts, health and actions from Kafka into the store, which saves the offsets with them."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from typing import TypeVar

from prometheus_client import CollectorRegistry, Counter, Gauge

from gpuvigil.broker.connection import StoppedError
from gpuvigil.broker.reader import Stored, TopicReader, decoded
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.broker.topics import Topics
from gpuvigil.broker.watch import TopicWatch
from gpuvigil.history.present import ReceivedSummary
from gpuvigil.history.store import Store
from gpuvigil.schemas.actions import ActionRecord
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.health import HEALTH_ENTRY
from gpuvigil.schemas.operations import AnyOperation
from gpuvigil.schemas.repairs import RepairLog
from gpuvigil.schemas.summaries import SUMMARY_ENTRY, Facts, Resolved, Scores, Summary, Watermark
from gpuvigil.schemas.units import HOUR_S

BATCH = 2000
PAUSE_S = 1.0
ROLL_UP_S = 2.0
ROLL_UP_LIMIT_S = 2.0
ROLL_UP_SHARE, BACKLOG_SHARE = 0.05, 0.3  # the largest share of the time that roll-ups may take
EXPIRE_S = HOUR_S

Entry = TypeVar("Entry")


class Ingest:
    def __init__(self, settings: KafkaSettings, store: Store, registry: CollectorRegistry) -> None:
        self._settings, self._store = settings, store
        self._read = Counter("gpuvigil_history_records_read", "Records taken from Kafka.", registry=registry)
        self._skipped = Counter("gpuvigil_history_records_skipped", "Those that did not parse.", registry=registry)
        self._lag = Gauge("gpuvigil_history_lag_records", "Records that wait to be read.", registry=registry)
        self._roll_up_at = self._expire_at = 0.0
        store.present.kafka_answered_at = 0

    def run(self, stop: threading.Event, on_progress: Callable[[], None]) -> None:
        topics = Topics(self._settings.topic_prefix)
        with ExitStack() as stack, suppress(StoppedError):
            readers = [stack.enter_context(closing(self._open(topic, stop))) for topic in topics.for_dashboard]
            # This topic exists only where actions or `verify` are used.
            actions = TopicWatch(self._settings, [topics.actions])
            while not stop.is_set():
                if readers[-1].topic != topics.actions:
                    actions.poll()
                    readers += [stack.enter_context(closing(self._open(topic, stop))) for topic in actions.topics]
                batches = [reader.read(0, BATCH) for reader in readers]
                if any(batches):
                    self._store_batch(batches, {reader.topic: reader.log for reader in readers})
                self._store.present.kafka_answered_at = max(reader.answered_at for reader in readers)
                self._lag.set(sum(reader.lag for reader in readers))
                self._roll_up_and_expire(has_caught_up=all(reader.has_caught_up for reader in readers))
                on_progress()
                if all(len(batch) < BATCH for batch in batches):
                    stop.wait(PAUSE_S if any(batches) else PAUSE_S / 4)
        self._store.roll_up()

    def _open(self, topic: str, stop: threading.Event) -> TopicReader:
        reader = TopicReader(self._settings, topic, stop)
        positions = self._store.positions()
        # A history of format 1 has its offsets under the topic's name alone.
        log = reader.log if any(name.startswith(f"{topic}@") for name, _ in positions) else topic
        reader.start({part: offset for (name, part), offset in positions.items() if name == log})
        self._store.add(positions={(reader.log, part): at for (name, part), at in positions.items() if name == log})
        return reader

    def _store_batch(self, batches: Sequence[list[Stored]], logs: Mapping[str, str]) -> None:
        summaries, alerts, health, actions, *_ = *batches, []
        reports = self._decoded(summaries, SUMMARY_ENTRY.validate_json)
        for _, mark in reports:
            if isinstance(mark, Watermark) and mark.config:
                self._store.present.configs[mark.origin.partition] = mark.config
        self._store.add(
            windows=[
                ReceivedSummary(summary, stored.written_at)
                for stored, summary in reports
                if isinstance(summary, Summary)
            ],
            facts=[facts for _, facts in reports if isinstance(facts, Facts)],
            scores=[scores for _, scores in reports if isinstance(scores, Scores)],
            operations=[
                *(each for _, each in reports if isinstance(each, AnyOperation | Resolved)),
                *(record for _, record in self._decoded(actions, ActionRecord.model_validate_json)),
            ],
            repair_logs=[repair_log for _, repair_log in reports if isinstance(repair_log, RepairLog)],
            alerts=[alert for _, alert in self._decoded(alerts, Alert.model_validate_json)],
            health=[each for _, each in self._decoded(health, HEALTH_ENTRY.validate_json)],
            positions={
                (logs[record.topic], record.partition): record.offset + 1 for batch in batches for record in batch
            },
        )

    def _decoded(self, batch: Sequence[Stored], decode: Callable[[bytes], Entry]) -> list[tuple[Stored, Entry]]:
        entries = list(decoded(batch, decode))
        self._read.inc(len(batch))
        self._skipped.inc(len(batch) - len(entries))
        return entries

    def _roll_up_and_expire(self, *, has_caught_up: bool) -> None:
        if (began_at := time.monotonic()) >= self._roll_up_at:
            # A backfill leaves many hours. Those go in short turns, so that reading is never held up for long.
            share = ROLL_UP_SHARE if self._store.roll_up(ROLL_UP_LIMIT_S) else BACKLOG_SHARE
            self._roll_up_at = began_at + max((time.monotonic() - began_at) / share, ROLL_UP_S)
        if has_caught_up and began_at >= self._expire_at:
            self._store.expire()
            self._expire_at = began_at + EXPIRE_S
