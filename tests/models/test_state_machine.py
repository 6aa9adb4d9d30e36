"""Whatever happens at a site, and in whatever order, the lifecycle keeps its rules."""

import pytest

from tests.support.scenes import HOUR
from tests.support.world import ROUND_S, World


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(40 if metafunc.config.getoption("--full-chaos") else 4))


def _may_be_revised(before, alert):
    return before.state == "firing" or ("unrepaired" in before.evidence and alert.state == "resolved")


def check_revisions(alerts):
    first, last = {}, {}
    for alert in alerts:
        if before := last.get(alert.id):
            assert alert == before or (alert.revision > before.revision and _may_be_revised(before, alert))
        origin, last[alert.id] = first.setdefault(alert.id, alert), alert
        assert (alert.kind, alert.started_at) == (origin.kind, origin.started_at)
        if alert.kind in ("xid", "gpu_lost", "memory_errors"):
            assert {each.node for each in alert.subjects} == {each.node for each in origin.subjects}


def check_faults_are_alerted(world):
    alerted = {(subject.uuid, alert.kind) for alert in world.site.open for subject in alert.subjects}
    for machine in world.machines:
        for uuid, kind in machine.faults.items():
            assert (uuid, kind) in alerted or kind == world.switched_off or uuid in world.closed_by_hand


@pytest.mark.system
def test_revisions_only_rise_an_id_keeps_its_cause_and_every_fault_has_an_open_alert(seed):
    world = World(seed)
    events = [world.fault] * 5 + [world.cool, world.reboot, world.swap, world.rename, world.resolve, world.rule]
    events += [world.restore, world.lose_checkpoints, world.add_partition]
    world.run(ROUND_S)
    for _ in range(25):
        event, machine = world.chance.choice(events), world.chance.choice(world.machines)
        event(machine)
        print(world.time, event.__name__, machine, world.switched_off)
        world.run(ROUND_S)
        check_revisions(world.site.alerts)
        check_faults_are_alerted(world)

    for machine in world.machines:
        machine.uuids = [world._uuid() if uuid in machine.faults else uuid for uuid in machine.uuids]
        machine.faults, machine.booted_at = {}, world.time - 1
    world.run(0.75 * HOUR)
    check_revisions(world.site.alerts)
    left = [each for each in world.site.open if each.kind != "failure_risk"]
    assert {subject.node for alert in left for subject in alert.subjects} <= world.former_names
