"""What dcgm-exporter serves, saved once or again and again."""

import re
from collections.abc import Sequence
from typing import Self

from gpuvigil.collectors.dcgm.exposition import read_sample
from gpuvigil.collectors.dcgm.series import SeriesReader
from gpuvigil.collectors.recordings.cells import BadLineError
from gpuvigil.collectors.recordings.clock import Rounds
from gpuvigil.collectors.recordings.section import File, Section
from gpuvigil.collectors.recordings.times import in_range
from gpuvigil.collectors.rows import Row

REFRESH_S = 30.0

_COMMENT = re.compile(r"# ?(HELP|TYPE|UNIT|EOF)\b", re.I)
_OPENING = re.compile(rf"{_COMMENT.pattern}|DCGM_\w+\s*\{{", re.I)


class Scrapes(Section):
    @classmethod
    def opened_by(cls, line: str, file: File) -> Self | None:
        return cls(file) if _OPENING.match(line) else None

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._series = SeriesReader(file.node)
        self._rounds = Rounds(file.clock, REFRESH_S)

    def read(self, line: str) -> Sequence[Row]:
        if _COMMENT.match(line):
            return ()
        if not (sample := read_sample(line)):
            raise BadLineError("it is no metric with a value")
        row = self._series.row(in_range(sample.time or 0), sample.name, sample.labels, sample.value)
        if not row:
            return ()
        if sample.time:
            return (row,)
        # Labels such as the Xid's change from one scrape to the next, so they cannot tell a repeat.
        series = (row.gpu, row.labels.get("job"), *(pair for pair in sample.labels if pair[0].upper() == "GPU_I_ID"))
        return (row._replace(time=self._rounds.time_of(row.node, (sample.name, *row.values, *series))),)
