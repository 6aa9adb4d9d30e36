"""Live records on disk, from when they are made until Kafka has them."""

import logging
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar

import zstandard

from gpuvigil.collectors import spool_file
from gpuvigil.schemas.base import MAX_RECORD_BYTES
from gpuvigil.schemas.telemetry import Event, Telemetry

log = logging.getLogger(__name__)

ROW_OVERHEAD_BYTES = 48
_SIZE = f"ifnull(length(whole), 0) + ifnull(length(events), 0) + length(node) + {ROW_OVERHEAD_BYTES}"
_DETAILS = ("driver_status", "host", "ports", "instances", "processes", "jobs", "steps")

Result = TypeVar("Result")


class Spooled(NamedTuple):
    node: str
    value: bytes


class Spool:
    """When it is full the oldest readings go, and their events stay. One thread adds while another takes."""

    def __init__(self, folder: Path, name: str, limit_bytes: int) -> None:
        self._db, self.path = spool_file.open_in(folder, name)
        self._limit_bytes = limit_bytes
        self._lock = threading.Lock()
        self._compress = zstandard.ZstdCompressor(level=1, write_checksum=True).compress
        self._taken_until = 0  # the id of the last row that is on its way
        self._events_held: set[tuple[str, Event]] = set()
        self.records = self.size_bytes = self.dropped = 0
        self._safely(self._take_stock)

    @property
    def has_reached(self) -> str | None:
        """The brokers that last took records from it."""
        return self._safely(lambda: self._db.execute("SELECT reached FROM facts").fetchone()[0])  # type: ignore[no-any-return]

    def note_reached(self, brokers: str) -> None:
        self._safely(lambda: self._db.execute("UPDATE facts SET reached = ?", (brokers,)))

    def add(self, record: Telemetry) -> None:
        self._safely(lambda: self._add(record))

    def take(self, count: int) -> list[Spooled]:
        """The oldest. They stay until `confirm`."""
        return self._safely(lambda: self._take(count))

    def confirm(self) -> None:
        self._safely(self._confirm)

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def _safely(self, action: Callable[[], Result]) -> Result:
        """In one transaction. A disk that fills up or fails must not stop the sampling."""
        with self._lock:
            try:
                with self._db:
                    return action()
            except sqlite3.DatabaseError as error:
                if not self.path:
                    raise
                log.warning("Cannot use %s: %s. Records wait in memory until the next start.", self.path, error)
                self._db, self.path = spool_file.move_to_memory(self._db), None
                self._take_stock()
                with self._db:
                    return action()

    def _take_stock(self) -> None:
        self.records, self.size_bytes = self._db.execute(
            f"SELECT count(), ifnull(sum({_SIZE}), 0) FROM records"
        ).fetchone()
        (self.dropped,) = self._db.execute("SELECT dropped FROM facts").fetchone()

    def _add(self, record: Telemetry) -> None:
        value = record.encode()
        whole, events = self._compress(value), record.events
        has_room = len(value) <= MAX_RECORD_BYTES and self._make_room(len(whole))
        if not has_room:
            self._count_a_loss()
            if self.size_bytes + len(whole) > self._limit_bytes:
                # Nothing but events is left. Only repeats of these can go, or a storm would fill the disk.
                events = [each for each in dict.fromkeys(events) if (record.node, each) not in self._events_held]
        if has_room or events:
            self._events_held.update((record.node, each) for each in events)
            bare = self._compress(_only_events(record, events).encode()) if events else None
            row = record.node, whole if has_room else None, bare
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
            self._count_a_loss()
        return True

    def _count_a_loss(self) -> None:
        self._db.execute("UPDATE facts SET dropped = dropped + 1")
        self.dropped += 1

    def _take(self, count: int) -> list[Spooled]:
        taken = []
        oldest = self._db.execute("SELECT id, node, ifnull(whole, events) FROM records ORDER BY id LIMIT ?", (count,))
        for self._taken_until, node, packed in oldest.fetchall():
            try:
                taken.append(Spooled(node, zstandard.decompress(packed, MAX_RECORD_BYTES)))
            except zstandard.ZstdError:
                log.warning("A record in %s is damaged, and is left out.", self.path)
                self._count_a_loss()
        return taken

    def _confirm(self) -> None:
        sent = "FROM records WHERE id <= ?"
        records, size = self._db.execute(f"SELECT count(), total({_SIZE}) {sent}", (self._taken_until,)).fetchone()
        self._db.execute(f"DELETE {sent}", (self._taken_until,))
        self.records, self.size_bytes, self._taken_until = self.records - records, self.size_bytes - int(size), 0
        self._events_held.clear()


def _only_events(record: Telemetry, events: list[Event]) -> Telemetry:
    return record.model_copy(update={"gpus": [], "metrics": {}, "events": events} | dict.fromkeys(_DETAILS))
