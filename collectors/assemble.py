"""Rows and log lines in time order become one record per node per tick."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpuvigil.collectors.record_builder import RecordBuilder
from gpuvigil.collectors.rows import Item, LogLine, Row, Sweep, WholeRecord, too_many_gpus
from gpuvigil.schemas.telemetry import MAX_EVENTS, MAX_GPUS_PER_NODE, Event, Telemetry

# nvidia-smi stamps each GPU as it gets to it, which on a cold driver takes seconds.
LONGEST_TICK_S = 5.0


@dataclass
class _Tick:
    time: float
    node: str
    rows: dict[int, Row] = field(default_factory=dict)
    jobs: dict[int, set[str]] = field(default_factory=dict)
    events: list[Event] = field(default_factory=list)
    closed: bool = False
    sweep: Sweep | None = None  # all that it holds, until something else may join

    def is_over_by(self, later: Sweep) -> bool:
        """Settles the usual case, the node's next sweep, without a look at single rows."""
        if self.closed or later.time - self.time > LONGEST_TICK_S:
            return True
        own = self.sweep
        is_whole = sum(column[0] is not None for column in later.values.values()) > 1
        return bool(own and is_whole and later.gpus[0] in own.gpus and later.time not in own.times)

    def build(self, builder: RecordBuilder) -> Telemetry:
        if self.sweep:
            return builder.build_sweep(self.sweep)
        rows = [row for _, row in sorted(self.rows.items())]
        return builder.build(self.time, self.node, rows, self.jobs, self.events)

    def takes(self, item: Row | LogLine) -> bool:
        if self.closed or item.time - self.time > LONGEST_TICK_S:
            return False
        if sweep := self.sweep:
            self.sweep = None
            for row in sweep.rows():
                self.add_row(row)
        # The node stage tells a repeated event by its record's time, so no two records may share one.
        if isinstance(item, LogLine) or not self.rows:
            return item.time == self.time or bool(self.rows)
        earlier = self.rows.get(item.gpu)
        if earlier is None:
            return item.time - self.time <= 0.5 or item.gpu > max(self.rows)
        # A whole row, or a value that is already here, belongs to the next tick.
        repeats = len(item.values) != 1 or not earlier.values.keys().isdisjoint(item.values)
        return item.time == earlier.time or not repeats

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
        if line.event and len(self.events) < MAX_EVENTS:
            event = Event(**line.event)
            # In a flood, the room that is left goes to what is new.
            if len(self.events) < MAX_EVENTS // 2 or event not in self.events:
                self.events.append(event)


def assemble(items: Iterable[Item], builder: RecordBuilder) -> Iterator[Telemetry]:
    """Whole records pass through, in their place."""
    queue: deque[_Tick | WholeRecord] = deque()
    open_ticks: dict[str, _Tick] = {}

    def release(now: float) -> Iterator[Telemetry]:
        while queue:
            head = queue[0]
            if isinstance(head, WholeRecord):
                yield builder.decode(head.json)
            elif head.closed or now - head.time > LONGEST_TICK_S:
                head.closed = True
                yield head.build(builder)
            else:
                return
            queue.popleft()

    def begin(tick: _Tick) -> _Tick:
        if earlier := open_ticks.get(tick.node):
            earlier.closed = True
        open_ticks[tick.node] = tick
        queue.append(tick)
        return tick

    for item in items:
        tick = open_ticks.get(item.node)
        if isinstance(item, WholeRecord):
            queue.append(item)
            yield from release(item.time)
        elif isinstance(item, Sweep) and (tick is None or tick.is_over_by(item) or not tick.takes(next(item.rows()))):
            begin(_Tick(item.time, item.node, sweep=item))
            yield from release(item.time)
        else:
            for part in item.rows() if isinstance(item, Sweep) else (item,):
                if tick is None or not tick.takes(part):
                    tick = begin(_Tick(part.time, part.node))
                    yield from release(part.time)
                if isinstance(part, Row):
                    tick.add_row(part)
                else:
                    tick.add_line(part)
    yield from release(float("inf"))
