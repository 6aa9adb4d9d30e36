"""The simulated fleet, as telemetry."""

import uuid
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any

import numpy as np

from gpuvigil.schemas.telemetry import Event, Gpu, Readings, Telemetry
from gpuvigil.simulator.faults import Condition, Fault
from gpuvigil.simulator.hardware import GPUS_PER_NODE, Floats, Hardware
from gpuvigil.simulator.physics import Physics
from gpuvigil.simulator.workloads import Load, schedule

CLUSTER = "simulated"
START = datetime(2026, 1, 5, tzinfo=UTC)
DRIVER_VERSION = "580.105.08"


def node_name(node: int) -> str:
    return f"sim-{node:03d}"


class Fleet:
    """The same arguments give the same records. A fleet runs once."""

    def __init__(
        self,
        gpus: int,
        seed: int = 0,
        faults: Sequence[Fault] = (),
        step_s: float = 1.0,
        start: datetime = START,
        cluster: str = CLUSTER,
    ) -> None:
        self.faults, self.step_s, self.start, self.cluster = faults, step_s, start, cluster
        nodes = -(-gpus // GPUS_PER_NODE)
        rng = np.random.default_rng(seed)
        self.hardware = Hardware(nodes, rng)
        spans = [[fault.training_span for fault in faults if fault.node == node] for node in range(nodes)]
        self._load = Load([schedule(own, node, spans[node]) for node, own in enumerate(rng.spawn(nodes))])
        self._gpus = [
            [
                Gpu(
                    index=index,
                    uuid=f"GPU-{uuid.UUID(bytes=rng.bytes(16))}",
                    pci=f"0000:{24 + 16 * index:02x}:00",
                    model=model,
                )
                for index in range(min(GPUS_PER_NODE, gpus - node * GPUS_PER_NODE))
            ]
            for node, model in enumerate(self.hardware.models)
        ]
        self._physics = Physics(self.hardware, rng, step_s)
        self._described: dict[int, tuple[object, list[Gpu]]] = {}

    def labels(self) -> list[dict[str, Any]]:
        return [
            {
                "scenario": fault.scenario,
                "kind": fault.kind.value,
                "node": node_name(fault.node),
                "gpus": fault.gpus,
                "start": (self.start + timedelta(seconds=fault.start_s)).isoformat(),
                "end": (self.start + timedelta(seconds=fault.end_s)).isoformat(),
            }
            for fault in self.faults
        ]

    def records(self, seconds: float) -> Iterator[Telemetry]:
        for step in range(int(seconds / self.step_s)):
            yield from self._step(step * self.step_s)

    def _step(self, now_s: float) -> Iterator[Telemetry]:
        self._load.advance(now_s)
        condition = Condition(self.hardware.shape)
        for fault in self.faults:
            fault.apply(condition, now_s, self.step_s)
        readings = self._physics.step(now_s, self._load, condition)
        if condition.lost.any():
            readings = {name: np.where(condition.lost, np.nan, values) for name, values in readings.items()}

        time = self.start + timedelta(seconds=now_s)
        for node, (metrics, lost) in enumerate(zip(self._by_node(readings), condition.lost.tolist(), strict=True)):
            yield Telemetry(
                cluster=self.cluster,
                node=node_name(node),
                time=time,
                driver_version=DRIVER_VERSION,
                gpus=self._describe(node, lost),
                metrics=metrics,
                events=[Event(type="xid", gpu=gpu, code=code) for at, gpu, code in condition.xids if at == node],
            )

    def _by_node(self, readings: dict[str, Floats]) -> list[Readings]:
        by_node: list[Readings] = [{} for _ in self._gpus]
        for name, values in readings.items():
            missing = np.isnan(values)
            lists = (np.where(missing, np.array(None), values) if missing.any() else values).tolist()
            for node in np.flatnonzero(~missing.all(-1)).tolist():
                by_node[node][name] = lists[node]
        by_node[-1] = {name: values[: len(self._gpus[-1])] for name, values in by_node[-1].items()}
        return by_node

    def _describe(self, node: int, lost: list[bool]) -> list[Gpu]:
        jobs = self._load.jobs[node]
        if node not in self._described or self._described[node][0] != (jobs, lost):
            gpus = [
                gpu.model_copy(update={"jobs": [job] if job else None, "status": "lost" if is_lost else None})
                for gpu, job, is_lost in zip(self._gpus[node], jobs, lost, strict=False)
            ]
            self._described[node] = (jobs, lost), gpus
        return self._described[node][1]
