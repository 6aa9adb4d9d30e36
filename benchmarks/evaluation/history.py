"""A case's telemetry as arrays, for the baselines."""

from collections import defaultdict

import numpy as np

from gpuvigil.schemas.metrics import METRICS
from gpuvigil.schemas.telemetry import Telemetry

CHUNK = 1024


class NodeHistory:
    """Series are `(samples, gpus)`, with NaN for what is missing or out of range: the baselines get clean input."""

    def __init__(self) -> None:
        self._gpus = 0
        self._pending: list[Telemetry] = []
        self._chunks: dict[str, list[np.ndarray]] = defaultdict(list)
        self.xids: list[tuple[float, int | None, int]] = []

    def add(self, record: Telemetry) -> None:
        self._gpus = self._gpus or len(record.gpus)
        self._pending.append(record)
        self.xids += [(record.time.timestamp(), event.gpu, event.code) for event in record.events]
        if len(self._pending) == CHUNK:
            self._convert()

    def series(self) -> dict[str, np.ndarray]:
        self._convert()
        return {name: np.concatenate(chunks) for name, chunks in self._chunks.items()}

    def _convert(self) -> None:
        records, self._pending = self._pending, []
        if not records:
            return
        for name, (_, low, high, *_) in METRICS.items():
            values = self._table(records, [record.metrics.get(name) for record in records])
            values = np.where((values >= low) & (values <= high), values, np.nan)
            self._chunks[name].append(values.astype(np.float32) if high < 2**24 else values)
        jobs = self._table(
            records, [[hash(each.jobs[0]) % 2**20 if each.jobs else None for each in record.gpus] for record in records]
        )
        self._chunks["job"].append(jobs)
        ports = [record.ports[0].link_downed_total if record.ports else None for record in records]
        self._chunks["link_downed"].append(np.array(ports, dtype=float)[:, None])
        self._chunks["time"].append(np.array([record.time.timestamp() for record in records]))

    def _table(self, records: list[Telemetry], rows: list) -> np.ndarray:
        table = np.full((len(records), self._gpus), np.nan)
        whole = [place for place, row in enumerate(rows) if row and len(row) == self._gpus]
        if whole:
            table[whole] = np.array([rows[place] for place in whole], dtype=float)
        for place, row in enumerate(rows):
            if row and len(row) < self._gpus:
                table[place, [gpu.index for gpu in records[place].gpus]] = np.array(row, dtype=float)
        return table
