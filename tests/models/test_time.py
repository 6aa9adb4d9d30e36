"""Live time: watermarks, late data, and wrong clocks."""

from datetime import timedelta

import pytest

from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.schemas.telemetry import Tick
from gpuvigil.schemas.timeline import ABANDONED_RECORDING_S
from tests.support.live import Live
from tests.support.scenes import HOUR, START, at, between, scene, seconds_in, story
from tests.support.site import Site

YEAR = 365 * 24 * HOUR
SLOW = between(0, float("inf"), [3], {"sm_clock_mhz": 1500, "power_w": 500})


def test_a_window_waits_for_every_partition_but_a_fact_does_not():
    live = Live()
    live.tick(0)

    alone = [alert for each in scene(300, SLOW, xids={200: [(0, 48)]}) for alert in live.append(each, seconds_in(each))]
    caught_up = live.tick(300)

    assert story(alone) == [("xid", "critical", [0])]
    assert story(caught_up) == [("slow_gpu", "warning", [3])]
    assert seconds_in(caught_up[0]) == 120


def test_open_alerts_are_sent_again_unchanged_every_hour():
    live = Live()
    (alert,) = live.run(scene(200, SLOW))

    repeats = [each for minute in range(4, 150) for each in live.tick(minute * 60) if each.kind == alert.kind]

    assert repeats == [alert, alert]


def test_data_that_comes_hours_late_keeps_its_own_time():
    live = Live()
    live.tick(5 * HOUR)
    spooled = [record.model_copy(update={"sent_at": record.time}) for record in scene(300, SLOW)]

    alerts = live.run(spooled, appended=lambda record: 5 * HOUR + seconds_in(record) / 1000) + live.tick(5.1 * HOUR)

    alert, no_longer_late = alerts
    assert (alert.kind, seconds_in(alert), alert.id) == ("slow_gpu", 120, no_longer_late.id)


@pytest.mark.parametrize("error_s", [-YEAR, YEAR])
@pytest.mark.parametrize("wrong_from", [0, 60])
def test_a_node_with_a_wrong_clock_is_still_watched_in_true_time(error_s, wrong_from):
    live, alerts = Live(), []
    for record in scene(400, SLOW):
        true_time = seconds_in(record)
        claimed = record.time + timedelta(seconds=error_s * (true_time >= wrong_from))
        alerts += live.append(record.model_copy(update={"time": claimed, "sent_at": claimed}), true_time)
        alerts += live.tick(true_time)

    assert story(alerts) == [("slow_gpu", "warning", [3])]
    assert START < alerts[0].time < at(240)


def test_an_xid_in_a_record_that_was_overtaken_counts_once():
    live = Live()
    records = list(scene(10, xids={3: [(1, 48)]}))

    alerts = live.run([*records[:3], *records[4:], records[3], records[3]], appended=lambda record: 10)

    assert story(alerts) == [("xid", "critical", [1])]


def test_a_recording_named_like_a_live_cluster_cannot_touch_it():
    live = Live()
    live.run(scene(200, SLOW))
    for record in scene(600):
        assert live.append(record.model_copy(update={"recording": "r"}), 200) == []

    end = Tick(time=at(600), cluster="default", recording="r", end=True)
    assert live.append(end, 200, 0) + live.append(end, 200, 1) == []
    assert story(live.run(scene(400, start=200))) == [("slow_gpu", "recovered", [3])]


def test_a_live_window_stays_open_for_five_seconds_after_its_end():
    """Fleet windows end at 5 s past each half minute."""
    stage = NodeStage()

    def watermarks(seconds):
        outputs = stage.process([Logged(seconds, Tick(time=at(seconds)), at(seconds).timestamp())])
        return [seconds_in(output) for output in outputs]

    watermarks(30)

    assert [watermarks(seconds) for seconds in (35, 39, 40, 41)] == [[], [], [35], []]


@pytest.mark.parametrize("repeated_at", [[20], [20, 21, 1000]])
def test_a_record_that_is_sent_again_does_not_bring_back_its_closed_xid(repeated_at):
    (xid,) = scene(1, start=5, xids={5: [(1, 48)]})
    site = Site().run(scene(5), [xid], scene(5, start=6))
    site.resolve(*site.open)

    for time in repeated_at:
        site.run(scene(1, start=time))
        site.send(xid)

    assert [alert.state for alert in site.alerts if alert.kind == "xid"] == ["firing", "resolved"]


def test_live_time_drops_a_recording_only_once_it_has_been_abandoned():
    stage, (record,) = NodeStage(), scene(1, recording="r")

    def nodes_at(seconds):
        stage.process([Logged(seconds, Tick(time=at(seconds)), at(seconds).timestamp())])
        return stage.nodes

    stage.process([Logged(0, record, at(0).timestamp())])

    assert [nodes_at(seconds) for seconds in range(0, round(ABANDONED_RECORDING_S), 60)][-1] == 1
    assert [nodes_at(round(ABANDONED_RECORDING_S) + seconds) for seconds in (60, 120)][-1] == 0
