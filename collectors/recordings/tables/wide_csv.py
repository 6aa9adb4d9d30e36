"""A CSV with a row per sample and a column for each GPU and metric, as W&B, MLflow and many scripts write."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuvigil.collectors.recordings.cells import normalize_name, read_label
from gpuvigil.collectors.recordings.section import File
from gpuvigil.collectors.recordings.smi.fields import FIELDS, LABELS
from gpuvigil.collectors.recordings.smi.gpu_errors import mentions_gpu_error, read_gpu_errors
from gpuvigil.collectors.recordings.tables.column_names import IGNORE, INDEX, NODE, Column, column_for
from gpuvigil.collectors.recordings.tables.table import Header, Table
from gpuvigil.collectors.recordings.tables.value_column import ValueColumn
from gpuvigil.collectors.rows import Row

# W&B's charts put the run's name first, and nvitop puts a statistic last.
_HEADING = re.compile(r"(?:(?P<run>.+) - (?=system[./]))?(?:system[./])?(?P<name>.*?)(?:/mean)?", re.I | re.S)
_GPU_NUMBER = re.compile(r"(?<![a-z])(?:gpus?|cuda|device|card)(?:[_ ]?id)?[\W_]{0,2}(\d{1,3})(?!\d)\]?", re.I | re.A)
_LAST_NUMBER = re.compile(r"(?<=[a-z])[ _.]?(\d{1,2})(?= ?[\[(]|$)", re.I | re.A)
# W&B's names that a guess would miss or misread. Its error counts are taken as lifetime counts, which raise no alarm
# for old errors.
_WANDB = {
    "gpu": "utilization.gpu",
    "memory": "utilization.memory",
    "memoryAllocatedBytes": "memory_used_bytes",
    "correctedMemoryErrors": "ecc_corrected_lifetime_total",
    "uncorrectedMemoryErrors": "ecc_uncorrected_lifetime_total",
    "smActive": "sm_active_pct",
    "smOccupancy": "sm_occupancy_pct",
    "pipeTensorActive": "tensor_active_pct",
    "dramActive": "dram_active_pct",
}
_WANDB_BANDS = ("__MIN", "__MAX")
_WANDB_HEADING = re.compile(r"gpu\.\d+\.\w+", re.I)


class _GpuColumn(NamedTuple):
    place: int
    run: str | None
    gpu: int
    name: str  # the heading without the run and the GPU
    column: Column


def _gpu_columns(header: Header, number: re.Pattern[str]) -> list[_GpuColumn]:
    found = []
    for place, heading in enumerate(header.headings[: len(header.names)]):
        parts = _HEADING.fullmatch(heading[:200])
        if (
            parts
            and not heading.endswith(_WANDB_BANDS)
            and (gpu := number.search(parts["name"]))
            and header.names[place] != IGNORE
        ):
            name = number.sub(" ", parts["name"], count=1).strip(" ._/:-")
            column = header.columns[place]
            if column.name not in FIELDS:
                column = _column(name, header.renames, is_wandb=bool(_WANDB_HEADING.fullmatch(parts["name"])))
            if column.name in FIELDS:
                found.append(_GpuColumn(place, parts["run"], int(gpu[1]), name, column))
    return found


def _column(name: str, renames: Mapping[str, str], *, is_wandb: bool) -> Column:
    if is_wandb:
        renames = {**renames, **{source: target for source, target in _WANDB.items() if source not in renames}}
    column = column_for(name, renames)
    return column if column.name in (*FIELDS, IGNORE) else column_for(f"gpu {name}", renames)


def _columns_of(header: Header) -> list[_GpuColumn]:
    if named := _gpu_columns(header, _GPU_NUMBER):
        return named
    # A bare number could count fans or sensors, which are numbered from 1.
    numbered = _gpu_columns(header, _LAST_NUMBER)
    return numbered if {0, 1} <= {gpu_column.gpu for gpu_column in numbered} and header.find(INDEX) is None else []


class WideCsv(Table):
    @staticmethod
    def recognises(header: Header) -> bool:
        columns = _columns_of(header)
        places = {gpu_column.place for gpu_column in columns}
        others = [place for place, name in enumerate(header.names) if name in FIELDS and place not in places]
        has_row_per_gpu = header.find((*INDEX, *LABELS["uuid"], *LABELS["pci"])) is not None
        return len(columns) > len(others) and not (
            has_row_per_gpu and len({gpu_column.gpu for gpu_column in columns}) == 1
        )

    def __init__(self, file: File, header: Header) -> None:
        super().__init__(file, header)
        columns = sorted(_columns_of(header), key=lambda gpu_column: (gpu_column.gpu, bool(gpu_column.column.guess)))
        has_several_runs = len({gpu_column.run for gpu_column in columns}) > 1
        self._gpus: dict[tuple[str | None, int], list[ValueColumn]] = {}
        for place, run, gpu, _, column in columns:
            values = ValueColumn(place, FIELDS[column.name], column.unit, decimal_comma=self._decimal_comma)
            self._gpus.setdefault((run if has_several_runs else None, gpu), []).append(values)
        self._node_column, self._job_column = header.find(NODE), header.find(LABELS["job"])
        guesses = (gpu_column.column.described(gpu_column.name) for gpu_column in columns if gpu_column.column.guess)
        self._guesses = ", ".join({normalize_name(guess): guess for guess in guesses}.values())

    def read_cells(self, cells: list[str], line: str) -> Sequence[Row]:
        node = (self._node_column is not None and read_label(cells[self._node_column])) or self._file.node
        job = self._job_column is not None and read_label(cells[self._job_column])
        time, has_errors, rows = self._time(cells), mentions_gpu_error(line), []
        for (run, gpu), columns in self._gpus.items():
            row = Row(time or 0.0, run or node, gpu, {}, {})
            for column in columns:
                column.read_into(row.values, cells)
            if has_errors:
                read_gpu_errors(
                    ((value_column.field.metric, cells[value_column.place]) for value_column in columns),
                    row.labels,
                    row.values,
                )
            # An export also has rows for other things that were logged, in which a GPU's cells are empty.
            if row.values or row.labels:
                row.labels.update({"job": job} if job else {})
                rows.append(row)
        if rows and self._guesses:
            self._file.note(f"is read with each GPU's {self._guesses}. --map changes that.")
        if rows and time is None:
            times = {name: self._file.clock.next(name, None) for name in {row.node for row in rows}}
            return [row._replace(time=times[row.node]) for row in rows]
        return rows
