"""Joins rows and log lines, given in time order, into one record per node per tick."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpuvigil.collectors.record_builder import RecordBuilder
from gpuvigil.collectors.rows import Item, LogLine, NodeRows, Row, WholeRecord, too_many_gpus
from gpuvigil.schemas.messages import Message, merged
from gpuvigil.schemas.telemetry import MAX_EVENTS, MAX_GPUS_PER_NODE, Event, Telemetry, without_repeats

# nvidia-smi timestamps each GPU as it reads it, and with a cold driver one pass takes seconds.
MAX_TICK_S = 5.0
# Two loggers that write one file can be this close, and their rows then alternate.
SAME_PASS_S = 0.1


@dataclass
class _Tick:
    time: float
    node: str
    rows: dict[int, Row] = field(default_factory=dict)
    jobs: dict[int, set[str]] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    driver_error: str | None = None
    closed: bool = False
    gpus_before: int = 0  # how many the node's previous tick had
    node_rows: NodeRows | None = None  # its only content, until another item joins the tick

    def is_ended_by(self, later: NodeRows) -> bool:
        """A quick test for the usual case, in which these rows are the node's next sample."""
        if self.closed or later.time - self.time > MAX_TICK_S:
            return True
        own = self.node_rows
        has_several_values = sum(column[0] is not None for column in later.values.values()) > 1
        if not (own and has_several_values and later.time - self.time > SAME_PASS_S):
            return False
        return later.gpus[0] in own.gpus and later.time not in own.times

    def build(self, builder: RecordBuilder) -> Telemetry:
        if self.node_rows:
            return builder.build_from_node_rows(self.node_rows)
        rows = [row for _, row in sorted(self.rows.items())]
        record = builder.build(self.time, self.node, rows, self.jobs, self.events)
        if self.driver_error and not rows:
            record = record.model_copy(update={"driver_status": "unavailable", "driver_error": self.driver_error})
        return record.model_copy(update={"messages": merged(self.messages)}) if self.messages else record

    def accepts(self, item: Row | LogLine) -> bool:
        if self.closed or item.time - self.time > MAX_TICK_S:
            return False
        if node_rows := self.node_rows:
            self.node_rows = None
            for row in node_rows.rows():
                self.add_row(row)
        # The node stage detects a repeated event by its record's time, so no two records may have the same time.
        if isinstance(item, LogLine) or not self.rows:
            return item.time == self.time or (bool(self.rows) and not (isinstance(item, LogLine) and item.driver_error))
        earlier = self.rows.get(item.gpu)
        if earlier is None:
            return item.time - self.time <= 0.5 or item.gpu > max(self.rows)
        # A row with several values, or with a value that this tick already has, belongs to the next tick.
        repeats = len(item.values) != 1 or not earlier.values.keys().isdisjoint(item.values)
        begins_a_pass = item.gpu == next(iter(self.rows)) and len(self.rows) >= self.gpus_before
        is_second_logger = item.time - self.time <= SAME_PASS_S and not begins_a_pass
        return item.time == earlier.time or not repeats or is_second_logger

    def add_row(self, row: Row) -> None:
        earlier = self.rows.get(row.gpu)
        if earlier is None:
            if len(self.rows) == MAX_GPUS_PER_NODE:
                raise too_many_gpus(row.node)
            earlier = self.rows[row.gpu] = Row(row.time, row.node, row.gpu, {}, {}, {})
        earlier.values.update(row.values)
        earlier.labels.update(row.labels)
        if row.parts and earlier.parts is not None:
            for key, part in row.parts.items():
                earlier.parts.setdefault(key, {}).update(part)
        if "job" in row.labels:
            self.jobs.setdefault(row.gpu, set()).add(row.labels["job"])

    def add_line(self, line: LogLine) -> None:
        self.driver_error = line.driver_error or self.driver_error
        if line.message:
            self.messages.append(Message(**line.message))
        if line.event:
            self.events.append(Event(**line.event))
        if len(self.events) > MAX_EVENTS:
            self.events = without_repeats(self.events)


def assemble(items: Iterable[Item], builder: RecordBuilder) -> Iterator[Telemetry]:
    """Items that are already whole records are passed on in order with the others."""
    queue: deque[_Tick | WholeRecord] = deque()
    open_ticks: dict[str, _Tick] = {}

    def release(now: float) -> Iterator[Telemetry]:
        while queue:
            head = queue[0]
            if isinstance(head, WholeRecord):
                yield builder.decode(head.json)
            elif head.closed or now - head.time > MAX_TICK_S:
                head.closed = True
                yield head.build(builder)
            else:
                return
            queue.popleft()

    def begin(tick: _Tick) -> _Tick:
        if earlier := open_ticks.get(tick.node):
            earlier.closed = True
            tick.gpus_before = len(earlier.node_rows.gpus if earlier.node_rows else earlier.rows)
        open_ticks[tick.node] = tick
        queue.append(tick)
        return tick

    for item in items:
        tick = open_ticks.get(item.node)
        if isinstance(item, WholeRecord):
            queue.append(item)
            yield from release(item.time)
        elif isinstance(item, NodeRows) and (
            tick is None or tick.is_ended_by(item) or not tick.accepts(next(item.rows()))
        ):
            begin(_Tick(item.time, item.node, node_rows=item))
            yield from release(item.time)
        else:
            for part in item.rows() if isinstance(item, NodeRows) else (item,):
                if tick is None or not tick.accepts(part):
                    tick = begin(_Tick(part.time, part.node))
                    yield from release(part.time)
                if isinstance(part, Row):
                    tick.add_row(part)
                else:
                    tick.add_line(part)
    yield from release(float("inf"))
