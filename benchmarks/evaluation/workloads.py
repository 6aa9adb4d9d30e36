"""Other people's training runs: as they were recorded, and thinned to a lower sampling rate.

The labels are model-labelled. CONTRIBUTING.md names the source.
"""

import csv
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from benchmarks.evaluation.cases import Label
from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.recording import Recording
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.engine import Engine
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.timeline import as_recording

THINNED_TO_S = (5, 15, 30, 60, 300)
# The label calls this alert unclear because it names two healthy GPUs beside the faulty one.
_FAULTY_GPUS = {"encodec/5hxzeyx8": frozenset({5})}
# These repositories were not looked at while the online models were designed and tuned.
SET_ASIDE = frozenset(
    {"cadence-gemma", "cogvideo-finetuning", "encodec", "knowledge-update", "ner", "subject-to-vid"}
    | {"conceptppo", "dsvt-cumtom", "kecor-active-3ddet", "prism", "rcpsg", "sherloc", "systems-scaling", "typo"}
)


class Run(NamedTuple):
    name: str  # the repository's folder, and the file
    records: list[Telemetry]
    faults: list[Label]
    unclear: list[Label]  # an alert on these counts neither way

    @property
    def repository(self) -> str:
        return self.name.partition("/")[0]

    @property
    def gpu_days(self) -> float:
        return len(self.records[0].gpus) * (self.records[-1].time - self.records[0].time).total_seconds() / 86_400


@cache
def runs(traces: Path) -> list[Run]:
    folder = traces / "workloads"
    with (
        (folder / "labels.csv").open(encoding="utf-8") as labels,
        (folder / "runs.csv").open(encoding="utf-8") as index,
    ):
        rows = list(csv.DictReader(labels))
        return [_read(folder, each["file"], rows) for each in csv.DictReader(index)]


@cache
def more_runs(traces: Path) -> list[Run]:
    """A second draw, from other repositories. Its labels name no GPUs, so its runs carry none."""
    folder = traces / "more-workloads"
    with (folder / "runs.csv").open(encoding="utf-8") as index:
        return [_read(folder, row["file"], []) for row in csv.DictReader(index)]


def _read(folder: Path, file: str, rows: list[dict[str, str]]) -> Run:
    run = Run(file.removesuffix(".csv.gz"), list(Recording([folder / file], ReadOptions()).records()), [], [])
    node, start, end = run.records[0].node, run.records[0].time.timestamp(), run.records[-1].time.timestamp()
    for row in rows:
        if row["file"] == file and row["verdict"] != "false":
            gpus = _FAULTY_GPUS.get(run.name) or frozenset(map(int, row["gpus"].split()))
            label = Label(row["kind"], Kind(row["kind"]), node, gpus, start, end)
            is_unclear = row["verdict"] == "unclear" and run.name not in _FAULTY_GPUS
            (run.unclear if is_unclear else run.faults).append(label)
    return run


def thinned(records: Iterable[Telemetry], interval_s: float, phase: float) -> Iterator[Telemetry]:
    """What a scrape at this interval would have seen. `phase` is from 0 to 1."""
    last = None
    for record in records:
        scrape = (record.time.timestamp() - phase * interval_s) // interval_s
        if last is not None and scrape > last:
            yield record
        last = scrape


def replay_apart(recordings: Sequence[Iterable[Telemetry]], registry: Registry | None = None) -> list[list[Alert]]:
    """The alerts of each, as if it were replayed alone. One engine takes them all, which is several times as fast."""
    playbacks = (
        as_recording((record.model_copy(update={"cluster": str(number)}) for record in records), "evaluation")
        for number, records in enumerate(recordings)
    )
    alerts: list[list[Alert]] = [[] for _ in recordings]
    for alert in Engine(registry).process(chain.from_iterable(playbacks)):
        alerts[int(alert.cluster)].append(alert)
    return alerts
