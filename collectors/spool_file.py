"""The spool's SQLite file: its format, its lock, and recovery when it cannot be used."""

import logging
import sqlite3
from contextlib import closing, suppress
from itertools import count
from pathlib import Path

from gpuvigil.schemas.errors import GpuvigilError

log = logging.getLogger(__name__)

SPOOL_VERSION = 1

# `whole` is a record, and `events` the same without its readings. Both are JSON in a zstd frame.
_TABLES = f"""
    BEGIN;
    CREATE TABLE records (id INTEGER PRIMARY KEY, node TEXT NOT NULL, whole BLOB, events BLOB);
    CREATE INDEX with_readings ON records (id) WHERE whole NOT NULL;
    CREATE TABLE facts (dropped INTEGER NOT NULL, reached TEXT);
    INSERT INTO facts VALUES (0, NULL);
    PRAGMA user_version = {SPOOL_VERSION};
    COMMIT;
"""
# The lock is held from the first write until the process ends. Small pages keep each second's writes small.
_SETTINGS = """
    PRAGMA page_size = 1024;
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    BEGIN EXCLUSIVE;
    COMMIT;
"""
_DAMAGE = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class _DamagedError(Exception):
    pass


def open_in(folder: Path, name: str) -> tuple[sqlite3.Connection, Path | None]:
    """Opens the first file of this name that no other collector has locked. If none can be written, it uses memory."""
    for number in count(1):
        path = folder / f"spool.{name}.{number}.db"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            return _open_or_recover(path), path
        except (OSError, sqlite3.Error) as error:
            if getattr(error, "sqlite_errorcode", None) != sqlite3.SQLITE_BUSY:
                reason = error.strerror if isinstance(error, OSError) else error
                log.warning("Cannot write %s: %s. In an outage, records wait in memory. Set state_dir.", path, reason)
                break
    return _open(":memory:"), None


def move_to_memory(failing: sqlite3.Connection) -> sqlite3.Connection:
    with closing(failing):
        return _copy_readable_rows(failing, _open(":memory:"))


def _open_or_recover(path: Path) -> sqlite3.Connection:
    with suppress(_DamagedError):
        return _open(path)
    renamed = path.replace(path.with_suffix(".damaged"))
    log.warning("%s is damaged. It is kept as %s, and what can be read of it is sent.", path, renamed.name)
    with closing(sqlite3.connect(renamed)) as damaged:
        return _copy_readable_rows(damaged, _open(path))


def _open(path: Path | str) -> sqlite3.Connection:
    db = sqlite3.connect(path, timeout=0, check_same_thread=False)
    try:
        db.executescript(_SETTINGS)
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > SPOOL_VERSION:
            raise GpuvigilError(f"{path} is from a newer release. Upgrade this collector, or move the file away.")
        if db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise _DamagedError
        if not version:
            db.executescript(_TABLES)
    except Exception as error:
        db.close()
        if getattr(error, "sqlite_errorcode", None) in _DAMAGE:
            raise _DamagedError from error
        raise
    return db


def _copy_readable_rows(old: sqlite3.Connection, new: sqlite3.Connection) -> sqlite3.Connection:
    with new:
        with suppress(sqlite3.DatabaseError):
            new.executemany("UPDATE facts SET dropped = ?, reached = ?", old.execute("SELECT * FROM facts"))
        # Rows are read from both ends, so that only the damaged part is lost.
        for order in ("ASC", "DESC"):
            with suppress(sqlite3.DatabaseError):
                for row in old.execute(f"SELECT * FROM records ORDER BY id {order}"):
                    new.execute("INSERT OR IGNORE INTO records VALUES (?, ?, ?, ?)", row)
    return new
