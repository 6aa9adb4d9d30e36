"""A node is a machine, not a name, and a GPU is its UUID, not its index."""

import pytest

from gpuvigil.models.engine import Engine
from gpuvigil.schemas.timeline import as_recording
from tests.support.scenes import FOREVER, HOUR, IDLE, alerts_of, at, between, merged, scene, story, tale
from tests.support.site import Site

EPHEMERAL = [{"nodes": ["spot-*"], "kinds": ["node_silent"], "ephemeral": True}]


def machine(serial, start, end, script=lambda t, gpu: {}, step=10, **options):
    def own(t, gpu):
        return {"uuid": f"GPU-{serial}-{gpu}"} | script(t, gpu)

    return list(scene(end - start, own, start=start, step=step, **options))


def leaving(records):
    return [each.model_copy(update={"goodbye": each is records[-1]}) for each in records]


@pytest.mark.parametrize("pause_s", [0, 40, 900])
def test_a_name_that_is_reused_for_a_smaller_machine_loses_no_gpu(pause_s):
    site = Site().run(machine("a", 0, 600, gpus=8), machine("b", 600 + pause_s, 2400, gpus=2))

    assert site.open == []
    assert {alert.kind for alert in site.alerts} <= {"node_silent"}
    assert [gpu.uuid for gpu in site.summaries[-1].gpus] == ["GPU-b-0", "GPU-b-1"]


def test_the_faults_of_a_machine_end_when_another_takes_its_name():
    site = Site().run(machine("a", 0, 600, xids={100: [(3, 48)]}), machine("b", 600, 900, gpus=2))

    assert story(site.latest) == [("xid", "replaced", [3])]


def test_a_machine_that_comes_back_with_fewer_of_its_own_gpus_has_lost_them():
    site = Site().run(machine("a", 0, 600, gpus=8), machine("a", 640, 1200, gpus=7))

    assert story(site.open) == [("gpu_lost", "critical", [7])]


@pytest.mark.parametrize("hot", "ab")
@pytest.mark.parametrize("step_of_b", [1, 10, 30])
def test_two_machines_with_one_name_are_both_watched_and_the_clash_is_told(hot, step_of_b):
    def ubuntu(serial, start, step):
        script = between(300, FOREVER, [1], {"temperature_c": 97} if serial == hot else {})
        return machine(serial, start, 900, script, step, node="ubuntu")

    site = Site().run(ubuntu("a", 0, 10), ubuntu("b", 105, step_of_b))

    clash, overheating = sorted(site.open, key=lambda alert: alert.kind)
    assert len(site.latest) == 2
    assert (clash.kind, clash.evidence["machines"]) == ("name_clash", 2)
    assert [each.uuid for each in overheating.subjects] == [f"GPU-{hot}-1"]


def test_a_clash_ends_when_one_machine_is_renamed():
    site = Site().run(
        machine("a", 0, 1500, node="ubuntu"), machine("b", 5, 600, node="ubuntu"), machine("b", 605, 1500, node="b")
    )

    assert tale(site.latest[:1]) == [("name_clash", "recovered", "ubuntu")]
    assert site.open == []


def test_a_node_that_says_goodbye_is_not_missed_and_frees_its_place():
    site = Site(max_nodes=2).run(
        machine("a", 0, 1500, node="stays"),
        leaving(machine("b", 0, 300, node="leaves")),
        machine("c", 600, 1500, node="comes"),
    )

    assert site.alerts == []
    assert site.refused == 0


def test_a_collector_that_says_goodbye_and_restarts_keeps_its_faults():
    site = Site().run(leaving(machine("a", 0, 300, xids={100: [(1, 48)]})), machine("a", 330, 900))

    assert story(site.alerts) == [("xid", "critical", [1])]


@pytest.mark.parametrize(
    ("node", "readings", "goodbye", "missed_as"),
    [
        ("spot-1", IDLE, None, []),
        ("spot-1", {}, None, ["info"]),
        ("spot-1", IDLE, False, ["warning"]),
        ("fixed-1", IDLE, None, ["warning"]),
    ],
    ids=["scaled down", "gone with work", "crashed", "not ephemeral"],
)
def test_an_ephemeral_node_is_missed_only_if_it_did_not_leave_on_purpose(node, readings, goodbye, missed_as):
    site = Site(rules=EPHEMERAL).run(machine("a", 0, 300, lambda t, gpu: readings, node=node, goodbye=goodbye))
    site.wait_until(900)

    assert [alert.severity.value for alert in site.open] == missed_as
    assert site.nodes[0].nodes == len(missed_as)


@pytest.mark.system
def test_driver_drift_ends_when_the_odd_node_has_left():
    def node(number, end, driver):
        return machine(
            number, 0, end, lambda t, gpu: {"jobs": ["7"]}, 30, node=f"n{number}", gpus=1, driver_version=driver
        )

    site = Site().run(*(node(each, 5 * HOUR, "570.1") for each in range(5)), leaving(node(5, 3 * HOUR, "550.9")))

    assert [(alert.kind, alert.state) for alert in site.latest] == [("driver_drift", "resolved")]


def test_a_new_gpu_does_not_inherit_the_risk_of_its_slot():
    def riskiest(uuid):
        swapped = machine("a", 0, 2400, between(1200, FOREVER, [1], {"uuid": uuid}), xids={100: [(1, 48)]})
        engine = Engine()
        engine.process(as_recording(merged(swapped), "test"))
        return [each.subject.uuid for each in engine.riskiest]

    assert riskiest("GPU-a-1") == ["GPU-a-1"]
    assert riskiest("GPU-new") == []


def test_a_lost_gpu_shares_no_subject_with_the_one_that_takes_its_index():
    def shifted(t, gpu):
        return {"uuid": f"GPU-a-{gpu + (gpu >= 1)}"} | ({"temperature_c": 97} if gpu == 1 else {})

    alerts = alerts_of(machine("a", 0, 300), machine("a", 330, 900, shifted, gpus=3, booted_at=at(320)), boot_grace_s=0)

    subjects = {alert.kind: (each.gpu, each.uuid) for alert in alerts for each in alert.subjects}
    assert subjects == {"gpu_lost": (None, "GPU-a-1"), "overheating": (1, "GPU-a-2")}
