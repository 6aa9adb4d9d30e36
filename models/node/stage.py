"""The first stage: one partition of telemetry in; facts, summaries and watermarks out.

Its output is a function of its input log alone, however that is cut into batches.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gpuvigil.models.core.gpu_state import Columns
from gpuvigil.models.core.snapshot import SnapshotCodec
from gpuvigil.models.core.window_buffer import SERIES, WindowBuffer, pack
from gpuvigil.models.node.activity import FIRST_RECORDS
from gpuvigil.models.node.evaluation import judge
from gpuvigil.models.node.node import About, ClosedWindow, Node, NodeKey
from gpuvigil.models.node.node_table import Roster
from gpuvigil.models.node.window_state import LAYOUT, Findings
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Facts, Origin, Resolved, SummaryEntry, Watermark
from gpuvigil.schemas.telemetry import Resolve, Telemetry, TelemetryEntry, Tick
from gpuvigil.schemas.timeline import ABANDONED_RECORDING_S, fleet_window

# How long a live record may take from the GPU to the broker and still count for its fleet window.
LATENESS_S = 5.0
# A fleet's windows all close in the same second. Judged at this pace they take four, and hold up no urgent fact.
RECORDS_PER_JUDGEMENT = 4


class Logged(NamedTuple):
    offset: int
    entry: TelemetryEntry
    appended_at: float | None = None  # by the broker's clock, if it stamps the topic


class _Waiting(NamedTuple):
    node: NodeKey
    buffer: WindowBuffer
    facts: Findings
    about: About
    time: float


@dataclass
class _State(Roster):
    columns: Columns = field(default_factory=lambda: LAYOUT.columns)
    live_time: float = 0.0
    waiting: list[_Waiting] = field(default_factory=list)


def _pack_series(state: Any) -> None:
    """Version 1 held an open window as one mapping for each sample."""
    for node in state["nodes"].values():
        buffer = node["buffer"]
        blank = [None] * len(buffer["gpus"])
        buffer["series"] = {
            name: b"".join(pack(sample.get(name) or blank) for sample in buffer["series"]) for name in SERIES
        }


_CODEC = SnapshotCodec(_State, _pack_series)


class NodeStage:
    def __init__(
        self,
        partition: int = 0,
        partitions: int = 1,
        snapshot: bytes | None = None,
        policy: Policy | None = None,
        max_nodes: float = math.inf,
    ) -> None:
        self._max_nodes = max_nodes
        self._policy = policy or Policy()
        self._partition = partition
        self._partitions = partitions
        self._state = _CODEC.load(snapshot) if snapshot else _State()
        if self._state.columns != LAYOUT.columns:
            for node in self._state.nodes.values():
                if node.learned.keys:
                    node.learned.rows = LAYOUT.adopt(node.learned.rows, self._state.columns)
            self._state.columns = LAYOUT.columns
        self._offset = self._sequence = 0
        self._outputs: list[SummaryEntry] = []
        self._closed: list[ClosedWindow] = []
        self._refused: list[int] = []

    @property
    def nodes(self) -> int:
        return len(self._state.nodes)

    @property
    def nodes_reporting(self) -> int:
        return sum(not node.silence.finding for node in [*self._state.nodes.values()])

    def snapshot(self) -> bytes:
        return _CODEC.dump(self._state)

    def process(self, batch: Iterable[Logged]) -> list[SummaryEntry]:
        waiting = self._state.waiting
        for self._offset, entry, appended_at in batch:
            self._sequence = 0
            if appended_at is not None:
                self._pass_live_time(appended_at)
            if isinstance(entry, Telemetry):
                self._take(entry, appended_at)
            elif isinstance(entry, Resolve):
                self._obey(entry)
            elif entry.recording:
                self._pass_recorded_time(entry)
            elif appended_at is None:
                self._pass_live_time(entry.time.timestamp())
            if waiting and (self._offset % RECORDS_PER_JUDGEMENT == 0 or len(waiting) > len(self._state.nodes)):
                self._release(1)
        self._judge_closed()
        outputs, self._outputs = self._outputs, []
        return sorted(outputs, key=lambda output: (output.origin.offset, output.origin.sequence))

    def take_refused(self) -> list[int]:
        """The offsets, since the last call, of the records of nodes for which there was no room."""
        refused, self._refused = self._refused, []
        return refused

    def _release(self, count: int | None = None) -> None:
        """Gives the oldest windows that wait, or all, their place in the output."""
        state = self._state
        for key, buffer, facts, about, time in state.waiting[:count]:
            self._closed.append(ClosedWindow(state.nodes[key], buffer, facts, about, self._origin(), time))
        del state.waiting[:count]

    def _judge_closed(self) -> None:
        self._outputs += judge(self._closed, self._policy)
        self._closed = []

    def _obey(self, command: Resolve) -> None:
        self._release()
        self._judge_closed()
        alert = command.alert
        if command.node == alert.subjects[0].node:
            self._outputs.append(Resolved(origin=self._origin(), cluster=alert.cluster, command=command))
        for node in list(self._state.nodes.values()):
            if (node.cluster, node.name) == (alert.cluster, command.node):
                node.dismiss(command)
                if command.relearn and alert.kind == Kind.NODE_SILENT and node.silence.finding:
                    self._retire(node, node.silence.marked_at or node.time)

    def _take(self, record: Telemetry, appended_at: float | None) -> None:
        state, key = self._state, (record.cluster, record.recording, record.node)
        node = state.nodes.get(key) or state.admit(key, self._max_nodes)
        if not node:
            self._refused.append(self._offset)
            return
        node.heard_at = state.live_time
        time = node.clock.time_of(record, appended_at)
        if node.hear():
            self._report_facts(node, max(time, node.silence.marked_at or 0))
        has_new_events = bool(record.events) and node.is_first_sight(record, is_overtaken=time <= node.time)
        if time <= node.time or not (record.gpus or record.driver_status):
            # Readings may be repeated or overtaken, but an Xid is never dropped for being late.
            is_news = has_new_events or (time > node.time and not record.events)
            if is_news and node.check_events(record, time := max(time, node.time), self._policy):
                self._report_facts(node, time)
            return

        node.silence.note_sample(time - node.time)
        if node.silence.records == FIRST_RECORDS:
            state.recognise(node)
        node.time = time
        node.describe(record)
        sample = node.inventory.align(record, time)
        closes = node.buffer.closes_before(sample)
        if closes:
            self._close_window(node)
        node.buffer.add(sample)
        # Facts that hold are repeated with each window, so the fleet stage recovers from any loss.
        if node.check_facts(sample, self._policy) or (closes and node.facts):
            self._report_facts(node, time)

    def _close_window(self, node: Node) -> None:
        if node.buffer.is_usable():
            self._state.waiting.append(_Waiting(node.key, node.buffer, node.facts, node.about, node.time))
        node.buffer = WindowBuffer()

    def _report_facts(self, node: Node, time: float) -> None:
        self._state.recognise(node)
        heading = node.heading(self._origin(), time, node.about.later_by(time - node.time))
        self._outputs.append(Facts(**heading, gpus=[*node.inventory.gpus.values()], findings=[*node.facts.values()]))

    def _retire(self, node: Node, time: float) -> None:
        self._state.remove(node)
        self._outputs.append(Facts(**node.heading(self._origin(), time, About()), gpus=[], findings=[], retired=True))

    def _listen(self, tick: Tick) -> None:
        time = tick.time.timestamp()
        for node in list(self._state.nodes.values()):
            if node.recording == tick.recording and tick.cluster in (None, node.cluster):
                is_silent = node.check_silence(time, self._policy)
                if node.silence.quiet_s >= self._policy.forget_after_s:
                    self._retire(node, time)
                elif is_silent:
                    # Again and again, so that the end of a maintenance window shows.
                    self._report_facts(node, time)

    def _pass_live_time(self, time: float) -> None:
        state = self._state
        before, state.live_time = state.live_time, max(state.live_time, time)
        if fleet_window(time - LATENESS_S) > fleet_window(before - LATENESS_S):
            self._mark(Tick(time=utc(max(time - LATENESS_S, 0))))
            for node in list(state.nodes.values()):
                node.heard_at = node.heard_at or time
                if node.recording and time - node.heard_at > ABANDONED_RECORDING_S:
                    state.remove(node)

    def _pass_recorded_time(self, tick: Tick) -> None:
        if tick.end:
            for key, node in list(self._state.nodes.items()):
                if key[:2] == (tick.cluster, tick.recording):
                    self._close_window(node)
                    self._release()
                    self._state.remove(node)
        self._mark(tick)

    def _mark(self, tick: Tick) -> None:
        self._release()
        self._listen(tick)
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
