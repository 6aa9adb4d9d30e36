"""Whatever happens at a site, and in whatever order, the lifecycle keeps its rules."""

import random
from dataclasses import dataclass, field
from itertools import count

from gpuvigil.schemas.metrics import GIB
from tests.support.scenes import HOUR, at, scene
from tests.support.site import Site

STEP_S, ROUND_S = 20, 240
READINGS = {
    "xid": {},
    "gpu_lost": {"status": "lost"},
    "memory_errors": {"remap_failed": 1},
    "overheating": {"temperature_c": 97},
}
SOUND = {"remap_failed": 0, "memory_used_bytes": 40 * GIB}


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(40 if metafunc.config.getoption("--full-chaos") else 4))


@dataclass
class Machine:
    name: str
    uuids: list
    booted_at: float = -1e6
    faults: dict = field(default_factory=dict)  # by UUID
    xids: list = field(default_factory=list)


class World:
    def __init__(self, seed):
        self.chance, self.serials, self.time = random.Random(seed), count(), 0
        self.machines = [Machine(f"n{each}", [self._uuid() for _ in range(3)]) for each in range(3)]
        self.site, self.switched_off, self.closed_by_hand = Site(2, boot_grace_s=0), None, set()
        self.former_names = set()

    def fault(self, machine):
        if sound := [uuid for uuid in machine.uuids if uuid not in machine.faults]:
            uuid, kind = self.chance.choice(sound), self.chance.choice([*READINGS])
            machine.faults[uuid] = kind
            machine.xids += [(machine.uuids.index(uuid), 48)] * (kind == "xid")

    def cool(self, machine):
        self._mend(machine, "overheating")

    def reboot(self, machine):
        machine.booted_at = self.time - 1
        self._mend(machine, "xid", "gpu_lost")

    def swap(self, machine):
        place = self.chance.randrange(len(machine.uuids))
        machine.faults.pop(machine.uuids[place], None)
        machine.uuids[place] = self._uuid()
        self.reboot(machine)

    def rename(self, machine):
        self.former_names.add(machine.name)
        machine.name = f"n{next(self.serials)}"

    def resolve(self, _):
        if self.site.open:
            alert = self.chance.choice(self.site.open)
            self.site.resolve(alert)
            self.closed_by_hand |= {subject.uuid for subject in alert.subjects}

    def rule(self, _):
        self.switched_off = None if self.switched_off else self.chance.choice([*READINGS])
        self.restore(_)

    def restore(self, _, lose=()):
        rules = [{"kinds": [self.switched_off], "enabled": False}] if self.switched_off else []
        self.site.restart(lose, rules=rules, boot_grace_s=0)

    def lose_checkpoints(self, _):
        self.restore(_, self.chance.choice([["node"], ["fleet"], ["node", "fleet"]]))

    def add_partition(self, _):
        self.site.collectors_partitions = self.site.partitions
        self.site.partitions += 1
        self.restore(_)

    def run(self, seconds):
        self.site.run(*(self._records(machine, seconds) for machine in self.machines))
        self.time += seconds

    def _records(self, machine, seconds):
        def script(t, gpu):
            uuid = machine.uuids[gpu]
            return SOUND | {"uuid": uuid} | READINGS.get(machine.faults.get(uuid), {})

        xids, machine.xids = {self.time: machine.xids}, []
        where = {"node": machine.name, "gpus": len(machine.uuids), "booted_at": at(machine.booted_at)}
        return scene(seconds, script, start=self.time, step=STEP_S, xids=xids, **where)

    def _mend(self, machine, *kinds):
        machine.faults = {uuid: kind for uuid, kind in machine.faults.items() if kind not in kinds}

    def _uuid(self):
        return f"GPU-{next(self.serials)}"


def check_revisions(alerts):
    first, last = {}, {}
    for alert in alerts:
        if before := last.get(alert.id):
            assert alert == before or (alert.revision > before.revision and before.state == "firing")
        origin, last[alert.id] = first.setdefault(alert.id, alert), alert
        assert (alert.kind, alert.started_at) == (origin.kind, origin.started_at)
        if alert.kind in ("xid", "gpu_lost", "memory_errors"):
            assert {each.node for each in alert.subjects} == {each.node for each in origin.subjects}


def check_faults_are_alerted(world):
    alerted = {(subject.uuid, alert.kind) for alert in world.site.open for subject in alert.subjects}
    for machine in world.machines:
        for uuid, kind in machine.faults.items():
            assert (uuid, kind) in alerted or kind == world.switched_off or uuid in world.closed_by_hand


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
