"""A site's own metrics and thresholds."""

import pytest
from pydantic import ValidationError

from gpuvigil.checks import check_batches_and_restores, check_blind_without, log_of
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import NodeStage
from gpuvigil.models.settings import DetectionSettings
from tests.support.scenes import FOREVER, LOCKED, MINUTE, alerts_of, at, between, nodes, scene, seconds_in, story, tale

LOW = {"kind": "coolant_low", "metric": "flow_lpm", "below": 1.0, "for_s": 120}


def site(*thresholds, **others):
    return {"metrics": {"flow_lpm": {"low": 0}}, "thresholds": thresholds or [LOW], **others}


def flow(of_gpu_2, seconds=20 * MINUTE, step=1):
    return scene(seconds, lambda t, gpu: {"flow_lpm": of_gpu_2(t) if gpu == 2 else 3.0}, step=step)


@pytest.mark.parametrize("step", [1, 15, 60])
def test_it_fires_when_the_limit_has_been_passed_for_long_enough_and_then_resolves(step):
    low = LOW | {"severity": "critical", "action": "reboot", "runbook": "Check the pump."}

    fired, resolved = alerts_of(flow(lambda t: 0.4 if 300 <= t < 700 else 3.0, step=step), **site(low))

    assert (fired.kind, fired.category, fired.severity, fired.action) == ("coolant_low", "site", "critical", "reboot")
    assert fired.summary.startswith("GPU 2 on n1 has flow_lpm at 0.4, below 1 for ")
    assert (fired.runbook, fired.started_at, fired.evidence["value"]) == ("Check the pump.", at(300), 0.4)
    assert 420 <= seconds_in(fired) <= 420 + max(30, 4 * step)
    assert resolved.resolution == "recovered"


def test_one_sample_within_the_limit_starts_the_time_again():
    assert alerts_of(flow(lambda t: 0.4 if t % 100 else 3.0), **site()) == []


@pytest.mark.parametrize("unknown", [None, -1])
def test_a_missing_or_impossible_sample_neither_counts_nor_interrupts(unknown):
    assert alerts_of(flow(lambda t: unknown), **site()) == []
    assert story(alerts_of(flow(lambda t: 0.4 if t % 100 else unknown), **site())) == [("coolant_low", "warning", [2])]


def test_with_no_hold_time_a_single_sample_fires():
    alerts = alerts_of(flow(lambda t: 0.4 if t == 312 else 3.0), **site(LOW | {"for_s": 0}))

    assert story(alerts) == [("coolant_low", "warning", [2]), ("coolant_low", "recovered", [2])]


def test_two_thresholds_of_one_kind_are_one_alert_that_escalates():
    records = flow(lambda t: 3.0 if t < 100 else 0.8 if t < 600 else 0.2)

    alerts = alerts_of(records, **site(LOW, LOW | {"below": 0.5, "severity": "critical"}))

    assert story(alerts) == [("coolant_low", "warning", [2]), ("coolant_low", "critical", [2])]
    assert alerts[0].id == alerts[1].id


def test_it_works_on_a_built_in_metric_of_which_only_the_latest_value_is_usually_kept():
    records = scene(600, between(100, FOREVER, [1], {"power_limit_w": 720}))
    raised = {"kind": "limit_raised", "metric": "power_limit_w", "above": 700, "for_s": 60}

    (alert,) = alerts_of(records, thresholds=[raised])

    assert (alert.kind, alert.started_at) == ("limit_raised", at(100))


def test_its_alerts_are_grouped_and_ruled_like_any_other():
    def run(**settings):
        scenes = nodes(3, 600, lambda node, t, gpu: {"flow_lpm": 0.1 if t > 100 else 3}, labels={"rack": "r1"})
        return tale(alerts_of(*scenes, **site(**settings)))

    assert run() == [("coolant_low", "warning", "n0 n1 n2")]
    assert run(rules=[{"kinds": ["coolant_low"], "nodes": ["n1"], "enabled": False}]) == [
        ("coolant_low", "warning", "n0 n2")
    ]


def test_it_hides_no_built_in_alert():
    scenes = nodes(4, 20 * MINUTE, lambda node, t, gpu: LOCKED if node == 2 else {})
    always = {"kind": "busy", "metric": "utilization_pct", "above": 50}

    assert ("straggler", "warning", "n2") in tale(alerts_of(*scenes, thresholds=[always]))


def test_it_passes_the_shared_checks():
    records, registry = (
        list(flow(lambda t: 0.4 if 300 <= t < 700 else 3.0, step=5)),
        Registry(DetectionSettings(**site())),
    )

    check_batches_and_restores(log_of(records), registry)
    check_blind_without({"flow_lpm"}, "coolant_low", records, registry)


def test_its_alert_ends_when_the_threshold_is_removed():
    log, registry = log_of(list(flow(lambda t: 0.4, step=5))), Registry(DetectionSettings(**site()))
    node_stage, fleet_stage = NodeStage(registry=registry), FleetStage(registry=registry)
    alerts = fleet_stage.process(node_stage.process(log[:150]))

    alerts += FleetStage(fleet_stage.snapshot()).process(NodeStage(snapshot=node_stage.snapshot()).process(log[150:]))

    assert story(alerts) == [("coolant_low", "warning", [2]), ("coolant_low", "switched_off", [2])]


def test_a_fleet_stage_that_does_not_know_the_kind_passes_it_on():
    summaries = NodeStage(registry=Registry(DetectionSettings(**site()))).process(log_of(list(flow(lambda t: 0.4))))

    assert story(FleetStage().process(summaries)) == [("coolant_low", "warning", [2])]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"metric": "flow"}, r"flow is no metric; declare it as \[metrics.flow\]"),
        ({"kind": "overheating"}, "overheating is built in"),
        ({"below": None}, "needs below or above"),
        ({"above": 0.5}, "would always fire"),
    ],
)
def test_a_wrong_threshold_is_refused(change, problem):
    with pytest.raises(ValidationError, match=problem):
        DetectionSettings(**site(LOW | change))


def test_a_window_keeps_its_samples_when_a_restart_adds_a_metric():
    log = list(log_of(flow(lambda t: 3.0 if t < 10 else 2.0, seconds=40)))
    before = NodeStage()
    before.process(log[:15])
    after = NodeStage(snapshot=before.snapshot(), registry=Registry(DetectionSettings(**site())))

    resumed, unbroken = (
        next(each.features for each in outputs if each.type == "summary")
        for outputs in (after.process(log[15:]), NodeStage().process(log))
    )

    assert resumed["power_w.mean"] == unbroken["power_w.mean"]
    assert resumed["flow_lpm.mean"] == [3.0, 3.0, 2.0, 3.0]
