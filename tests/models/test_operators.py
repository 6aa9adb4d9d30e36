"""An operator can always get out of an alert."""

import pytest

from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.engine import Engine
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.models.settings import DetectionSettings
from gpuvigil.schemas.telemetry import Resolve
from gpuvigil.schemas.timeline import as_recording
from tests.support.scenes import FOREVER, HOUR, IDLE, LOCKED, alerts_of, at, between, heated, scene, seconds_in, story

SLOW = between(0, FOREVER, [3], LOCKED)


def slow_nodes():
    return [
        scene(300, SLOW, step=5, node="dev-1", labels={"rack": "r1"}),
        scene(
            300, lambda t, gpu: SLOW(t, gpu) | {"model": "NVIDIA A100"}, step=5, node="prod-1", labels={"rack": "r2"}
        ),
    ]


@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([{"kinds": ["slow_gpu"], "enabled": False}], {}),
        ([{"kinds": ["xid"], "enabled": False}], {"dev-1": "warning", "prod-1": "warning"}),
        ([{"nodes": ["dev-*"], "enabled": False}], {"prod-1": "warning"}),
        ([{"models": ["*A100*"], "severity": "critical"}], {"dev-1": "warning", "prod-1": "critical"}),
        (
            [{"labels": {"rack": "r1"}, "kinds": ["hardware"], "severity": "info"}],
            {"dev-1": "info", "prod-1": "warning"},
        ),
        ([{"sensitivity": 0.5}, {"nodes": ["prod-1"], "sensitivity": 1}], {"prod-1": "warning"}),
    ],
)
def test_rules_choose_by_kind_node_model_and_label(rules, expected):
    alerts = alerts_of(*slow_nodes(), rules=rules)

    assert {alert.subjects[0].node: alert.severity for alert in alerts if alert.kind == "slow_gpu"} == expected


def test_a_higher_sensitivity_finds_a_smaller_fault():
    records = list(scene(300, between(0, FOREVER, [3], {"sm_clock_mhz": 1820}), step=5))

    assert alerts_of(records) == []
    assert story(alerts_of(records, rules=[{"sensitivity": 2}])) == [("slow_gpu", "warning", [3])]


def test_switching_a_kind_off_closes_its_open_alerts():
    log = [Logged(*each) for each in enumerate(as_recording(scene(600, SLOW, step=5, xids={5: [(0, 48)]}), "r"))]
    node, fleet = NodeStage(), FleetStage()
    fleet.process(node.process(log[:70]))
    off = Registry(DetectionSettings(rules=[{"enabled": False}]))

    alerts = FleetStage(fleet.snapshot(), off).process(
        NodeStage(snapshot=node.snapshot(), registry=off).process(log[70:])
    )

    assert sorted(story(alerts)) == [("slow_gpu", "switched_off", [3]), ("xid", "switched_off", [0])]


def test_the_xid_table_can_be_overridden():
    overrides = {48: {"kind": "ignore"}, 31: {"kind": "xid", "severity": "critical", "action": "reboot"}}

    (alert,) = alerts_of(scene(5, xids={1: [(0, 48), (1, 31)]}), xids=overrides)

    assert (story([alert]), alert.action) == ([("xid", "critical", [1])], "reboot")


@pytest.mark.parametrize(
    ("fields", "settings"),
    [
        ({"booted_at": at(-200)}, {}),
        ({}, {"maintenance": [{"nodes": ["n1"], "start": at(0), "end": at(400)}]}),
    ],
    ids=["boot", "maintenance"],
)
def test_an_alert_is_suppressed_until_the_excuse_ends(fields, settings):
    alerts = alerts_of(scene(600, SLOW, step=5, xids={5: [(0, 48)]}, **fields), **settings)

    assert [(alert.kind, alert.revision, alert.suppressed, seconds_in(alert) >= 400) for alert in alerts] == [
        ("xid", 0, True, False),
        ("slow_gpu", 0, True, False),
        ("xid", 1, False, True),
        ("slow_gpu", 1, False, True),
    ]


def resolving(records, at_s, **options):
    """The alerts, with the first one closed by hand at that time."""
    engine, alerts = Engine(), []
    for entry in as_recording(records, "r"):
        alerts += engine.process([entry])
        if entry.type == "telemetry" and seconds_in(entry) == at_s:
            alerts += engine.process([Resolve(time=at(at_s), node="n1", alert=alerts[0], **options)])
    return alerts


def test_a_drained_node_can_be_closed_by_hand_and_the_verdict_is_recorded():
    records = scene(HOUR, lambda t, gpu: SLOW(t, gpu) if t < 300 else IDLE, step=10)

    alerts = resolving(records, 600, false_alarm=True)

    assert story(alerts) == [("slow_gpu", "warning", [3]), ("slow_gpu", "false_alarm", [3])]


def test_a_fault_that_is_still_there_under_load_comes_back_as_a_new_alert():
    alerts = resolving(scene(900, SLOW, step=10), 300)

    assert [resolution for _, resolution, _ in story(alerts)] == ["warning", "by_hand", "warning"]
    assert alerts[2].id != alerts[0].id


@pytest.mark.parametrize(
    ("first", "worse"),
    [(LOCKED, heated(350) | {"sm_clock_mhz": 1100}), (heated(600, 1.25), heated(600, 1.55))],
    ids=["slow against its peers", "warm against its past"],
)
def test_relearning_accepts_the_present_but_not_what_is_worse(first, worse):
    def script(t, gpu):
        return {} if gpu != 3 or t < 600 else first if t < HOUR else worse

    fired, closed, again = resolving(scene(HOUR + 600, script, step=10), 1200, relearn=True)

    assert (closed.resolution, again.kind) == ("by_hand", fired.kind)
    assert seconds_in(again) > HOUR


@pytest.mark.parametrize("relearn", [False, True])
def test_an_idle_job_that_was_excused_stays_excused(relearn):
    records = scene(4 * HOUR, lambda t, gpu: heated(115) | {"utilization_pct": 0}, step=60, gpus=1)

    assert [alert.resolution for alert in resolving(records, 1.5 * HOUR, relearn=relearn)] == [None, "by_hand"]


@pytest.mark.parametrize(
    "changes", [None, {"status": "stalled"}, {"remap_failed": 1}], ids=["removed", "stalled", "remap"]
)
def test_a_lasting_state_stays_closed(changes):
    alerts = resolving(scene(HOUR, between(60, FOREVER, [2], changes), step=10), 300)

    assert [alert.resolution for alert in alerts] == [None, "by_hand"]


def test_an_xid_after_the_alert_was_closed_is_a_new_alert():
    alerts = resolving(scene(600, step=10, xids={10: [(0, 48)], 400: [(0, 48)]}), 100)

    assert [(alert.resolution, seconds_in(alert)) for alert in alerts] == [(None, 10), ("by_hand", 100), (None, 400)]


def test_an_alert_that_no_worker_remembers_can_still_be_closed():
    (alert,) = alerts_of(scene(300, SLOW, step=5))

    (closed,) = Engine().process([Resolve(time=at(999), node="n1", alert=alert)])

    assert (closed.id, closed.revision, closed.state) == (alert.id, 1, "resolved")


def test_a_replaced_gpu_closes_its_alerts():
    def script(t, gpu):
        return SLOW(t, gpu) if t < 300 else IDLE | {"uuid": f"GPU-n1-{gpu}" if gpu < 3 else "GPU-new"}

    assert story(alerts_of(scene(600, script, step=5))) == [("slow_gpu", "warning", [3]), ("slow_gpu", "replaced", [3])]


def test_an_alert_names_its_jobs_owners_and_its_nodes_labels_for_routing():
    owners = [{"id": "7", "user": "vision"}, {"id": "8", "user": "speech"}]
    node = scene(
        5, lambda t, gpu: {"jobs": ["7" if gpu else "8"]}, xids={3: [(1, 48)]}, labels={"rack": "r1"}, jobs=owners
    )

    (alert,) = alerts_of(node)

    assert (alert.users, alert.labels) == (["vision"], {"rack": ["r1"]})
