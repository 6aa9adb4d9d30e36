"""What dcgm-exporter serves, saved once or again and again."""

import re
from collections.abc import Sequence
from typing import Self

from gpuvigil.collectors.dcgm.series import SeriesReader
from gpuvigil.collectors.prometheus.exposition import Labels, Sample, read_sample
from gpuvigil.collectors.recordings.cells import BadLineError
from gpuvigil.collectors.recordings.clock import RoundTimer
from gpuvigil.collectors.recordings.section import File, Section
from gpuvigil.collectors.recordings.times import in_range
from gpuvigil.collectors.rows import Row, SiteSample

REFRESH_S = 30.0

_COMMENT = re.compile(r"# ?(HELP|TYPE|UNIT|EOF)\b", re.I)
_OPENING = re.compile(rf"{_COMMENT.pattern}|DCGM_\w+\s*\{{", re.I)


class Scrapes(Section):
    @classmethod
    def opened_by(cls, line: str, file: File) -> Self | None:
        if _OPENING.match(line):
            return cls(file)
        sample = read_sample(line) if file.options.site_metrics else None
        return section if sample and (section := cls(file))._series.site.wants(sample.name) else None

    def __init__(self, file: File) -> None:
        super().__init__(file)
        self._series = SeriesReader(file.node, file.options.site_metrics)
        self._rounds = RoundTimer(file.clock, REFRESH_S)
        self._unplaced: dict[tuple[str, Labels], Sample] = {}  # the site's series whose node is not known yet

    def read(self, line: str) -> Sequence[Row | SiteSample]:
        if _COMMENT.match(line):
            return ()
        if not (sample := read_sample(line)):
            raise BadLineError("it is no metric with a value")
        rows, site = self._rows(sample), self._series.site
        if site.wants(sample.name):
            self._unplaced[sample.name, sample.labels] = sample
        if not self._unplaced:
            return rows
        ready = [self._unplaced.pop(key) for key in list(self._unplaced) if site.can_place(key[1])]
        return [*rows, *(own for sample in ready for own in self._site_samples(sample))]

    def _site_samples(self, sample: Sample) -> list[SiteSample]:
        found = self._series.site.samples(in_range(sample.time or 0), sample.name, sample.labels, sample.value)
        if sample.time:
            return found
        return [each._replace(time=self._rounds.time_of(each.node, (each.metric, sample.labels))) for each in found]

    def _rows(self, sample: Sample) -> Sequence[Row]:
        row = self._series.row(in_range(sample.time or 0), sample.name, sample.labels, sample.value)
        if not row:
            return ()
        if sample.time:
            return (row,)
        # Labels such as the Xid's change between scrapes, so they are not used to detect a repeated series.
        series = (row.gpu, row.labels.get("job"), *(pair for pair in sample.labels if pair[0].upper() == "GPU_I_ID"))
        return (row._replace(time=self._rounds.time_of(row.node, (sample.name, *row.values, *series))),)
