import random
import time

import pytest

from gpuvigil.broker.topics import Topics
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.node.stage import NodeStage
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.streams.checkpoints import Checkpoint, Logs, checkpoint_records, restore_latest
from gpuvigil.streams.partition import restore
from gpuvigil.streams.stages import Place, TelemetryToSummaries

OLDEST, OLDER, NEWEST = (Checkpoint(10 * n, random.Random(n).randbytes(1_200_000), n % 2) for n in range(3))


def latest_checkpoint(name, records):
    return restore_latest(name, records, lambda checkpoint: checkpoint)


def records_of(checkpoint):
    return [(key.encode(), value) for key, value in checkpoint_records("node/0", checkpoint)]


def test_a_large_snapshot_fits_kafkas_limit_and_comes_back_whole():
    records = records_of(OLDER) + records_of(NEWEST)

    assert max(len(value) for _, value in records) < 1_000_000
    assert latest_checkpoint("node/0", dict(records)) == NEWEST


def test_dying_at_any_point_of_a_checkpoint_leaves_the_one_before():
    for written in range(len(records_of(NEWEST))):
        compacted = dict(records_of(OLDEST) + records_of(OLDER) + records_of(NEWEST)[:written])

        assert latest_checkpoint("node/0", compacted) == OLDER


def test_a_checkpoint_of_a_later_release_is_refused_and_not_overwritten():
    records = dict(records_of(OLDER))
    records[b"node/0/1"] = records[b"node/0/1"].replace(b'"version":1', b'"version":2')

    with pytest.raises(GpuvigilError, match="newer release"):
        latest_checkpoint("node/0", records)


def test_a_checkpoint_that_is_whole_but_does_not_load_falls_back_too():
    sound = Checkpoint(10, NodeStage().snapshot(), 0)
    records = dict(records_of(sound) + records_of(Checkpoint(20, sound.snapshot[:-5], 1)))

    assert restore_latest("node/0", records, lambda each: NodeStage(snapshot=each.snapshot) and each) == sound


def test_partitions_are_saved_once_a_minute_one_at_a_time_and_late_in_a_window(monkeypatch):
    saves = []
    for number in range(8):
        partition = restore(TelemetryToSummaries, Place(Topics("t"), number, 8, Registry(), 1), {}, 0, Logs(), None)
        partition.saved_at = 600
        for second in range(600, 660):
            monkeypatch.setattr(time, "time", lambda now=second: now)
            if partition.is_due(60):
                partition.saved_at = second
                saves.append(second)

    assert len(saves) == len(set(saves)) == 8
    assert all(15 < second % 30 < 29 for second in saves)
