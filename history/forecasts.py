"""Keeps each GPU's latest forecast of a hard fault."""

from datetime import datetime, timedelta

from gpuvigil.schemas.alerts import gpu_key, key_of
from gpuvigil.schemas.health import Forecast, Ranking
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.telemetry import Gpu

# Every GPU's forecast is renewed each hour.
OUTDATED = timedelta(hours=3)


class Forecasts:
    """One cluster's latest forecasts. Each ranking brings those of the riskiest GPUs, and all arrive hourly."""

    def __init__(self) -> None:
        self._by_gpu: dict[str, tuple[datetime, Forecast]] = {}

    def take(self, ranking: Ranking) -> None:
        """Rankings come in the order of their times."""
        ranked = (
            Forecast(subject=risk.subject, probability=risk.probability, reasons=risk.reasons)
            for risk in ranking.gpus
            if risk.probability is not None
        )
        kept = {gpu: known for gpu, known in self._by_gpu.items() if ranking.time - known[0] < OUTDATED}
        for each in (*ranked, *(ranking.forecasts.gpus if ranking.forecasts else ())):
            kept[key_of(each.subject)] = ranking.time, each
        self._by_gpu = kept

    def of(self, summary: Summary, gpu: Gpu) -> Forecast | None:
        """The GPU's forecast, or None if it is outdated."""
        known = self._by_gpu.get(gpu_key(summary.node, gpu.uuid, gpu.index))
        return known[1] if known and summary.time - known[0] < OUTDATED else None
