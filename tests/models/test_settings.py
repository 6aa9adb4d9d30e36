"""What a site can change of the built-in detectors."""

import pytest

from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.settings import DetectionSettings
from gpuvigil.schemas.errors import InputError
from tests.support.scenes import (
    FOREVER,
    HOUR,
    LOCKED,
    MINUTE,
    alerts_of,
    between,
    heated,
    nodes,
    scene,
    seconds_in,
    story,
    tale,
)

HOT = {"temperature_c": 87}
HELD = {"utilization_pct": 0, "power_w": 110, "temperature_c": 31}


def hot_node(**fields):
    return scene(30 * MINUTE, between(0, FOREVER, range(4), HOT), step=5, **fields)


def first(kind, alerts):
    return next((seconds_in(alert) for alert in alerts if alert.kind == kind), None)


def named_at(alerts):
    times = {}
    for alert in alerts:
        for subject in alert.subjects:
            times.setdefault(subject.gpu, round(seconds_in(alert) / MINUTE))
    return times


def test_a_kind_waits_as_long_as_its_setting_says():
    assert first("overheating", alerts_of(hot_node())) == pytest.approx(60, abs=30)
    assert first(
        "overheating", alerts_of(hot_node(), detectors={"overheating": {"fire_after_s": 600}})
    ) == pytest.approx(600, abs=30)


@pytest.mark.parametrize(
    "rule", [{"kinds": ["overheating"], "fire_after_s": 600}, {"detectors": {"overheating": {"fire_after_s": 600}}}]
)
@pytest.mark.parametrize("gpus", [[1, 2], ["GPU-n1-[12]"]])
def test_a_rule_changes_a_setting_on_the_gpus_that_it_selects(rule, gpus):
    alerts = alerts_of(hot_node(), detectors={"overheating": {"fire_after_s": 180}}, rules=[rule | {"gpus": gpus}])

    assert named_at(alerts) == {0: 3, 3: 3, 1: 10, 2: 10}


def test_gpus_of_one_node_keep_their_own_state_under_different_settings():
    records = scene(3 * HOUR, between(0, FOREVER, range(4), HELD), step=30)

    alerts = alerts_of(records, rules=[{"gpus": [3], "kinds": ["idle_allocated"], "fire_after_s": 2 * HOUR}])

    assert named_at(alerts) == {0: 60, 1: 60, 2: 60, 3: 120}


@pytest.mark.parametrize(
    ("selector", "selected"),
    [({"jobs": ["train-*"]}, [0, 1]), ({"clusters": ["east"]}, []), ({"clusters": ["west"], "gpus": [3]}, [3])],
)
def test_rules_match_on_jobs_and_clusters(selector, selected):
    records = scene(600, lambda t, gpu: HOT | {"jobs": ["train-7" if gpu < 2 else "8"]}, step=5, cluster="west")

    alerts = alerts_of(records, rules=[selector | {"enabled": False}])

    assert named_at(alerts).keys() == set(range(4)) - set(selected)


def test_a_rule_sets_the_runbook():
    (alert,) = alerts_of(hot_node(), rules=[{"kinds": ["hardware"], "runbook": "Call facilities."}])

    assert alert.runbook == "Call facilities."


def test_fact_detectors_take_settings():
    records = list(scene(20 * MINUTE, between(300, FOREVER, [1], None), step=5, xids={0: [(0, 94)]}))
    detectors = {"gpu_lost": {"absent_after_s": 400}, "xid": {"resolve_after_s": 200}}

    alerts = alerts_of(records, detectors=detectors)

    assert [(each.kind, each.state, seconds_in(each)) for each in alerts] == [
        ("xid", "firing", 0),
        ("xid", "resolved", 205),
        ("gpu_lost", "firing", 700),
    ]


def test_fleet_detectors_take_settings():
    def run(**settings):
        return tale(alerts_of(*nodes(4, 20 * MINUTE, lambda node, t, gpu: LOCKED if node == 2 else {}), **settings))

    assert run() == [("straggler", "warning", "n2")]
    assert run(detectors={"straggler": {"slower_by_pct": 30}}) == []


@pytest.mark.parametrize(
    ("kind", "script"),
    [
        ("idle_allocated", between(0, FOREVER, range(4), HELD)),
        ("load_imbalance", between(0, FOREVER, [1], HELD)),
        ("job_hung", between(600, FOREVER, range(4), heated(120) | {"memory_utilization_pct": 0})),
    ],
)
@pytest.mark.long
def test_a_low_sensitivity_delays_a_kind_and_does_not_switch_it_off(kind, script):
    records = list(scene(4 * HOUR, lambda t, gpu: {"jobs": ["7"]} | script(t, gpu), step=10))

    usual, weak, weaker = (first(kind, alerts_of(records, rules=[{"sensitivity": each}])) for each in (1, 0.5, 0.3))

    assert usual < weak < weaker


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"detectors": {"overheat": {}}}, "detectors: overheat is no kind"),
        ({"detectors": {"overheating": {"for_s": 1}}}, "for_s is no setting of overheating, which has fire_after_s"),
        ({"detectors": {"overheating": {"fire_after_s": -1}}}, "overheating: fire_after_s: .* greater than or equal"),
        ({"rules": [{"kinds": ["xid"], "limit_c": 80}]}, "rules.0: limit_c is neither"),
        ({"rules": [{}, {"limit_c": "hot"}]}, "rules.1.overheating: limit_c: .* number"),
        ({"rules": [{"detectors": {"xid": {"escalate_at_bursts": 0}}}]}, "rules.0.detectors.xid: escalate_at_bursts"),
    ],
)
def test_a_wrong_setting_is_refused_at_the_start_by_name(settings, problem):
    with pytest.raises(InputError, match=problem):
        Registry(DetectionSettings(**settings))


def test_a_limit_of_the_site_replaces_that_of_the_device():
    alerts = alerts_of(scene(300, step=5), detectors={"overheating": {"limit_c": 58}})

    assert story(alerts) == [("overheating", "warning", [0, 1, 2, 3])]
