"""Logs of `nvidia-smi dmon`, with or without `-o DT`."""

import re
from collections.abc import Sequence
from datetime import datetime
from typing import Self

from gpuvigil.collectors.recordings.cells import BadLineError, read_index
from gpuvigil.collectors.recordings.clock import RoundTimer
from gpuvigil.collectors.recordings.section import File, Section
from gpuvigil.collectors.recordings.smi.fields import field_named
from gpuvigil.collectors.recordings.smi.gpu_errors import read_gpu_errors
from gpuvigil.collectors.rows import Row
from gpuvigil.schemas.units import DAY_S

INTERVAL_S = 1.0

_FIELDS = {
    "pwr": "power.draw",
    "temp": "temperature.gpu",
    "gtemp": "temperature.gpu",
    "mtemp": "temperature.memory",
    "sm": "utilization.gpu",
    "mem": "utilization.memory",
    "mclk": "clocks.mem",
    "pclk": "clocks.sm",
    "pviol": "clocks_event_reasons.sw_power_cap",
    "tviol": "clocks_event_reasons.sw_thermal_slowdown",
    "fb": "memory.used",
    "sbecc": "ecc_corrected_total",
    "dbecc": "ecc_uncorrected_total",
    "pci": "pcie_replays_total",
    "rxpci": "pcie.rx",
    "txpci": "pcie.tx",
    "smutil": "sm_active_pct",
    "smocc": "sm_occupancy_pct",
    "mmaact": "tensor_active_pct",
    "dram": "dram_active_pct",
}
_BETWEEN_CELLS = re.compile(r"[\s,;]+")


def _cells(line: str) -> list[str]:
    return _BETWEEN_CELLS.split(line.lower().strip("#,; \t"))


class Dmon(Section):
    @classmethod
    def opened_by(cls, line: str, file: File) -> Self | None:
        names = _cells(line) if line.startswith("#") else []
        # `nvidia-smi pmon` looks the same, but lists processes.
        is_header = "gpu" in names[:3] and "pid" not in names and not _FIELDS.keys().isdisjoint(names)
        return cls(file, names) if is_header and {*names[: names.index("gpu")]} <= {"date", "time"} else None

    def __init__(self, file: File, names: list[str]) -> None:
        super().__init__(file)
        self._names = names
        self._fields = [(place, field_named(_FIELDS[name])) for place, name in enumerate(names) if name in _FIELDS]
        self._rounds = RoundTimer(file.clock, INTERVAL_S)
        self._last: float | None = None

    def read(self, line: str) -> Sequence[Row]:
        cells = _cells(line)
        if cells == self._names or (line.startswith("#") and "idx" in cells[:3]):
            return ()
        if len(cells) != len(self._names):
            raise BadLineError(f"it has {len(cells)} columns, not {len(self._names)}")
        values: dict[str, float] = {}
        for place, field in self._fields:
            field.read_into(values, cells[place])
        labels: dict[str, str] = {}
        if "!" in line:
            read_gpu_errors(((field.metric, cells[place]) for place, field in self._fields), labels, values)
        place = self._names.index("gpu")
        gpu, node = read_index(cells[place]), self._file.node
        time = self._time(cells[:place]) if "time" in self._names[:place] else self._rounds.time_of(node, gpu)
        return (Row(time, node, gpu, labels, values),)

    def _time(self, cells: list[str]) -> float:
        clock = self._file.clock
        if len(cells) == 2:
            return clock.times.read(" ".join(cells))
        # With only the time of day, the day is the one that puts it nearest to the row before.
        day = datetime.fromtimestamp(self._last or clock.start, self._file.options.zone)
        time = clock.times.read(f"{day:%Y-%m-%d} {cells[0]}")
        self._last = time + DAY_S * round(((self._last or time) - time) / DAY_S)
        return self._last
