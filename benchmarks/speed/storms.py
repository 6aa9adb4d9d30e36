"""The CPU time of both stages when every node of a cluster fails at once. It needs no broker."""

import time
from collections.abc import Callable
from datetime import timedelta
from itertools import count
from typing import NamedTuple

from benchmarks.speed.churn import Record
from gpuvigil.broker.topics import Topics
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import collect_garbage_rarely
from gpuvigil.schemas.summaries import Published
from gpuvigil.schemas.telemetry import Event, Gpu, Telemetry, Tick
from gpuvigil.simulator.fleet import NODES_PER_RACK, START
from gpuvigil.streams.stages import Place, SummariesToAlerts, TelemetryToSummaries

NODES = 1000, 10_000
GPUS_PER_NODE, STEP_S, ONSET_S = 2, 10, 70
AFTER_A_LOSS = "Xid 48 again, with Xid 63, after both stages lost their state"

Change = Callable[[Telemetry], Telemetry | None]


def _logging(*codes: int) -> Change:
    return lambda record: record.model_copy(update={"events": [Event(type="xid", gpu=0, code=code) for code in codes]})


def _overheating(record: Telemetry) -> Telemetry:
    hot = {"temperature_c": [93, 60], "clock_event_reasons": [0x40, 0], "sm_clock_mhz": [600, 1980]}
    return record.model_copy(update={"metrics": record.metrics | hot})


STORMS: dict[str, Change] = {
    "Xid 48": _logging(48),
    "A GPU falls off the bus": _logging(79),
    "Its job crashes with Xid 31": _logging(31),
    "A GPU overheats": _overheating,
    "It goes silent": lambda record: None,
    # The second code makes a revision, which shows that the old alert goes on.
    AFTER_A_LOSS: _logging(48, 63),
}


class Outcome(NamedTuple):
    cpu_s: float  # from the onset until every node is in an alert
    alerts: int


def _healthy(node: int, second: int) -> Telemetry:
    gpus = [Gpu(index=gpu, uuid=f"GPU-{node}-{gpu}", model="H100", jobs=[str(node)]) for gpu in range(GPUS_PER_NODE)]
    readings = {"utilization_pct": 100, "power_w": 600 + second % 7 / 2, "temperature_c": 60, "sm_clock_mhz": 1980}
    return Telemetry(
        node=f"n{node}",
        time=START + timedelta(seconds=second),
        labels={"rack": f"r{node // NODES_PER_RACK}"},
        gpus=gpus,
        metrics={name: [value] * GPUS_PER_NODE for name, value in readings.items()},
    )


class _Stages:
    def __init__(self, nodes: int) -> None:
        collect_garbage_rarely()
        self._place, self._nodes, self._offsets = Place(Topics("bench"), 0, 1, Registry(), nodes), nodes, count()
        self._node, self._fleet = TelemetryToSummaries(self._place, None), SummariesToAlerts(self._place, None)
        self.cpu_s = 0.0
        self.latest: dict[str, Alert] = {}

    @property
    def firing(self) -> list[Alert]:
        return [alert for alert in self.latest.values() if alert.state == "firing"]

    def sample(self, second: int, change: Change) -> None:
        now = START + timedelta(seconds=second)
        entries = [Tick(time=now), *filter(None, (change(_healthy(node, second)) for node in range(self._nodes)))]
        batch = [Record(next(self._offsets), 1000 * int(now.timestamp()), each.encode()) for each in entries]
        began_s = time.process_time()
        outgoing = self._fleet.process([Record(0, 0, each.value) for each in self._node.process(batch)])
        self.cpu_s += time.process_time() - began_s
        alerts = (Alert.model_validate_json(each.value) for each in outgoing if each.topic == self._place.topics.alerts)
        self.latest |= {alert.id: alert for alert in alerts}

    def lose_state(self) -> None:
        """The fleet stage reads its alerts back, in no order that would help it."""
        self._node, self._fleet = TelemetryToSummaries(self._place, None), SummariesToAlerts(self._place, None)
        published = (Published(cluster=alert.cluster, alert=alert) for _, alert in sorted(self.latest.items()))
        self._fleet.process([Record(0, 0, each.encode()) for each in published])
        self.latest = {}


def run(storm: str, nodes: int) -> Outcome:
    stages = _Stages(nodes)
    for second in range(0, ONSET_S, STEP_S):
        stages.sample(second, lambda record: record)
    seconds = iter(range(ONSET_S, 900, STEP_S))
    old_ids: set[str] = set()
    if storm == AFTER_A_LOSS:
        stages.sample(next(seconds), _logging(48))
        old_ids = set(stages.latest)
        stages.lose_state()
    stages.cpu_s = 0.0
    for second in seconds:
        stages.sample(second, STORMS[storm])
        if sum(alert.evidence.get("nodes", 1) for alert in stages.firing) >= nodes:
            assert old_ids <= stages.latest.keys(), "An alert did not go on under its id."
            return Outcome(stages.cpu_s, len(stages.firing))
    raise AssertionError(f"{storm} was not found on every node")
