"""The history file's migrations, on a file that the first release wrote."""

import lzma
import shutil
from contextlib import closing
from pathlib import Path

import duckdb
import pytest

from gpuvigil import GpuvigilError
from gpuvigil.history.database import Database
from gpuvigil.history.migrations import MIGRATIONS, latest_format
from gpuvigil.history.readings import BUILT_IN
from tests.dashboard.history import figures, opened, window

RELEASED = Path(__file__).parents[1] / "stored/v1/history.duckdb.xz"
LATEST = latest_format()
ADD_NOTES = "ALTER TABLE alerts ADD COLUMN note VARCHAR; UPDATE alerts SET note = kind; CREATE TABLE notes (id VARCHAR)"
COLUMNS = "SELECT table_name, column_name, data_type FROM duckdb_columns() WHERE NOT internal ORDER BY 1, column_index"


@pytest.fixture
def released(tmp_path):
    (tmp_path / "history").write_bytes(lzma.decompress(RELEASED.read_bytes()))
    return tmp_path / "history"


def contents(path):
    """Every row of every table, read without gpuvigil."""
    with closing(duckdb.connect(path, read_only=True)) as connection:
        tables = [name for (name,) in connection.execute("SHOW TABLES").fetchall()]
        return {name: connection.execute(f"FROM {name} ORDER BY ALL").fetchall() for name in tables}


def test_migrations_are_numbered_from_one_with_no_gap():
    assert list(MIGRATIONS) == list(range(1, LATEST + 1))


def test_a_released_file_keeps_every_row_and_gets_the_schema_of_a_new_one(released):
    before = contents(released)

    with closing(Database.open(released)) as old, closing(Database.open(None)) as new:
        assert old.rows(COLUMNS) == new.rows(COLUMNS)
        assert BUILT_IN.keys() <= {each["column_name"] for each in new.rows("DESCRIBE windows")}

    after = contents(released)
    assert after.pop("gpuvigil") == [(LATEST,)]
    assert before["windows"]
    for table in before.keys() & after.keys():
        width = max(map(len, before[table]), default=0)
        assert [row[:width] for row in after[table]] == before[table]


def test_pending_migrations_run_once_and_in_order(released, monkeypatch):
    monkeypatch.setitem(MIGRATIONS, LATEST + 1, ADD_NOTES)
    monkeypatch.setitem(MIGRATIONS, LATEST + 2, "INSERT INTO notes SELECT note FROM alerts WHERE kind = 'xid'")

    Database.open(released).close()

    with closing(Database.open(released)) as database:
        database.insert("alerts", [{"id": "new", "note": "in the new column"}])
        assert database.row("SELECT note FROM alerts WHERE id = 'new'") == {"note": "in the new column"}
    assert (contents(released)["notes"], contents(released)["gpuvigil"]) == ([("xid",)], [(LATEST + 2,)])


def test_a_migration_that_fails_half_way_changes_nothing_and_can_run_again(released, monkeypatch):
    Database.open(released).close()
    before = contents(released)
    monkeypatch.setitem(MIGRATIONS, LATEST + 1, f"{ADD_NOTES}; DELETE FROM windows; SELECT error('disk full')")

    with pytest.raises(GpuvigilError, match=f"to format {LATEST + 1}: .*disk full.* rolled back"):
        Database.open(released)

    assert contents(released) == before
    monkeypatch.setitem(MIGRATIONS, LATEST + 1, ADD_NOTES)
    Database.open(released).close()
    assert contents(released)["gpuvigil"] == [(LATEST + 1,)]


def test_a_reader_sees_the_new_format_and_leaves_the_file_alone(released, tmp_path, monkeypatch):
    killed = tmp_path / "killed"
    with closing(duckdb.connect(released)) as server:
        server.execute("UPDATE alerts SET kind = 'only in the log'")
        for suffix in ("", ".wal"):
            shutil.copyfile(f"{released}{suffix}", f"{killed}{suffix}")
    before = killed.read_bytes()
    monkeypatch.setitem(MIGRATIONS, LATEST + 1, ADD_NOTES)

    with closing(Database.open(killed, read_only=True)) as database:
        assert database.rows("SELECT DISTINCT note FROM alerts") == [{"note": "only in the log"}]

    assert killed.read_bytes() == before


@pytest.mark.parametrize("read_only", [False, True])
def test_a_file_of_a_newer_release_is_refused_and_left_alone(released, monkeypatch, read_only):
    with monkeypatch.context() as newer_release:
        newer_release.setitem(MIGRATIONS, LATEST + 1, ADD_NOTES)
        Database.open(released).close()
    before = released.read_bytes()

    with pytest.raises(GpuvigilError, match=f"has format {LATEST + 1}, and this release reads {LATEST}. Upgrade"):
        Database.open(released, read_only=read_only)

    assert released.read_bytes() == before


def test_format_2_takes_time_in_service_and_hard_faults_from_the_older_tables(released):
    with closing(duckdb.connect(released)) as connection:
        # GPU 1 is seen again the next day, and again after a month.
        for days in (1, 30):
            later = ", ".join(f"{name} + {days * 86_400} AS {name}" for name in ("time", "first_at", "last_at"))
            connection.execute(f"INSERT INTO hours SELECT * REPLACE ({later}) FROM hours WHERE gpu = 1 LIMIT 1")
        connection.execute("INSERT INTO alerts SELECT * REPLACE ('b' AS id, 'false_alarm' AS resolution) FROM alerts")

    with closing(Database.open(released)) as database:
        seen = database.rows("SELECT gpu, last_at - first_at AS seconds FROM sightings ORDER BY gpu, first_at")
        faults = database.rows("SELECT gpu, until, to_replace FROM faults")

    assert [tuple(each.values()) for each in seen] == [(0, 60), (1, 86_460), (1, 60)]
    assert faults == [{"gpu": 0, "until": None, "to_replace": False}]


def test_format_4_knows_old_jobs_and_windows_and_takes_unknown_use_out_of_idle(released):
    with closing(duckdb.connect(released)) as connection:
        for table in ("windows", "hours"):
            connection.execute(f"UPDATE {table} SET job = '7', owner = if(gpu = 0, 'ann', NULL)")
            connection.execute(f"UPDATE {table} SET utilization_pct = NULL, use = 'idle' WHERE gpu = 1")
        node, start = connection.execute("SELECT any_value(node), min(time) FROM windows").fetchone()

    store = opened(released)
    store.add([window(start, [("H100", ["7"], 90, 500)] * 2, node, seconds=60, recording="again")])

    found = figures(store, 0, start + 3600)
    assert [found["user", "ann", f"gpu_hours{use}"] for use in ("", "_idle", "_unknown")] == [0.0333, 0, 0.0167]
