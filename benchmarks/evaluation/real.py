"""Public recordings, with model-labelled faults. CONTRIBUTING.md names their sources."""

from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from benchmarks.evaluation.cases import Case, Label
from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.recording import Recording
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.telemetry import Telemetry

ALL = (0, 1, 2, 3)

# Kind, GPUs, the first sample that shows it, and the last; None is the end of the file.
FAULTS: dict[str, list[tuple[Kind, tuple[int, ...], str, str | None]]] = {
    "ggpu129_2026-01-09": [
        (Kind.COOLING_DEGRADED, (2, 3), "2026-01-05 01:30", None),
        (Kind.GPU_LOST, (3,), "2026-01-07 23:10", "2026-01-11 13:30"),
    ],
    "ggpu142_2025-02-17": [(Kind.GPU_LOST, ALL, "2025-02-12 11:00", None)],
    "ggpu142_2025-03-15": [(Kind.GPU_LOST, ALL, "2025-03-15 13:50", "2025-03-17 13:30")],
    "ggpu142_2025-07-03": [(Kind.GPU_LOST, ALL, "2025-07-01 12:00", "2025-07-03 15:20")],
    "ggpu143_2025-03-21": [],
    "ggpu149_2025-06-12": [(Kind.GPU_LOST, ALL, "2025-06-11 16:10", "2025-06-12 15:50")],
}
ORDINARY_RUNS = ("019b", "021c-ref", "021c-variant", "021d", "021e", "021h")
RUNS_WITH_A_SLOW_GPU = ("020b", "021")


def read(traces: Path, name: str) -> list[Telemetry]:
    (path,) = traces.glob(f"gwdg/{name}_*.bz2" if name in FAULTS else f"h100-training/{name}.csv.gz")
    return list(Recording([path], ReadOptions()).records())


def training_starts(records: list[Telemetry]) -> float:
    """When every GPU begins half a minute of hard work."""
    run = 0
    for place, record in enumerate(records):
        run = run + 1 if all((watts or 0) > 450 for watts in record.metrics["power_w"]) else 0
        if run == 30:
            return records[place - 29].time.timestamp()
    raise ValueError("this run never trains")


def _seconds(text: str) -> float:
    return datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp()


def load(traces: Path, name: str, *, with_xids: bool = True) -> tuple[list[Telemetry], list[Label]]:
    records = read(traces, name)
    node, last = records[0].node, records[-1].time.timestamp()
    labels = [
        Label(kind, kind, node, frozenset(gpus), _seconds(start), _seconds(end) if end else last)
        for kind, gpus, start, end in FAULTS.get(name, ())
    ]
    if name in RUNS_WITH_A_SLOW_GPU:
        labels.append(Label(Kind.SLOW_GPU, Kind.SLOW_GPU, node, frozenset({3}), training_starts(records), last))
    return records if with_xids else [record.model_copy(update={"events": []}) for record in records], labels


def cases(traces: Path) -> list[Case]:
    names = (*FAULTS, *ORDINARY_RUNS, *RUNS_WITH_A_SLOW_GPU)
    return [Case("real", name, partial(load, traces, name)) for name in names] + [
        Case("real, Xids removed", name, partial(load, traces, name, with_xids=False)) for name in FAULTS
    ]
