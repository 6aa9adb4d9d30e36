"""A few machines to which things happen at random, for the state-machine tests."""

import random
from dataclasses import dataclass, field
from itertools import count

from gpuvigil.schemas.units import GIB
from tests.support.scenes import at, scene
from tests.support.site import Site

STEP_S, ROUND_S = 20, 240
READINGS = {
    "xid": {},
    "gpu_lost": {"status": "lost"},
    "memory_errors": {"remap_failed": 1},
    "overheating": {"temperature_c": 97},
}
SOUND = {"remap_failed": 0, "memory_used_bytes": 40 * GIB}


@dataclass
class Machine:
    name: str
    uuids: list
    booted_at: float = -1e6
    faults: dict = field(default_factory=dict)  # by UUID
    xids: list = field(default_factory=list)


class World:
    def __init__(self, seed, **settings):
        self.chance, self.serials, self.time = random.Random(seed), count(), 0
        self.machines = [Machine(f"n{each}", [self._uuid() for _ in range(3)]) for each in range(3)]
        self.settings = {"boot_grace_s": 0} | settings
        self.site, self.switched_off, self.closed_by_hand = Site(2, **self.settings), None, set()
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
        self.site.restart(lose, rules=rules, **self.settings)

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
