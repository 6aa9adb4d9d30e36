"""Rows and log lines in time order become one record per node per tick."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpuvigil.collectors.record_builder import RecordBuilder
from gpuvigil.collectors.rows import Item, LogLine, Row, WholeRecord, too_many_gpus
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

    def takes(self, item: Row | LogLine) -> bool:
        if self.closed or item.time - self.time > LONGEST_TICK_S:
            return False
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
                rows = [row for _, row in sorted(head.rows.items())]
                yield builder.build(head.time, head.node, rows, head.jobs, head.events)
            else:
                return
            queue.popleft()

    for item in items:
        if isinstance(item, WholeRecord):
            queue.append(item)
            yield from release(item.time)
            continue
        tick = open_ticks.get(item.node)
        if tick is None or not tick.takes(item):
            if tick:
                tick.closed = True
            tick = open_ticks[item.node] = _Tick(item.time, item.node)
            queue.append(tick)
            yield from release(item.time)
        if isinstance(item, Row):
            tick.add_row(item)
        else:
            tick.add_line(item)
    yield from release(float("inf"))
