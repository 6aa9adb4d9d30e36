"""The fleet stage takes urgent facts in the middle of its long work, and its alerts stay the same."""

import random
from collections import Counter
from datetime import timedelta

import pytest

from gpuvigil.models.alerts.lifecycle import Lifecycle
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.schemas.operations import Silence
from gpuvigil.schemas.repairs import Stay, paginate
from gpuvigil.schemas.summaries import Facts, Watermark
from tests.support.scenes import DAY, LOCKED, at, merged, scene, seconds_in, story

XID_AT = 500


@pytest.fixture(scope="module")
def log():
    """Every node has a slow GPU for a while. One logs an Xid just after a window, one leaves, and one starts afresh."""
    rng = random.Random(0)

    def node(number):
        onset = rng.randrange(60, 300)
        xids = {XID_AT: [(0, 48)]} if number == 0 else {rng.randrange(0, 600, 10): [(2, 31 + 17 * (number % 2))]}
        seconds = 200 if number == 7 else 900

        def script(t, gpu):
            return LOCKED if gpu == 1 and onset <= t < onset + 300 else {}

        return scene(seconds, script, node=f"n{number}", step=10, xids=xids, labels={"rack": f"r{number % 3}"})

    records = merged(*map(node, range(8)))
    entries = NodeStage().process(Logged(offset, each, each.time.timestamp()) for offset, each in enumerate(records))
    afresh = {"known_since": at(400)}
    return [
        each.model_copy(update=afresh) if getattr(each, "node", "") == "n5" and seconds_in(each) >= 400 else each
        for each in entries
    ]


def in_slices(stage, entries, slices):
    alerts = []
    for entry in entries:
        alerts += stage.process([entry], defers=True)
        for _ in range(slices()):
            alerts += stage.proceed() if stage.is_busy else []
    return alerts + stage.process([])


def with_a_repair_log(log):
    stays = [Stay(gpu=f"old-{gpu}", start=at(-90 * DAY), end=at(-gpu * DAY), failure="DBE") for gpu in range(1, 30)]
    place = next(place for place, each in enumerate(log) if seconds_in(each) >= 130)
    return [*log[:place], *paginate("default", at(0), stays), *log[place:]]


@pytest.mark.parametrize("seed", range(5))
def test_however_its_work_is_sliced_it_gives_the_same_alerts_and_rankings(log, seed):
    rng, entries = random.Random(seed), with_a_repair_log(log)
    silence = Silence(id="s", time=at(300), until=at(300) + timedelta(minutes=4), nodes="n2", by="a", reason="b")
    entries.insert(len(entries) // 2, silence)
    whole, sliced = FleetStage(), FleetStage()

    expected, alerts = whole.process(entries), in_slices(sliced, entries, lambda: rng.randint(0, 2 * seed))

    assert {alert.kind for alert in expected} >= {"xid", "app_fault", "slow_gpu", "node_silent"}
    assert sorted(alert.encode() for alert in alerts) == sorted(alert.encode() for alert in expected)
    assert sliced.take_rankings() == whole.take_rankings()


def test_an_xid_does_not_wait_for_a_window_and_the_window_counts_as_judged_only_afterwards(log):
    facts = next(each for each in log if isinstance(each, Facts) and each.node == "n0")
    before, stage = log[: log.index(facts)], FleetStage()
    last_mark = max(place for place, each in enumerate(before) if isinstance(each, Watermark))
    stage.process(before[:last_mark])
    judged_until = stage.judged_until

    alerts = stage.process([*before[last_mark:], facts], defers=True)

    assert ("xid", "critical", [0]) in story(alerts)
    assert (stage.is_busy, stage.judged_until) == (True, judged_until)
    stage.process([])
    assert stage.judged_until == judged_until + 30


def test_a_new_alert_does_not_go_through_all_that_are_open(log, monkeypatch):
    monkeypatch.delattr(Lifecycle, "open_alerts")

    assert FleetStage().process(log)


def test_the_windows_of_a_fleet_are_evaluated_a_few_at_a_time_and_all_before_their_watermark():
    records = merged(*(scene(45, node=f"n{number}", gpus=1) for number in range(32)))
    stage, summaries = NodeStage(), Counter()

    for offset, record in enumerate(records):
        outputs = stage.process([Logged(offset, record, record.time.timestamp())])
        summaries.update(seconds_in(record) for output in outputs if output.type == "summary")

    assert summaries == dict.fromkeys(range(30, 38), 4)
