import pytest

from gpuvigil.models.engine import Engine
from tests.support.scenes import (
    FOREVER,
    HOUR,
    IDLE,
    MINUTE,
    alerts_of,
    at,
    between,
    scene,
    seconds_in,
    story,
    with_reboots,
)


def test_a_burst_of_xids_is_one_alert_at_once_led_by_its_cause():
    fired, *_ = alerts = alerts_of(scene(60, xids={10: [(1, 45), (1, 48), (1, 63)], 11: [(1, 45), (1, 48)]}))

    assert story(alerts) == [("xid", "critical", [1])]
    assert (fired.evidence["xids"], fired.action, seconds_in(fired)) == ([48, 45, 63], "reset_gpu", 10)


def test_an_episode_keeps_its_id_as_it_worsens_and_resolves():
    alerts = alerts_of(with_reboots(scene(HOUR, step=10, xids={10: [(0, 94)], 20: [(0, 95)]}), 1800))

    assert story(alerts) == [("xid", "warning", [0]), ("xid", "critical", [0]), ("xid", "recovered", [0])]
    assert [(alert.id, alert.revision, alert.started_at) for alert in alerts] == [
        (alerts[0].id, revision, at(10)) for revision in range(3)
    ]


def test_a_fault_of_the_application_never_pages_and_repeats_escalate():
    bursts = {minute * MINUTE: [(2, 13)] * 70 + [(2, 43)] for minute in range(0, 90, 10)}

    assert story(alerts_of(scene(90 * MINUTE, step=10, xids=bursts))) == [
        ("app_fault", "info", [2]),
        ("app_fault", "warning", [2]),
    ]


def test_a_hardware_xid_that_keeps_returning_asks_for_a_replacement():
    records = scene(7 * HOUR, step=60, xids={hour * HOUR: [(0, 48)] for hour in (0, 3, 6)})

    alerts = alerts_of(with_reboots(records, HOUR, 4 * HOUR))

    assert [alert.action for alert in alerts if alert.state == "firing"] == ["reset_gpu", "reset_gpu", "replace"]


def test_harmless_xids_raise_nothing_and_unknown_ones_warn():
    assert alerts_of(scene(9, xids={1: [(0, 43), (1, 45), (2, 121)]})) == []
    assert story(alerts_of(scene(9, xids={1: [(0, 4242)]}))) == [("xid", "warning", [0])]


def test_gpus_that_fall_off_the_bus_together_are_one_alert_and_no_xid():
    xids = {100: [(gpu, code) for gpu in range(4) for code in (79, 154)]}
    alerts = alerts_of(scene(600, between(100, 400, range(4), {"status": "lost"}), xids=xids))

    assert story(alerts) == [("gpu_lost", "critical", [0, 1, 2, 3]), ("gpu_lost", "recovered", [0, 1, 2, 3])]
    assert (seconds_in(alerts[0]), alerts[0].evidence["xids"]) == (100, [79])


@pytest.mark.parametrize(
    ("changes", "seen_by", "within_s"),
    [
        ({"status": "lost"}, "nvml_error", 0),
        (None, "absent", 30),
        (IDLE | {"frozen": True, "memory_used_bytes": None}, "series_vanished", 40),
        ({"frozen": True, "power_w": 465.21}, "frozen", 130),
    ],
)
def test_each_way_of_being_lost_is_seen(changes, seen_by, within_s):
    (alert,) = alerts_of(scene(400, between(100, FOREVER, [2], changes)))

    assert story([alert]) == [("gpu_lost", "critical", [2])]
    assert (alert.evidence["seen_by"], alert.subjects[0].uuid) == (seen_by, "GPU-n1-2")
    assert seconds_in(alert) <= 100 + within_s


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(lambda t, gpu: IDLE | {"frozen": True}, id="an idle GPU repeats itself"),
        pytest.param(lambda t, gpu: {"frozen": True}, id="whole watts stand still at the cap"),
        pytest.param(lambda t, gpu: {"frozen": True, "power_w": 600.5 + t // 30}, id="an exporter serves its cache"),
        pytest.param(between(100, 105, [1], None), id="a few rows are missing"),
        pytest.param(between(100, FOREVER, range(4), {"memory_used_bytes": None}), id="an upgrade drops a series"),
        pytest.param(between(100, FOREVER, [1], {"uuid": "GPU-new"}), id="a GPU is swapped"),
    ],
)
def test_what_only_looks_lost_raises_nothing(script):
    assert alerts_of(scene(600, script)) == []


@pytest.mark.parametrize(
    ("gpus", "changes", "severity", "after_s"),
    [
        pytest.param(1, {"power_w": 465.21}, "warning", 120, id="the source itself may be stuck"),
        pytest.param(1, {"power_w": 465.21, "energy_j": 5e6}, "warning", 120, id="a stuck source repeats energy too"),
        pytest.param(4, {"power_w": 465.21}, "critical", 120, id="the other GPUs go on changing"),
        pytest.param(4, {"power_w": 140.21}, "warning", 480, id="it may be waiting"),
    ],
)
def test_frozen_readings_page_only_with_a_second_sign(gpus, changes, severity, after_s):
    script = between(100, FOREVER, [0], changes | {"frozen": True, "memory_utilization_pct": 40})

    alerts = alerts_of(scene(700, script, gpus=gpus, step=10))

    (lost,) = (alert for alert in alerts if alert.kind == "gpu_lost")
    assert (lost.severity, seconds_in(lost)) == (severity, 100 + after_s)


def test_replacing_a_lost_gpu_closes_its_alert():
    def script(t, gpu):
        return {} if gpu != 3 or t < 50 else None if t < 200 else {"uuid": "GPU-new"}

    assert story(alerts_of(scene(300, script))) == [("gpu_lost", "critical", [3]), ("gpu_lost", "replaced", [3])]


def test_the_gpu_that_is_missing_is_named_when_a_reboot_renumbers_the_rest():
    def without_gpu_1(t, gpu):
        return {"uuid": f"GPU-n1-{gpu + (gpu >= 1)}"}

    (alert,) = alerts_of(scene(60), scene(60, without_gpu_1, gpus=3, start=600))

    assert [subject.uuid for subject in alert.subjects] == ["GPU-n1-1"]


def test_a_gpu_whose_calls_hang_is_stalled_and_not_lost():
    alerts = alerts_of(scene(600, between(100, 300, [1], {"status": "stalled"})))

    assert story(alerts) == [("driver_stalled", "critical", [1]), ("driver_stalled", "recovered", [1])]


@pytest.mark.parametrize(
    ("status", "seconds", "alerts"),
    [("stalled", 20, 0), ("stalled", 90, 1), ("unavailable", 200, 0), ("unavailable", 400, 1)],
)
def test_a_driver_that_is_silent_for_long_is_one_alert_on_the_node(status, seconds, alerts):
    silent = scene(seconds, gpus=0, start=60, driver_status=status)

    assert story(alerts_of(scene(60), silent)) == [("driver_stalled", "critical", [None])] * alerts


def test_a_stall_that_an_xid_explains_adds_no_alert():
    records = scene(300, between(100, FOREVER, [1], {"status": "stalled"}), xids={100: [(1, 119)]})

    assert story(alerts_of(records)) == [("xid", "critical", [1])]


def through_an_exporter(seconds, refresh_s, phase_s=0, gpus=4, stuck_at=FOREVER, back_at=FOREVER, frozen=()):
    """Scraped every 10 s. The GPUs in `frozen` have died at the 20th minute."""

    def script(t, gpu):
        last = min(t, 1200) if gpu in frozen else stuck_at if stuck_at <= t < back_at else t
        refresh = (last + phase_s) // refresh_s
        return {
            "frozen": True,
            "power_w": 600.25 + (refresh * 7 + gpu) % 5,
            "energy_j": 1e9 + 600 * refresh_s * refresh,
        }

    return scene(seconds, script, gpus=gpus, step=10)


@pytest.mark.parametrize("gpus", [1, 4])
@pytest.mark.parametrize(("refresh_s", "phase_s"), [(180, 0), (180, 160), (300, 280), (600, 0)])
def test_an_exporter_that_refreshes_slowly_raises_nothing(gpus, refresh_s, phase_s):
    assert alerts_of(through_an_exporter(2400, refresh_s, phase_s, gpus)) == []


def test_a_gpu_that_freezes_behind_a_slow_exporter_is_still_lost():
    assert story(alerts_of(through_an_exporter(2400, 180, frozen=[2]))) == [("gpu_lost", "critical", [2])]


def test_a_source_that_stands_still_as_a_whole_is_blind_and_loses_no_gpu():
    engine = Engine()

    alerts = alerts_of(through_an_exporter(1500, 30, stuck_at=300, back_at=1200), engine=engine)

    assert story(alerts) == [("node_silent", "warning", [None]), ("node_silent", "recovered", [None])]
    assert "source is stuck" in alerts[0].summary
    blind = [each.blind.get("overheating") for each in engine.summaries if at(500) < each.start < at(1100)]
    assert set(blind) == {"its source is stuck"}
