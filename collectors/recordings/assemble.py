"""Rows in time order become one record per node per tick."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from gpuvigil.collectors.recordings.rows import MEMORY_FREE, XID_GAUGE, Row
from gpuvigil.collectors.recordings.table import too_many_gpus
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.telemetry import MAX_GPUS_PER_NODE, Event, Gpu, Telemetry, by_metric

# nvidia-smi stamps each GPU as it gets to it, which on a cold driver takes seconds.
LONGEST_TICK_S = 5.0


@dataclass
class _Tick:
    time: float
    node: str
    rows: dict[int, Row] = field(default_factory=dict)
    jobs: dict[int, set[str]] = field(default_factory=dict)
    closed: bool = False

    def ends_before(self, row: Row) -> bool:
        earlier = self.rows.get(row.gpu)
        if earlier is None:
            return row.time - self.time > 0.5 and row.gpu < max(self.rows)
        # A whole row, or a value that is already here, belongs to the next tick.
        repeats = len(row.values) != 1 or not earlier.values.keys().isdisjoint(row.values)
        return row.time > earlier.time and repeats

    def add(self, row: Row) -> None:
        earlier = self.rows.setdefault(row.gpu, row)
        earlier.values.update(row.values)
        earlier.labels.update(row.labels)
        if "job" in row.labels:
            self.jobs.setdefault(row.gpu, set()).add(row.labels["job"])
        if len(self.rows) > MAX_GPUS_PER_NODE:
            raise too_many_gpus(row.node)


def assemble(items: Iterable[Row | Telemetry], cluster: str) -> Iterator[Telemetry]:
    """Whole records pass through, in their place."""
    builder = _RecordBuilder(cluster)
    queue: deque[_Tick | Telemetry] = deque()
    open_ticks: dict[str, _Tick] = {}

    def release(now: float) -> Iterator[Telemetry]:
        while queue:
            head = queue[0]
            if isinstance(head, _Tick):
                if not head.closed and now - head.time <= LONGEST_TICK_S:
                    return
                head.closed = True
            queue.popleft()
            yield builder.build(head) if isinstance(head, _Tick) else head

    for item in items:
        if isinstance(item, Telemetry):
            queue.append(item)
            yield from release(item.time.timestamp())
            continue
        tick = open_ticks.get(item.node)
        if tick is None or tick.closed or item.time - tick.time > LONGEST_TICK_S or tick.ends_before(item):
            if tick:
                tick.closed = True
            tick = open_ticks[item.node] = _Tick(item.time, item.node)
            queue.append(tick)
            yield from release(item.time)
        tick.add(item)
    yield from release(float("inf"))


class _RecordBuilder:
    def __init__(self, cluster: str) -> None:
        self._cluster = cluster
        self._xid_gauges: dict[tuple[str, int], float] = {}

    def build(self, tick: _Tick) -> Telemetry:
        rows = [row for _, row in sorted(tick.rows.items())]
        events = [event for row in rows if (event := self._new_xid(row))]
        for row in rows:
            free = row.values.pop(MEMORY_FREE, None)
            if free is not None and "memory_used_bytes" in row.values:
                row.values["memory_total_bytes"] = row.values["memory_used_bytes"] + free
        return Telemetry(
            cluster=self._cluster,
            node=tick.node,
            time=utc(tick.time),
            driver_version=rows[0].labels.get("driver_version"),
            gpus=[_gpu(row, tick.jobs.get(row.gpu, set())) for row in rows],
            metrics=by_metric([row.values for row in rows]),
            events=events,
        )

    def _new_xid(self, row: Row) -> Event | None:
        """DCGM's gauge keeps the last code until a restart, so what it shows at first is history."""
        gpu = (row.node, row.gpu)
        before, code = self._xid_gauges.get(gpu), row.values.pop(XID_GAUGE, None)
        self._xid_gauges[gpu] = (before or 0) if code is None else code
        is_new = before is not None and code is not None and code != before and 0 < code < 2**31
        return Event(type="xid", gpu=row.gpu, code=int(code or 0)) if is_new else None


def _gpu(row: Row, jobs: set[str]) -> Gpu:
    label = row.labels.get
    return Gpu(
        index=row.gpu,
        uuid=label("uuid"),
        pci=label("pci"),
        model=label("model"),
        status=label("status"),
        jobs=sorted(jobs)[:64] or None,
    )
