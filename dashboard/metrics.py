"""Each GPU's health, scores and key readings, and the predictor's track record, for Prometheus."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuvigil.history.readings import BUILT_IN
from gpuvigil.history.store import Store
from gpuvigil.schemas.alerts import gpu_key, key_of
from gpuvigil.schemas.health import Ranking
from gpuvigil.schemas.metrics import METRICS, Aggregate

_LABELS = ("cluster", "node", "gpu", "model")
# By exported name: its help text, and its column of the history.
_READINGS = {
    **{
        name: (f"{METRICS[reading.metric].meaning}{' under load' * (reading.aggregate is Aggregate.BUSY)}.", column)
        for column, reading in BUILT_IN.items()
        if (name := METRICS[reading.metric].exported_as) and reading.aggregate is METRICS[reading.metric].history
    },
    "expected_temperature_celsius": ("The temperature expected at its power draw.", "expected_temperature_c"),
}
_SCORES = {
    "health": "The worst of its open alerts and unrepaired faults: 0 none, 1 info, 2 warning, 3 critical.",
    "stale": "1 if its node has not reported lately. Its readings are then left out.",
    "deviation_score": "Its largest load-adjusted signal. On healthy GPUs these have a spread of about 1.",
    "anomaly_score": "How rare its readings are, on a logarithmic scale.",
    "anomaly_threshold": "An anomaly score that stays above this raises a ticket.",
    "risk_score": "For the riskiest GPUs, their failure probability over that of a GPU with a clean history.",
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
        meanings = _SCORES | {name: meaning for name, (meaning, _) in _READINGS.items()}
        gauges = {
            name: GaugeMetricFamily(f"gpuvigil_gpu_{name}", text, labels=_LABELS) for name, text in meanings.items()
        }
        alerts = GaugeMetricFamily(
            "gpuvigil_open_alerts", "Open alerts that are not suppressed.", labels=["cluster", "kind", "severity"]
        )
        shares = GaugeMetricFamily(
            "gpuvigil_gpu_anomaly_share_ratio", "A model's share of the anomaly score.", labels=[*_LABELS, "scorer"]
        )
        clusters = [self._cluster] if self._cluster else self._store.clusters()
        for cluster in clusters:
            ranking = present.rankings.get(cluster)
            risks = {key_of(risk.subject): risk.score for risk in ranking.gpus} if ranking else {}
            for now in present.gpus_of(cluster) if self._per_gpu else ():
                node, index = now.summary.node, now.gpu.index
                values = {
                    "health": now.health,
                    "stale": now.is_stale,
                    "risk_score": risks.get(gpu_key(node, now.gpu.uuid, index)),
                }
                if not now.is_stale:
                    readings = now.readings
                    values["deviation_score"] = now.deviation
                    values["failure_probability"] = now.forecast.probability if now.forecast else None
                    values |= {name: _in_base_unit(readings, column) for name, (_, column) in _READINGS.items()}
                labels = [cluster, node, str(index), now.gpu.model or ""]
                if now.score and not now.is_stale:
                    values |= {"anomaly_score": now.score.value, "anomaly_threshold": now.score.threshold}
                    for scorer, share in now.score.shares.items():
                        shares.add_metric([*labels, scorer], share)
                for name, known in values.items():
                    if known is not None:
                        gauges[name].add_metric(labels, known)
            counts = Counter(
                (alert.kind, alert.severity.value) for alert in present.alerts_of(cluster) if not alert.suppressed
            )
            for kind_and_severity, count in counts.items():
                alerts.add_metric([cluster, *kind_and_severity], count)
        rankings = [present.rankings[cluster] for cluster in clusters if cluster in present.rankings]
        yield from (*gauges.values(), shares, alerts, *_predictor_metrics(rankings))


def _predictor_metrics(rankings: Sequence[Ranking]) -> Iterator[Metric]:
    records = {ranking.cluster: ranking.track_record for ranking in rankings if ranking.track_record}
    for name, (text, field) in _TRACK_RECORD.items():
        gauge = GaugeMetricFamily(f"gpuvigil_predictor_{name}", text, labels=["cluster"])
        for cluster, record in records.items():
            if (value := getattr(record, field)) is not None:
                gauge.add_metric([cluster], value)
        yield gauge
    for name, (text, field) in _CALIBRATION.items():
        gauge = GaugeMetricFamily(f"gpuvigil_predictor_{name}", text, labels=["cluster", "low", "high"])
        for cluster, record in records.items():
            for calibration_bin in record.calibration:
                gauge.add_metric(
                    [cluster, f"{calibration_bin.low:g}", f"{calibration_bin.high:g}"], getattr(calibration_bin, field)
                )
        yield gauge


def _in_base_unit(readings: Mapping[str, float | None], column: str) -> float | None:
    value = readings[column]
    return value and value * BUILT_IN[column].unit.to_base
