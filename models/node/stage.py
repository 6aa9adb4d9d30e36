"""The first stage: one partition of telemetry in; facts, summaries and watermarks out.

Its output is a function of its input log alone, however that is cut into batches.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from gpuvigil.models.core.snapshot import SnapshotCodec
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.node.evaluation import Evaluator
from gpuvigil.models.node.intake import Intake
from gpuvigil.models.node.migrations import MIGRATIONS
from gpuvigil.models.node.node import NodeKey
from gpuvigil.models.node.reporter import Reporter
from gpuvigil.models.node.state import Forwarding, NodeStageState, Waiting, joined, pack, unpack
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import NodeOutput, Resolved, Watermark
from gpuvigil.schemas.telemetry import Handover, Resolve, Telemetry, TelemetryEntry, Tick, routing_key
from gpuvigil.schemas.timeline import ABANDONED_RECORDING_S, fleet_window
from gpuvigil.schemas.units import HOUR_S

# How long a live record may take from the GPU to the broker and still count for its fleet window.
LATENESS_S = 5.0
# A fleet's windows all close in the same second. Evaluating one for every few records spreads
# them until their watermark, so that an urgent fact does not queue behind them all.
RECORDS_PER_WINDOW = 8
# A recording within either of these may end before a hold time has passed.
SNAPSHOT_S, SNAPSHOT_RECORDS = 300.0, 12
# More windows than this gain nothing from sharing arrays, which then no longer fit the cache.
WINDOWS_AT_ONCE = 128
# A node that was handed over has its records forwarded, until none has come for this long.
FORWARDED_S = HOUR_S


class Logged(NamedTuple):
    offset: int
    entry: TelemetryEntry
    appended_at: float | None = None  # by the broker's clock, if it stamps the topic


_CODEC = SnapshotCodec(NodeStageState, MIGRATIONS)


def _records_per(window: Waiting) -> int:
    """All must be evaluated within a third of a window, and sparse samples bring few records in that time."""
    return min(max(len(window.buffer.times) // 3, 1), RECORDS_PER_WINDOW)


class NodeStage:
    def __init__(
        self,
        partition: int = 0,
        partitions: int = 1,
        snapshot: bytes | None = None,
        registry: Registry | None = None,
        max_nodes: float = math.inf,
        log: str | None = None,
        partitioner: Callable[[str, int], int] | None = None,
    ) -> None:
        """`partitioner` gives a key's partition among so many, as the collectors choose it."""
        registry = registry or Registry()
        self._policy, self._evaluator = registry.policy, Evaluator(registry)
        self._partition, self._partitions, self._partitioner = partition, partitions, partitioner
        self._state = _CODEC.load(snapshot) if snapshot else NodeStageState()
        layout = self._evaluator.layout
        if self._state.columns != layout.spans:
            for node in self._state.nodes.values():
                node.windows.convert(self._state.columns, layout)
            self._state.columns = layout.spans
        self._reporter = Reporter(self._state, self._evaluator, partition, log)
        self._intake = Intake(self._state, self._reporter, registry, max_nodes)
        self._forwarded: list[tuple[int, TelemetryEntry]] = []

    @property
    def nodes(self) -> int:
        return len(self._state.nodes)

    @property
    def nodes_reporting(self) -> int:
        return sum(not node.is_silent for node in [*self._state.nodes.values()])

    @property
    def broker_clock_error_s(self) -> float:
        return self._state.clock.error

    def snapshot(self) -> bytes:
        return _CODEC.dump(self._state)

    def process(self, batch: Iterable[Logged]) -> list[NodeOutput]:
        self.read(batch)
        return self.take_outputs()

    def read(self, batch: Iterable[Logged]) -> None:
        state, waiting = self._state, self._state.waiting
        for offset, entry, appended_at in batch:
            self._reporter.move_to(offset)
            if appended_at is not None and (appended_at := self._corrected(appended_at, entry)) > state.live_time:
                self._pass_live_time(appended_at)
            if isinstance(entry, Telemetry):
                if not (state.moved and self._forward((entry.cluster, entry.recording, entry.node), entry)):
                    self._intake.take(entry, appended_at)
            elif isinstance(entry, Resolve):
                self._resolve(entry)
            elif isinstance(entry, Handover):
                self._take_over(entry)
            elif entry.recording:
                self._pass_recorded_time(entry)
            else:
                self._hand_over(entry.partitions or state.partitions)
                if appended_at is None:
                    self._pass_live_time(entry.time.timestamp())
            if waiting and (offset % _records_per(waiting[0]) == 0 or len(waiting) > len(state.nodes)):
                self._reporter.release(1)

    @staticmethod
    def evaluate_together(stages: Sequence["NodeStage"]) -> None:
        """Lets partitions with one registry share the cost of each numpy call. It changes no output."""
        by_partition = {stage._partition: stage._reporter for stage in stages}
        closed = [window for reporter in by_partition.values() for window in reporter.closed]
        for reporter in by_partition.values():
            reporter.closed = []
        for start in range(0, len(closed), WINDOWS_AT_ONCE):
            for summary in stages[0]._evaluator.evaluate(closed[start : start + WINDOWS_AT_ONCE]):
                by_partition[summary.origin.partition].outputs.append(summary)

    def take_outputs(self) -> list[NodeOutput]:
        """All that follows from what has been read since the last call."""
        return self._reporter.take_outputs()

    def take_refused(self) -> list[int]:
        """The offsets, since the last call, of the records of nodes for which there was no room."""
        refused, self._intake.refused = self._intake.refused, []
        return refused

    def take_forwarded(self) -> list[tuple[int, TelemetryEntry]]:
        """The records, since the last call, that belong in other telemetry partitions."""
        forwarded, self._forwarded = self._forwarded, []
        return forwarded

    def _corrected(self, appended_at: float, entry: TelemetryEntry) -> float:
        clock = self._state.clock
        if isinstance(entry, Tick) and not entry.recording:
            return clock.time_of_tick(appended_at, entry.time.timestamp())
        if clock.is_steady(appended_at) or not isinstance(entry, Telemetry) or entry.recording:
            return clock.time_of(appended_at, None)
        node = self._state.nodes.get((entry.cluster, None, entry.node))
        return clock.time_of(appended_at, (entry.sent_at or entry.time).timestamp() + (node.clock.gap if node else 0))

    def _hand_over(self, partitions: int) -> None:
        state, partitioner = self._state, self._partitioner
        before, state.partitions = state.partitions, partitions
        if before in (0, partitions) or not partitioner:
            return
        self._reporter.settle()
        for node in list(state.nodes.values()):
            old, new = (partitioner(routing_key(node.name), each) for each in (before, partitions))
            # A recording keeps its partitions. So may a sender that chooses them in a way of its own.
            if old == self._partition != new and not node.recording:
                state.remove(node)
                state.moved[node.key] = Forwarding(new, state.live_time)
                self._forwarded.append((new, pack(node, self._evaluator.layout)))

    def _take_over(self, handover: Handover) -> None:
        state = self._state
        if not (moved := unpack(handover, self._evaluator.layout)):
            return
        self._reporter.settle()
        state.moved.pop(moved.key, None)
        if node := state.add(joined(moved, state.nodes.get(moved.key)), math.inf):
            self._reporter.report_facts(node, max(node.time, state.live_time))

    def _forward(self, key: NodeKey, entry: Telemetry | Resolve) -> bool:
        if not (forwarding := self._state.moved.get(key)):
            return False
        self._state.moved[key] = forwarding._replace(used_at=self._state.live_time)
        self._forwarded.append((forwarding.partition, entry))
        return True

    def _resolve(self, command: Resolve) -> None:
        alert = command.alert
        if not alert.recorded and self._forward((alert.cluster, None, command.node), command):
            return
        self._reporter.settle()
        nodes = [
            node
            for node in self._state.nodes.values()
            if (node.cluster, node.name, bool(node.recording)) == (alert.cluster, command.node, alert.recorded)
        ]
        stands = [node.dismiss(command, self._evaluator.layout) for node in nodes]
        if command.node == alert.subjects[0].node:
            origin, unrepaired = self._reporter.origin(), any(stands) or None
            self._reporter.outputs.append(
                Resolved(origin=origin, cluster=alert.cluster, command=command, unrepaired=unrepaired)
            )
        for node in nodes:
            if command.relearn and alert.kind == Kind.NODE_SILENT and node.is_silent:
                self._reporter.retire(node, node.activity.ticked_at or node.time)

    def _check_silence(self, tick: Tick) -> None:
        time = tick.time.timestamp()
        for node in list(self._state.nodes.values()):
            if node.recording == tick.recording and tick.cluster in (None, node.cluster):
                if node.tick(time, self._policy):
                    self._reporter.retire(node, time)
                elif node.is_silent and node.namesakes.in_a_row:
                    self._intake.replace_machine(node)
                elif node.is_silent:
                    # Repeated with each tick, so that the alert changes when a maintenance window ends.
                    self._reporter.report_facts(node, time)

    def _pass_live_time(self, time: float) -> None:
        state = self._state
        before, state.live_time = state.live_time, max(state.live_time, time)
        if fleet_window(time - LATENESS_S) > fleet_window(before - LATENESS_S):
            self._emit_watermark(Tick(time=utc(max(time - LATENESS_S, 0))))
            state.moved = {
                key: forwarding for key, forwarding in state.moved.items() if time - forwarding.used_at < FORWARDED_S
            }
            for node in list(state.nodes.values()):
                node.received_at = node.received_at or time
                if node.recording and time - node.received_at > ABANDONED_RECORDING_S:
                    state.remove(node)

    def _pass_recorded_time(self, tick: Tick) -> None:
        if tick.end:
            for key, node in list(self._state.nodes.items()):
                if key[:2] == (tick.cluster, tick.recording) and node.namesakes.in_a_row:
                    self._intake.replace_machine(node)
            for key, node in list(self._state.nodes.items()):
                if key[:2] == (tick.cluster, tick.recording):
                    is_short = node.time - node.first_time < SNAPSHOT_S or node.activity.records <= SNAPSHOT_RECORDS
                    node.buffer.is_snapshot = is_short
                    self._reporter.close_window(node)
                    self._reporter.release()
                    self._state.remove(node)
        self._emit_watermark(tick)

    def _emit_watermark(self, tick: Tick) -> None:
        self._reporter.release()
        self._check_silence(tick)
        self._reporter.outputs.append(
            Watermark(
                origin=self._reporter.origin(),
                partitions=(tick.partitions if tick.recording else None)
                or max(self._partitions, self._state.partitions),
                time=tick.time,
                cluster=tick.cluster,
                recording=tick.recording,
                end=tick.end,
                config=None if tick.recording else self._policy.digest,
            )
        )
