"""dcgm-exporter refreshes every 30 s by default. Scraped faster, it serves the same values again."""

from gpuvigil.schemas.metrics import METRICS
from gpuvigil.schemas.telemetry import Readings, Telemetry

# A repeat is still passed on after this long, so that an idle or frozen node keeps reporting.
REPEAT_INTERVAL_S = 35.0


class RepeatedScrapeFilter:
    def __init__(self, repeat_interval_s: float = REPEAT_INTERVAL_S) -> None:
        self._repeat_interval_s = repeat_interval_s
        self._last: dict[str, Telemetry] = {}

    def is_new(self, record: Telemetry) -> bool:
        last = self._last.get(record.node)
        is_repeat = last and (_built_in(record), record.gpus) == (_built_in(last), last.gpus) and not record.events
        if last and is_repeat and (record.time - last.time).total_seconds() < self._repeat_interval_s:
            return False
        self._last[record.node] = record
        return True

    def forget(self, node: str) -> None:
        self._last.pop(node, None)


def _built_in(record: Telemetry) -> Readings:
    """A site's metric that changes faster than DCGM refreshes must not make DCGM's old values count as new samples."""
    return {name: values for name, values in record.metrics.items() if name in METRICS}
