"""Keeps live records on disk until Kafka has acknowledged them."""

import logging
import sqlite3
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from gpuvigil.collectors import spool_file
from gpuvigil.schemas.base import MAX_RECORD_BYTES
from gpuvigil.schemas.compression import zstd
from gpuvigil.schemas.telemetry import Event, Telemetry

log = logging.getLogger(__name__)

ROW_OVERHEAD_BYTES = 48
_SIZE = f"ifnull(length(whole), 0) + ifnull(length(events), 0) + length(node) + {ROW_OVERHEAD_BYTES}"
_COMPRESSION: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.checksum_flag: 1,
}
_DETAILS = ("driver_status", "host", "ports", "instances", "processes", "jobs", "steps")

Result = TypeVar("Result")


class Spooled(NamedTuple):
    node: str
    value: bytes


class Spool:
    """When the spool is full, the oldest readings are dropped and their events are kept.

    One thread may add records while another takes them.
    """

    def __init__(self, folder: Path, name: str, limit_bytes: int) -> None:
        self._db, self.path = spool_file.open_in(folder, name)
        self._limit_bytes = limit_bytes
        self._lock = threading.Lock()
        self._compress = partial(zstd.compress, options=_COMPRESSION)
        self._taken_until = 0  # the id of the last row that is being sent
        self._events_held: set[tuple[str, Event]] = set()
        self.records = self.size_bytes = self.dropped = 0
        self._in_transaction(self._load_totals)

    @property
    def last_brokers(self) -> str | None:
        """The brokers that the collector last connected to."""
        return self._in_transaction(lambda: self._db.execute("SELECT reached FROM facts").fetchone()[0])  # type: ignore[no-any-return]

    def set_last_brokers(self, brokers: str) -> None:
        self._in_transaction(lambda: self._db.execute("UPDATE facts SET reached = ?", (brokers,)))

    def add(self, record: Telemetry) -> None:
        self._in_transaction(lambda: self._add(record))

    def take(self, count: int) -> list[Spooled]:
        """The oldest records. They stay in the spool until `confirm` is called."""
        return self._in_transaction(lambda: self._take(count))

    def confirm(self) -> None:
        self._in_transaction(self._confirm)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _in_transaction(self, action: Callable[[], Result]) -> Result:
        """Runs the action in one transaction.

        If the disk is full or fails, the spool moves to memory so that sampling continues.
        """
        with self._lock:
            try:
                with self._db:
                    return action()
            except sqlite3.DatabaseError as error:
                if not self.path:
                    raise
                log.warning("Cannot use %s: %s. Records wait in memory until the next start.", self.path, error)
                self._db, self.path = spool_file.move_to_memory(self._db), None
                self._load_totals()
                with self._db:
                    return action()

    def _load_totals(self) -> None:
        self.records, self.size_bytes = self._db.execute(
            f"SELECT count(), ifnull(sum({_SIZE}), 0) FROM records"
        ).fetchone()
        (self.dropped,) = self._db.execute("SELECT dropped FROM facts").fetchone()

    def _add(self, record: Telemetry) -> None:
        value = record.encode()
        whole, events = self._compress(value), record.events
        has_room = len(value) <= MAX_RECORD_BYTES and self._make_room(len(whole))
        if not has_room:
            self._count_drop()
            if self.size_bytes + len(whole) > self._limit_bytes:
                # Only events are left. New ones are always kept, but repeats are dropped so that a storm cannot fill
                # the disk.
                bare = dict.fromkeys(event.model_copy(update={"text": None}) for event in events)
                events = [event for event in bare if (record.node, event) not in self._events_held]
        if has_room or events:
            self._events_held.update((record.node, event) for event in events)
            events_only = self._compress(_only_events(record, events).encode()) if events else None
            row = record.node, whole if has_room else None, events_only
            self._db.execute("INSERT INTO records (node, whole, events) VALUES (?, ?, ?)", row)
            self.records += 1
            self.size_bytes += sum(len(part or "") for part in row) + ROW_OVERHEAD_BYTES

    def _make_room(self, size_bytes: int) -> bool:
        oldest = f"SELECT id, {_SIZE}, length(whole), events FROM records WHERE whole NOT NULL AND id > ? ORDER BY id"
        while self.size_bytes + size_bytes > self._limit_bytes:
            if not (row := self._db.execute(f"{oldest} LIMIT 1", (self._taken_until,)).fetchone()):
                return False
            row_id, row_bytes, whole_bytes, events = row
            if events:
                self._db.execute("UPDATE records SET whole = NULL WHERE id = ?", (row_id,))
            else:
                self._db.execute("DELETE FROM records WHERE id = ?", (row_id,))
                self.records -= 1
            self.size_bytes -= whole_bytes if events else row_bytes
            self._count_drop()
        return True

    def _count_drop(self) -> None:
        self._db.execute("UPDATE facts SET dropped = dropped + 1")
        self.dropped += 1

    def _take(self, count: int) -> list[Spooled]:
        taken = []
        oldest = self._db.execute("SELECT id, node, ifnull(whole, events) FROM records ORDER BY id LIMIT ?", (count,))
        for self._taken_until, node, packed in oldest.fetchall():
            try:
                taken.append(Spooled(node, zstd.decompress(packed)))
            except zstd.ZstdError:
                log.warning("A record in %s is damaged, and is left out.", self.path)
                self._count_drop()
        return taken

    def _confirm(self) -> None:
        sent = "FROM records WHERE id <= ?"
        records, size = self._db.execute(f"SELECT count(), total({_SIZE}) {sent}", (self._taken_until,)).fetchone()
        self._db.execute(f"DELETE {sent}", (self._taken_until,))
        self.records, self.size_bytes, self._taken_until = self.records - records, self.size_bytes - int(size), 0
        self._events_held.clear()


def _only_events(record: Telemetry, events: list[Event]) -> Telemetry:
    return record.model_copy(update={"gpus": [], "metrics": {}, "events": events} | dict.fromkeys(_DETAILS))
