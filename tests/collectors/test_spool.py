import json
import resource
import signal
import sqlite3

import pytest

from gpuvigil.collectors.spool import Spool
from gpuvigil.schemas.errors import GpuvigilError
from tests.support import scenes

LARGE = 10**9


def scene(seconds, **options):
    return list(scenes.scene(seconds, **options))


def filled(folder, records, limit=LARGE):
    spool = Spool(folder, "gpu", limit)
    for record in records:
        spool.add(record)
    return spool


def contents(spool):
    return [value for _, value in spool.take(10**6)]


def test_records_stay_in_order_until_they_are_confirmed_also_over_a_restart(tmp_path):
    records = scene(10)
    spool = filled(tmp_path, records)
    spool.take(3)
    spool.confirm()
    spool.take(3)
    spool.close()

    again = Spool(tmp_path, "gpu", LARGE)

    assert contents(again) == [record.encode() for record in records[3:]]
    again.confirm()
    assert (again.records, again.size_bytes) == (0, 0)


def test_when_it_is_full_the_oldest_readings_go_and_are_counted_and_events_stay(tmp_path):
    records = scene(300, xids={2: [(0, 48)], 50: [(1, 79)]})
    filled(tmp_path, records, limit=20_000).close()

    spool = Spool(tmp_path, "gpu", 20_000)
    first, second, *rest = contents(spool)

    assert [(json.loads(each)["events"][0]["code"], json.loads(each)["metrics"]) for each in (first, second)] == [
        (48, {}),
        (79, {}),
    ]
    assert rest == [record.encode() for record in records[spool.dropped :]]
    assert 19_000 < spool.size_bytes <= 20_000


def test_a_storm_of_one_xid_does_not_grow_it_and_another_still_gets_in(tmp_path):
    spool = filled(tmp_path, scene(1000, xids={t: [(0, 13)] for t in range(999)} | {999: [(1, 79)]}), limit=20_000)

    assert spool.size_bytes < 21_000
    assert json.loads(contents(spool)[-1])["events"][0]["code"] == 79


def test_two_collectors_do_not_share_a_file(tmp_path):
    first, second = filled(tmp_path, scene(2)), filled(tmp_path, scene(3))

    assert (first.records, second.records) == (2, 3)
    assert None is not first.path != second.path is not None


@pytest.mark.parametrize(("damaged_at", "fewest_saved"), [(0, 0), (50_000, 280)])
def test_a_damaged_file_is_set_aside_and_what_is_sound_in_it_is_kept(tmp_path, caplog, damaged_at, fewest_saved):
    records = scene(300)
    spool = filled(tmp_path, records)
    spool.close()
    with spool.path.open("r+b") as file:
        file.seek(damaged_at)
        file.write(b"\xff" * 2000)

    saved = contents(filled(tmp_path, records[:1]))

    assert "is damaged" in caplog.text
    assert len(saved) > fewest_saved
    assert set(saved) <= {record.encode() for record in records}
    assert spool.path.with_suffix(".damaged").exists()


def test_a_disk_that_fills_up_or_cannot_be_written_loses_nothing_while_the_collector_runs(tmp_path, caplog):
    records = scene(300)
    (tmp_path / "file").touch()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        spools = [filled(folder, records) for folder in (tmp_path, tmp_path / "file")]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)

    for spool in spools:
        assert (spool.path, contents(spool)) == (None, [record.encode() for record in records])
    assert caplog.text.count("wait in memory") == 2


def test_the_file_of_a_later_release_is_refused_and_left_alone(tmp_path):
    spool = filled(tmp_path, scene(1))
    spool.close()
    db = sqlite3.connect(spool.path)
    db.execute("PRAGMA user_version = 2")
    db.close()

    with pytest.raises(GpuvigilError, match="newer release"):
        Spool(tmp_path, "gpu", LARGE)
