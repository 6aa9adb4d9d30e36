"""An alert that goes away is no repair, a false alarm stays closed, and a recording or a backlog says what it is."""

import pytest

from gpuvigil.schemas.alerts import BESIDE_LIVE
from gpuvigil.schemas.faults import is_hard_fault, shows_repair
from gpuvigil.schemas.telemetry import Event, Telemetry
from tests.support.scenes import (
    DAY,
    FOREVER,
    HOUR,
    at,
    between,
    heated,
    nodes,
    scene,
    story,
    with_events,
    with_reboots,
)
from tests.support.site import Site

SHORT_MEMORY = {"forget_after_s": 600, "boot_grace_s": 0}


def uuids(*swapped):
    return lambda t, gpu: {"uuid": f"GPU-new-{gpu}"} if gpu in swapped else {}


def retired(code, how, **settings):
    site = Site(**SHORT_MEMORY | settings).run(with_reboots(scene(60, step=10, xids={10: [(1, code)]})))
    if how == "goodbye":
        site.run([Telemetry(node="n1", time=at(60), gpus=[], goodbye=True)])
    site.wait_until(900)
    return site


def xids_of(site):
    return [alert for alert in site.alerts if alert.kind == "xid"]


@pytest.mark.parametrize("how", ["powered off", "goodbye"])
@pytest.mark.parametrize("lose", [(), ("node", "fleet")])
def test_a_node_that_returns_with_the_gpu_that_had_to_be_replaced_has_its_alert_again(how, lose):
    site = retired(64, how)
    _, gone = xids_of(site)
    assert (gone.resolution, shows_repair(gone), site.open) == ("retired", False, [])
    site.now += 30 * DAY
    site.wait_until(site.now + 100)
    site.restart(lose, **SHORT_MEMORY)
    back = site.now

    site.run(with_reboots(scene(120, step=10, start=back), back - 60))

    (again,) = site.open
    assert (again.summary, again.action, again.started_at, again.revision) == (gone.summary, "replace", at(10), 0)
    assert (xids_of(site)[-1].id, xids_of(site)[-1].merged_into) == (gone.id, again.id)

    site.run(with_reboots(scene(120, uuids(1), step=10, start=back + 120), back + 110))
    assert (site.open, xids_of(site)[-1].resolution) == ([], "replaced")


@pytest.mark.parametrize(
    ("code", "script", "gpus", "booted_at", "ending"),
    [
        pytest.param(64, uuids(1), 4, 890, "replaced", id="the spare has come"),
        pytest.param(64, uuids(0), 1, 890, "replaced", id="another machine has the name"),
        pytest.param(48, uuids(), 4, 890, "recovered", id="it has booted, which resets the GPU"),
        pytest.param(48, uuids(), 4, -DAY, "merged", id="only its collector was away"),
        pytest.param(64, uuids(), 1, 890, "merged", id="the GPU is missing"),
    ],
)
def test_a_retired_alert_gets_a_last_revision_when_its_node_returns(code, script, gpus, booted_at, ending):
    site = retired(code, "goodbye")

    site.run(scene(120, script, gpus=gpus, step=10, start=900, booted_at=at(booted_at)))

    assert (xids_of(site)[-1].resolution, shows_repair(xids_of(site)[-1])) == (ending, ending != "merged")
    assert len(site.open) == len({alert.id for alert in xids_of(site)}) - 1 == (ending == "merged")


def test_a_fault_that_awaits_its_repair_is_sent_again_each_day_and_for_a_new_topic():
    site = retired(64, "goodbye")
    gone = xids_of(site)[-1]
    site.now += 3 * DAY

    site.wait_until(site.now + 100)

    assert xids_of(site).count(gone) == 2
    assert site.fleet.known_alerts() == [gone]


def test_the_reboot_that_brings_back_a_lost_gpu_does_not_mend_its_failed_remap():
    records = scene(600, between(100, 300, [1], {"status": "lost"}), step=10, xids={10: [(1, 64)]})

    site = Site(boot_grace_s=0).run(with_reboots(records, 290))

    assert [(each.kind, each.action) for each in site.open] == [("xid", "replace")]


def test_a_node_that_is_retired_out_of_a_shared_alert_is_named_as_gone():
    def script(node, t, gpu):
        return {"temperature_c": 97} if t < 1000 else {}

    first, second = nodes(2, 2000, script)
    site = Site(**SHORT_MEMORY).run((each for each in first if each.time < at(200)), second)

    last = [each for each in site.alerts if each.kind == "overheating"][-1]
    assert (last.resolution, last.evidence["nodes_gone"]) == ("recovered", ["n0"])


@pytest.mark.parametrize("lose", [(), ("node",)])
@pytest.mark.parametrize("event", [Event(type="xid", gpu=1, code=48), Event(type="gsp_timeout", gpu=1, fatal=True)])
def test_a_logged_fault_that_is_closed_by_hand_shows_a_repair_only_after_one(lose, event):
    def run(start):
        site.run(with_reboots(with_events(scene(200, step=10, start=start), {10: [event]}), 450))

    site = Site()
    run(0)
    site.restart(lose)
    run(200)
    site.resolve(*site.open)
    site.run(with_reboots(scene(50, step=10, start=400)))
    assert (site.alerts[-1].resolution, shows_repair(site.alerts[-1])) == ("by_hand", False)

    run(450)
    assert (site.alerts[-1].resolution, shows_repair(site.alerts[-1])) == ("recovered", True)


def after_a_false_alarm(script, seconds, xids=None, **settings):
    """The alerts that follow one that was closed as false in the tenth minute."""
    records = list(scene(seconds, script, step=10, xids=xids))
    site = Site(**settings).run(records[:60])
    (alert,) = site.open
    site.resolve(alert, false_alarm=True)
    closed = len(site.alerts)
    return [each for each in site.run(records[60:]).alerts[closed:] if each.kind == alert.kind]


@pytest.mark.parametrize(
    ("faulty", "worse", "expected"),
    [
        ({"temperature_c": 97}, None, []),
        (
            {"temperature_c": 88},
            {"temperature_c": 93, "slowdown_temperature_c": 92},
            [("overheating", "critical", [1])],
        ),
        (heated(600, 1.3), None, []),
        ({"sm_clock_mhz": 1590, "power_w": 500}, None, []),
        ({"remap_pending": 1}, {"remap_failed": 1}, [("memory_errors", "critical", [1])]),
    ],
)
def test_a_false_alarm_stays_closed_through_lighter_loads_until_it_is_clearly_worse(faulty, worse, expected):
    def script(t, gpu):
        sound = {"remap_pending": 0, "remap_failed": 0} | heated(600)
        if 1000 <= t < 1900 and "remap_pending" not in faulty:
            return sound | heated(330)
        return sound | (faulty | (worse if worse and t >= 2400 else {}) if gpu == 1 and t >= 300 else {})

    assert story(after_a_false_alarm(script, 2800)) == expected


def test_a_false_alarm_whose_condition_ended_can_fire_again():
    def script(t, gpu):
        return {"temperature_c": 97} if gpu == 1 and not 700 <= t < 1500 else {}

    assert story(after_a_false_alarm(script, 1800)) == [("overheating", "critical", [1])]


@pytest.mark.parametrize(
    ("later", "expected"),
    [
        pytest.param({t: [(1, 74)] for t in range(700, 5000, 900)}, [], id="it goes on"),
        pytest.param({700: [(1, 74)], 4400: [(1, 74)]}, [74], id="it returns after a quiet hour"),
        pytest.param({700: [(1, 74)], 800: [(1, 48)]}, [48], id="another code"),
        pytest.param({700: [(2, 74)]}, [74], id="another GPU"),
    ],
)
@pytest.mark.system
def test_an_xid_that_was_a_false_alarm_is_ignored_while_it_goes_on(later, expected):
    alerts = after_a_false_alarm(lambda t, gpu: {}, 5000, {10: [(1, 74)]} | later)

    assert list({each.id: each.evidence["xids"][0] for each in alerts if each.revision == 0}.values()) == expected


def test_a_closed_fact_that_grows_worse_is_a_new_alert():
    def script(t, gpu):
        return None if gpu == 3 and t >= 900 else {}

    site = Site(expect=[{"gpus": 4, "model": "*B200*"}]).run(scene(100, step=10))
    site.resolve(*site.open, false_alarm=True)
    site.run(scene(100, step=10, start=100)).restart(expect=[{"gpus": 8, "model": "*B200*"}])
    assert site.open == []

    assert story(site.run(scene(100, script, step=10, start=200)).open) == [("unexpected_hardware", "critical", [None])]


def test_an_import_says_so_and_pages_nobody_where_there_is_live_data():
    live = list(scene(60, step=10, xids={10: [(1, 48)]}))
    site = Site().run(live)
    (own,) = site.open

    site.play_back(with_reboots([*live, *scene(400, step=10, start=60)], 100))
    site.play_back(scene(60, step=10, xids={10: [(1, 48)]}, cluster="archive"))

    beside, *_, alone = site.alerts[1:]
    assert [(each.recorded, each.suppressed) for each in (own, beside, alone)] == [
        (False, False),
        (True, True),
        (True, False),
    ]
    assert is_hard_fault(beside)
    assert [each for each in site.open if each.cluster == "default"] == [own]

    site.resolve(beside, false_alarm=True)
    site.restart(lose=["fleet"])
    site.run(scene(100, step=10, start=60))
    assert site.fleet.open_alerts() == [own]


@pytest.mark.parametrize(("lost_until", "is_open"), [(FOREVER, True), (HOUR / 2, False)])
def test_an_alert_from_a_backlog_says_so_until_the_backlog_has_been_judged(lost_until, is_open):
    records = list(scene(HOUR + 200, between(600, lost_until, [1], {"status": "lost"}), step=10))
    site = Site(silent_after_s=DAY).run(records[:10])
    site.wait_until(HOUR)

    for record in records[10:360]:
        site.send(record)
    assert "late" in site.alerts[0].evidence

    site.run(records[360:])
    assert [each.evidence for each in site.open] == [{"seen_by": "nvml_error"}] * is_open


def test_a_fault_that_was_closed_by_hand_days_ago_does_not_take_its_old_id_again():
    def lost(start):
        return scene(240, between(0, FOREVER, [1], {"status": "lost"}), step=20, start=start, booted_at=at(-DAY))

    site = Site(**SHORT_MEMORY).run(lost(0))
    (closed,) = site.open
    site.resolve(closed)
    site.run(lost(240))
    site.now = 8 * DAY
    site.wait_until(8 * DAY + 60)
    site.run(lost(8 * DAY + 60))

    (again,) = site.open
    assert (again.kind, again.id == closed.id) == ("gpu_lost", False)


def test_a_clock_that_is_steadily_behind_is_no_backlog():
    site = Site()
    site.wait_until(HOUR)

    for record in scene(300, step=10, xids={10: [(1, 48)]}):
        site.wait_until(site.now + 10)
        site.send(record)

    assert ["late" in each.evidence for each in site.alerts] == [True, False]


def test_a_fault_that_outlasts_two_outages_of_the_whole_fleet_never_reuses_an_id():
    site = Site(**SHORT_MEMORY)
    for start in (0, 8 * DAY, 16 * DAY, 24 * DAY):
        site.now = start
        site.run(scene(600, lambda t, gpu: {"temperature_c": 97} if gpu == 1 else {}, step=10, start=start))
        site.wait_until(start + 595)

    ended = set()
    for alert in (each for each in site.alerts if each.kind == "overheating"):
        assert alert.id not in ended
        ended |= {alert.id} if alert.resolution else set()
    assert len(ended) > 1


def test_a_fault_that_was_repaired_before_the_state_was_lost_is_not_raised_again():
    records = with_reboots(scene(600, step=10, xids={10: [(1, 48)]}), 100)
    site = Site(boot_grace_s=0).run(records[:30])
    assert story(site.latest) == [("xid", "recovered", [1])]

    site.restart(lose=["fleet"], boot_grace_s=0)
    site.run(records[30:])

    assert story(site.latest) == [("xid", "recovered", [1])]


def test_an_alert_of_a_recording_with_no_live_data_beside_it_says_nothing_of_that_and_names_only_known_users():
    jobs = [{"id": "7", "user": "ada"}, {"id": "8"}]
    site = Site()

    site.play_back(scene(60, lambda t, gpu: {"jobs": ["7", "8"]}, step=10, xids={10: [(1, 48)]}, jobs=jobs))

    (alert,) = site.alerts
    assert (alert.recorded, alert.suppressed, alert.users) == (True, False, ["ada"])
    assert BESIDE_LIVE not in alert.evidence
