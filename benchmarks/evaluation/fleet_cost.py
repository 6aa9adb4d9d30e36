"""What the fleet stage costs, from 1,000 to 100,000 GPUs, as a worker runs it: decoding, deciding, checkpoints.

The summaries of a simulated fleet of 1,000 GPUs with faults are copied under other names to make the larger ones.
"""

import re
import time
from collections.abc import Iterator

from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.schemas.base import collect_garbage_rarely
from gpuvigil.schemas.summaries import SUMMARY_ENTRY, Watermark
from gpuvigil.schemas.timeline import WINDOW_S, as_recording
from gpuvigil.simulator.faults import Fault
from gpuvigil.simulator.fleet import Fleet

GPUS = 1000
COPIES = (1, 10, 100)
WARM_UP_WINDOWS, WINDOWS = 6, 6
WINDOWS_PER_CHECKPOINT = 2
FAULTS = (Fault("clock_lock", 3), Fault("slow_node", 20, list(range(8))), Fault("uncorrectable_error", 100, start_s=70))

_NAME = re.compile(rb'sim-|GPU-|"jobs":\["|"job":"|"rack":"')
_ORIGIN = re.compile(rb'"offset":\d+')


def _windows() -> list[list[bytes]]:
    gangs = [range(first, first + 8) for first in range(0, 96, 8)]
    records = Fleet(GPUS, 0, FAULTS, gangs=gangs).records((WARM_UP_WINDOWS + WINDOWS + 1) * WINDOW_S)
    windows: list[list[bytes]] = [[]]
    for entry in NodeStage().process(Logged(*each) for each in enumerate(as_recording(records, "cost"))):
        windows[-1].append(entry.encode())
        if isinstance(entry, Watermark) and len(windows[-1]) > 1:
            windows.append([])
    return windows[: WARM_UP_WINDOWS + WINDOWS]


def _cpu_s_per_window(windows: list[list[bytes]], copies: int) -> tuple[float, int]:
    stage, offset, spent_s = FleetStage(), 0, 0.0
    for number, (*reports, mark) in enumerate(windows):
        batch = []
        for record in [*(_NAME.sub(rb"\g<0>%d-" % copy, each) for copy in range(copies) for each in reports), mark]:
            batch.append(_ORIGIN.sub(b'"offset":%d' % (offset := offset + 1), record))
        started = time.process_time()
        for alert in stage.process(map(SUMMARY_ENTRY.validate_json, batch[:-1])):
            alert.encode()
        # At its dearest: with a whole window waiting.
        if number % WINDOWS_PER_CHECKPOINT == 0:
            size = len(stage.snapshot())
        for alert in stage.process([SUMMARY_ENTRY.validate_json(batch[-1])]):
            alert.encode()
        spent_s += (time.process_time() - started) * (number >= WARM_UP_WINDOWS)
    return spent_s / WINDOWS, size


def report() -> Iterator[str]:
    collect_garbage_rarely()
    windows = _windows()
    costs = {GPUS * copies: _cpu_s_per_window(windows, copies) for copies in COPIES}
    yield "| GPUs | Share of one core | Cost per GPU, against the smallest | Checkpoint |"
    yield "| --- | --- | --- | --- |"
    for gpus, (cpu_s, size) in costs.items():
        ratio = cpu_s / gpus / (costs[GPUS][0] / GPUS)
        yield f"| {gpus:,} | {100 * cpu_s / WINDOW_S:.1f} % | {ratio:.2f} | {size / 1e6:.1f} MB |"
    yield ""
