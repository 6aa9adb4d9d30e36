"""Each GPU's health, scores and key readings, and the predictor's track record, for Prometheus."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuvigil.dashboard.store import Store
from gpuvigil.schemas.health import Ranking

_LABELS = ("cluster", "node", "gpu", "model")
# By metric: its help text, its column, and the factor that converts it to a base unit.
_READINGS = {
    "utilization_ratio": ("Share of time in which a kernel ran.", "utilization_pct", 0.01),
    "memory_used_bytes": ("Memory allocated.", "memory_used_bytes", 1),
    "memory_capacity_bytes": ("Memory that can be allocated.", "memory_total_bytes", 1),
    "temperature_celsius": ("Core temperature.", "temperature_c", 1),
    "expected_temperature_celsius": ("The temperature expected at its power draw.", "expected_temperature_c", 1),
    "power_watts": ("Power drawn.", "power_w", 1),
    "clock_hertz": ("Core clock under load.", "clock_mhz", 1e6),
}
_SCORES = {
    "health": "The worst of its open alerts and unrepaired faults: 0 none, 1 info, 2 warning, 3 critical.",
    "stale": "1 if its node has not reported lately. Its readings are then left out.",
    "deviation_score": "Its largest load-adjusted signal. On healthy GPUs these have a spread of about 1.",
    "risk_score": "For the riskiest GPUs. A clean history is 1.",
    "failure_probability": "The forecast of a hard fault within 72 h.",
}
# By metric: its help text, and its field of the track record.
_TRACK_RECORD = {
    "scored_forecasts": ("Forecasts whose outcome is known.", "forecasts"),
    "scored_warnings": ("Warnings whose outcome is known.", "warnings"),
    "scored_faults": ("Hard faults that forecasts were scored on.", "faults"),
    "precision_ratio": ("Share of warnings that a hard fault followed in time.", "precision"),
    "precision_low_ratio": ("The lower 95 % confidence bound of the precision.", "precision_low"),
    "recall_ratio": ("Share of hard faults that had a warning.", "recall"),
    "base_rate_ratio": ("Share of all forecasts that a hard fault followed.", "base_rate"),
    "lift": ("Precision over the base rate.", "lift"),
    "alerting": ("1 if its record lets warnings raise alerts.", "alerting"),
}
_CALIBRATION = {
    "calibration_forecasts": ("Scored forecasts whose probability lay in this range.", "forecasts"),
    "calibration_predicted_ratio": ("Their mean probability.", "predicted"),
    "calibration_observed_ratio": ("The share of them that a hard fault followed.", "observed"),
}


class FleetMetrics(Collector):
    def __init__(self, store: Store, cluster: str | None = None, *, per_gpu: bool = True) -> None:
        self._store, self._cluster, self._per_gpu = store, cluster, per_gpu

    def collect(self) -> Iterator[Metric]:
        present = self._store.present
        meanings = _SCORES | {name: meaning for name, (meaning, _, _) in _READINGS.items()}
        gauges = {
            name: GaugeMetricFamily(f"gpuvigil_gpu_{name}", text, labels=_LABELS) for name, text in meanings.items()
        }
        alerts = GaugeMetricFamily(
            "gpuvigil_open_alerts", "Open alerts that are not suppressed.", labels=["cluster", "kind", "severity"]
        )
        clusters = [self._cluster] if self._cluster else self._store.clusters()
        for cluster in clusters:
            ranking = present.rankings.get(cluster)
            risks = (
                {(each.subject.node, each.subject.gpu, each.subject.uuid): each.score for each in ranking.gpus}
                if ranking
                else {}
            )
            for now in present.gpus_of(cluster) if self._per_gpu else ():
                node, index = now.summary.node, now.gpu.index
                values = {
                    "health": now.health,
                    "stale": now.is_stale,
                    "risk_score": risks.get((node, index, now.gpu.uuid)),
                }
                if not now.is_stale:
                    readings = now.readings
                    values["deviation_score"] = now.deviation
                    values["failure_probability"] = now.forecast.probability if now.forecast else None
                    values |= {name: _scaled(readings[key], scale) for name, (_, key, scale) in _READINGS.items()}
                for name, known in values.items():
                    if known is not None:
                        gauges[name].add_metric([cluster, node, str(index), now.gpu.model or ""], known)
            counts = Counter(
                (each.kind, each.severity.value) for each in present.alerts_of(cluster) if not each.suppressed
            )
            for labels, count in counts.items():
                alerts.add_metric([cluster, *labels], count)
        rankings = [present.rankings[each] for each in clusters if each in present.rankings]
        yield from (*gauges.values(), alerts, *_predictor_metrics(rankings))


def _predictor_metrics(rankings: Sequence[Ranking]) -> Iterator[Metric]:
    records = {each.cluster: each.track_record for each in rankings if each.track_record}
    for name, (text, field) in _TRACK_RECORD.items():
        gauge = GaugeMetricFamily(f"gpuvigil_predictor_{name}", text, labels=["cluster"])
        for cluster, record in records.items():
            if (value := getattr(record, field)) is not None:
                gauge.add_metric([cluster], value)
        yield gauge
    for name, (text, field) in _CALIBRATION.items():
        gauge = GaugeMetricFamily(f"gpuvigil_predictor_{name}", text, labels=["cluster", "low", "high"])
        for cluster, record in records.items():
            for each in record.calibration:
                gauge.add_metric([cluster, f"{each.low:g}", f"{each.high:g}"], getattr(each, field))
        yield gauge


def _scaled(value: float | None, scale: float) -> float | None:
    return value and value * scale
