"""Adds a site's own metrics to the records of its GPUs.

They often come from another exporter or file, sampled at other times. If such a sample made a record of its own, that
record would lack the GPU's other metrics. So the latest value is kept, and added to the node's next records.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Mapping

from gpuvigil.collectors.assemble import MAX_TICK_S, assemble
from gpuvigil.collectors.record_builder import RecordBuilder
from gpuvigil.collectors.rows import Item, Parsed, SiteSample
from gpuvigil.schemas.site_metrics import SiteMetric
from gpuvigil.schemas.telemetry import Gpu, Telemetry

# Twice Prometheus's default scrape interval.
STALE_AFTER_S = 120.0
# A record's time is rounded to the microsecond.
_ROUNDING_S = 1e-3


class SiteValues:
    """The latest sample of each series. Threads may share it, since it only sets and gets single keys."""

    def __init__(self, metrics: Mapping[str, SiteMetric]) -> None:
        self.metrics = metrics
        self._latest: dict[tuple[str, str, int | str | None], SiteSample] = {}

    def update(self, sample: SiteSample) -> None:
        self._latest[sample.node, sample.metric, sample.gpu] = sample

    def add_to(self, record: Telemetry) -> Telemetry:
        if not self._latest:
            return record
        columns = {name: [self._value(record, name, gpu) for gpu in record.gpus] for name in self.metrics}
        found = {name: column for name, column in columns.items() if any(value is not None for value in column)}
        return record.model_copy(update={"metrics": found | record.metrics})

    def _value(self, record: Telemetry, name: str, gpu: Gpu) -> float | None:
        now, metric = record.time.timestamp(), self.metrics[name]
        for identity in (gpu.index, gpu.uuid or "", gpu.pci or "", None):
            sample = self._latest.get((record.node, name, identity))
            if sample and -MAX_TICK_S <= now - sample.time <= STALE_AFTER_S:
                return sample.value if sample.value is not None and metric.low <= sample.value <= metric.high else None
        return None


def assemble_with_site_values(
    items: Iterable[Parsed], builder: RecordBuilder, values: SiteValues
) -> Iterator[Telemetry]:
    """Like `assemble`. Each record gets the latest site values that are no newer than itself."""
    # `assemble` reads ahead of the record that it yields, so samples wait here until their time has come.
    waiting: deque[SiteSample] = deque()

    def apply_until(time: float) -> None:
        while waiting and waiting[0].time <= time:
            values.update(waiting.popleft())

    def other_items() -> Iterator[Item]:
        for item in items:
            if isinstance(item, SiteSample):
                waiting.append(item)
                # Bounds the queue during a long gap in the GPUs' data.
                apply_until(item.time - 10 * STALE_AFTER_S)
            else:
                yield item

    for record in assemble(other_items(), builder):
        if waiting:
            apply_until(record.time.timestamp() + _ROUNDING_S)
        yield values.add_to(record)
