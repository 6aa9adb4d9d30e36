"""The first stage: one partition of telemetry in; facts, summaries and watermarks out.

Its output is a function of its input log alone, however that is cut into batches.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuvigil.models.core.diagnosis import Findings
from gpuvigil.models.core.gpu_state import Spans
from gpuvigil.models.core.snapshot import SnapshotCodec
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.core.window_buffer import WindowBuffer
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.node.activity import FIRST_RECORDS
from gpuvigil.models.node.evaluation import Evaluator
from gpuvigil.models.node.migrations import MIGRATIONS
from gpuvigil.models.node.node import ClosedWindow, Node, NodeInfo, NodeKey
from gpuvigil.models.node.node_table import NodeTable
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Facts, NodeOutput, Origin, Resolved, Watermark
from gpuvigil.schemas.telemetry import Resolve, Telemetry, TelemetryEntry, Tick
from gpuvigil.schemas.timeline import ABANDONED_RECORDING_S, fleet_window

# How long a live record may take from the GPU to the broker and still count for its fleet window.
LATENESS_S = 5.0
# A fleet's windows all close in the same second. Evaluating one for every few records spreads
# them over some seconds, so that an urgent fact does not queue behind them all.
RECORDS_PER_WINDOW = 4
# A recording within either of these may end before a hold time has passed.
SNAPSHOT_S, SNAPSHOT_RECORDS = 300.0, 12
# More windows than this gain nothing from sharing arrays, which then no longer fit the cache.
WINDOWS_AT_ONCE = 128


class Logged(NamedTuple):
    offset: int
    entry: TelemetryEntry
    appended_at: float | None = None  # by the broker's clock, if it stamps the topic


class _Waiting(NamedTuple):
    node: NodeKey
    buffer: WindowBuffer
    facts: Findings
    info: NodeInfo
    time: float


@state
class NodeStageState(NodeTable):
    columns: Spans = stored("columns", factory=dict)
    live_time: float = stored("live_time", default=0.0)
    waiting: list[_Waiting] = stored("waiting", factory=list)


_CODEC = SnapshotCodec(NodeStageState, MIGRATIONS)


class NodeStage:
    def __init__(
        self,
        partition: int = 0,
        partitions: int = 1,
        snapshot: bytes | None = None,
        registry: Registry | None = None,
        max_nodes: float = math.inf,
    ) -> None:
        registry = registry or Registry()
        self._policy, self._metrics, self._evaluator = registry.policy, registry.metrics, Evaluator(registry)
        self._partition, self._partitions, self._max_nodes = partition, partitions, max_nodes
        self._state = _CODEC.load(snapshot) if snapshot else NodeStageState()
        layout = self._evaluator.layout
        if self._state.columns != layout.spans:
            for node in self._state.nodes.values():
                node.windows.convert(self._state.columns, layout)
            self._state.columns = layout.spans
        self._offset = self._sequence = 0
        self._outputs: list[NodeOutput] = []
        self._closed: list[ClosedWindow] = []
        self._refused: list[int] = []

    @property
    def nodes(self) -> int:
        return len(self._state.nodes)

    @property
    def nodes_reporting(self) -> int:
        return sum(not node.is_silent for node in [*self._state.nodes.values()])

    def snapshot(self) -> bytes:
        return _CODEC.dump(self._state)

    def process(self, batch: Iterable[Logged]) -> list[NodeOutput]:
        self.read(batch)
        return self.take_outputs()

    def read(self, batch: Iterable[Logged]) -> None:
        state, waiting = self._state, self._state.waiting
        for self._offset, entry, appended_at in batch:
            self._sequence = 0
            if appended_at is not None and appended_at > state.live_time:
                self._pass_live_time(appended_at)
            if isinstance(entry, Telemetry):
                self._take_telemetry(entry, appended_at)
            elif isinstance(entry, Resolve):
                self._resolve(entry)
            elif entry.recording:
                self._pass_recorded_time(entry)
            elif appended_at is None:
                self._pass_live_time(entry.time.timestamp())
            if waiting and (self._offset % RECORDS_PER_WINDOW == 0 or len(waiting) > len(state.nodes)):
                self._release(1)

    @staticmethod
    def evaluate_together(stages: Sequence["NodeStage"]) -> None:
        """Lets partitions with one registry share the cost of each numpy call. It changes no output."""
        by_partition = {stage._partition: stage for stage in stages}
        closed = [window for stage in stages for window in stage._closed]
        for stage in stages:
            stage._closed = []
        for start in range(0, len(closed), WINDOWS_AT_ONCE):
            for summary in stages[0]._evaluator.evaluate(closed[start : start + WINDOWS_AT_ONCE]):
                by_partition[summary.origin.partition]._outputs.append(summary)

    def take_outputs(self) -> list[NodeOutput]:
        """All that follows from what has been read since the last call."""
        self._evaluate_closed()
        outputs, self._outputs = self._outputs, []
        return sorted(outputs, key=lambda output: (output.origin.offset, output.origin.sequence))

    def take_refused(self) -> list[int]:
        """The offsets, since the last call, of the records of nodes for which there was no room."""
        refused, self._refused = self._refused, []
        return refused

    def _release(self, count: int | None = None) -> None:
        """Gives the oldest waiting windows, or all of them, their position in the output."""
        nodes, waiting = self._state.nodes, self._state.waiting
        for key, buffer, facts, info, time in waiting[:count]:
            self._closed.append(ClosedWindow(nodes[key], buffer, facts, info, self._origin(), time))
        del waiting[:count]

    def _evaluate_closed(self) -> None:
        self._outputs += self._evaluator.evaluate(self._closed)
        self._closed = []

    def _resolve(self, command: Resolve) -> None:
        self._release()
        self._evaluate_closed()
        alert = command.alert
        if command.node == alert.subjects[0].node:
            self._outputs.append(Resolved(origin=self._origin(), cluster=alert.cluster, command=command))
        for node in list(self._state.nodes.values()):
            if (node.cluster, node.name) == (alert.cluster, command.node):
                node.dismiss(command, self._evaluator.layout)
                if command.relearn and alert.kind == Kind.NODE_SILENT and node.is_silent:
                    self._retire(node, node.activity.ticked_at or node.time)

    def _take_telemetry(self, record: Telemetry, appended_at: float | None) -> None:
        state, key = self._state, (record.cluster, record.recording, record.node)
        node = state.nodes.get(key) or state.add(key, self._max_nodes)
        if not node:
            self._refused.append(self._offset)
            return
        node.received_at = state.live_time
        time = node.clock.time_of(record, appended_at)
        if node.note_record():
            self._report_facts(node, max(time, node.activity.ticked_at or 0))
        has_new_events = bool(record.events) and node.are_events_new(record, is_late=time <= node.time)
        if time <= node.time or not (record.gpus or record.driver_status):
            # Readings may be repeated or out of order, but an Xid is never dropped for being late.
            is_news = has_new_events or (time > node.time and not record.events)
            if is_news and node.check_events(record, time := max(time, node.time), self._policy):
                self._report_facts(node, time)
            return

        node.activity.note_sample(time - node.time)
        if node.activity.records == FIRST_RECORDS:
            state.confirm(node)
        node.first_time, node.time = time if node.time < 0 else node.first_time, time
        node.describe(record)
        sample = node.inventory.align(record, time)
        closes = node.buffer.closes_before(sample)
        if closes:
            self._close_window(node)
        node.buffer.add(sample, self._metrics)
        # Facts that hold are repeated with each window, so the fleet stage recovers from any loss.
        if node.check_facts(sample, self._policy) or (closes and node.facts):
            self._report_facts(node, time)

    def _close_window(self, node: Node) -> None:
        if node.buffer.is_usable():
            self._state.waiting.append(_Waiting(node.key, node.buffer, node.facts, node.info, node.time))
        node.buffer = WindowBuffer()

    def _report_facts(self, node: Node, time: float) -> None:
        self._state.confirm(node)
        report_fields = node.report_fields(self._origin(), time, node.info.later_by(time - node.time))
        self._outputs.append(
            Facts(**report_fields, gpus=[*node.inventory.gpus.values()], findings=[*node.facts.values()])
        )

    def _retire(self, node: Node, time: float) -> None:
        self._state.remove(node)
        self._outputs.append(
            Facts(**node.report_fields(self._origin(), time, NodeInfo()), gpus=[], findings=[], retired=True)
        )

    def _check_silence(self, tick: Tick) -> None:
        time = tick.time.timestamp()
        for node in list(self._state.nodes.values()):
            if node.recording == tick.recording and tick.cluster in (None, node.cluster):
                node.tick(time, self._policy)
                if node.activity.quiet_s >= self._policy.config.forget_after_s:
                    self._retire(node, time)
                elif node.is_silent:
                    # Repeated with each tick, so that the alert changes when a maintenance window ends.
                    self._report_facts(node, time)

    def _pass_live_time(self, time: float) -> None:
        state = self._state
        before, state.live_time = state.live_time, max(state.live_time, time)
        if fleet_window(time - LATENESS_S) > fleet_window(before - LATENESS_S):
            self._emit_watermark(Tick(time=utc(max(time - LATENESS_S, 0))))
            for node in list(state.nodes.values()):
                node.received_at = node.received_at or time
                if node.recording and time - node.received_at > ABANDONED_RECORDING_S:
                    state.remove(node)

    def _pass_recorded_time(self, tick: Tick) -> None:
        if tick.end:
            for key, node in list(self._state.nodes.items()):
                if key[:2] == (tick.cluster, tick.recording):
                    is_short = node.time - node.first_time < SNAPSHOT_S or node.activity.records <= SNAPSHOT_RECORDS
                    node.buffer.is_snapshot = is_short
                    self._close_window(node)
                    self._release()
                    self._state.remove(node)
        self._emit_watermark(tick)

    def _emit_watermark(self, tick: Tick) -> None:
        self._release()
        self._check_silence(tick)
        self._outputs.append(
            Watermark(
                origin=self._origin(),
                partitions=self._partitions,
                time=tick.time,
                cluster=tick.cluster,
                recording=tick.recording,
                end=tick.end,
            )
        )

    def _origin(self) -> Origin:
        self._sequence += 1
        return Origin(partition=self._partition, offset=self._offset, sequence=self._sequence)
