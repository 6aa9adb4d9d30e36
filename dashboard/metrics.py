"""Each GPU's health, scores and key readings, and the predictor's track record, for Prometheus."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import compress, groupby, repeat
from operator import attrgetter
from typing import NamedTuple

from msgspec import json
from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gpuvigil.history.present import LatestGpu
from gpuvigil.history.readings import BUILT_IN
from gpuvigil.history.scores import MODELS
from gpuvigil.history.store import Store
from gpuvigil.schemas.alerts import gpu_key, key_of
from gpuvigil.schemas.health import Ranking
from gpuvigil.schemas.metrics import METRICS, Aggregate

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
_SHARE = "anomaly_share_ratio"
_MEANINGS = {
    **_SCORES,
    **{name: meaning for name, (meaning, _) in _READINGS.items()},
    _SHARE: "A model's share of the anomaly score.",
}
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


class _Column(NamedTuple):
    name: str
    values: Sequence[float | None]  # one for each GPU
    labels: Mapping[str, str] = {}  # beside each GPU's own


class FleetMetrics(Collector):
    def __init__(self, store: Store, cluster: str | None = None, *, per_gpu: bool = True) -> None:
        self._store, self._cluster, self._per_gpu = store, cluster, per_gpu

    def collect(self) -> Iterator[Metric]:
        gpus = self._gpus()
        labels = [*map(_labels_of, gpus)]
        gauges = {name: GaugeMetricFamily(f"gpuvigil_gpu_{name}", text) for name, text in _MEANINGS.items()}
        for column in self._columns(gpus):
            gauge = gauges[column.name]
            for own, value in zip(labels, column.values, strict=True):
                if value is not None:
                    gauge.add_sample(gauge.name, {**own, **column.labels}, value)
        yield from (*gauges.values(), *self._of_clusters())

    def as_text(self) -> Iterator[bytes]:
        """What `generate_latest` would give, in parts. That is slow: it escapes a GPU's labels for each series."""
        gpus = self._gpus()
        labels = [_as_text(_labels_of(now)).encode() for now in gpus]
        for name, columns in groupby(self._columns(gpus), attrgetter("name")):
            metric = f"gpuvigil_gpu_{name}"
            yield f"# HELP {metric} {_MEANINGS[name]}\n# TYPE {metric} gauge\n".encode()
            yield from (_lines(metric, labels, column) for column in columns)
        yield generate_latest(_Given(self._of_clusters()))

    def _clusters(self) -> list[str]:
        return [self._cluster] if self._cluster else self._store.clusters()

    def _gpus(self) -> list[LatestGpu]:
        return [now for cluster in self._clusters() if self._per_gpu for now in self._store.present.gpus_of(cluster)]

    def _columns(self, gpus: Sequence[LatestGpu]) -> Iterator[_Column]:
        rankings = [*self._store.present.rankings.values()]
        risks = {(each.cluster, key_of(risk.subject)): risk.score for each in rankings for risk in each.gpus}
        keys = ((now.summary.cluster, gpu_key(now.summary.node, now.gpu.uuid, now.gpu.index)) for now in gpus)
        yield _Column("health", [float(now.health) for now in gpus])
        yield _Column("stale", [float(now.is_stale) for now in gpus])
        yield _Column("risk_score", [*map(risks.get, keys)])

        fresh = [None if now.is_stale else now for now in gpus]
        yield _Column("deviation_score", [now and now.deviation for now in fresh])
        yield _Column(
            "failure_probability", [now.forecast.probability if now and now.forecast else None for now in fresh]
        )
        for name, (_, column) in _READINGS.items():
            readings, to_base = (now and now.reading(column) for now in fresh), BUILT_IN[column].unit.to_base
            yield _Column(name, [reading and reading * to_base for reading in readings])

        scores = [now and now.score for now in fresh]
        yield _Column("anomaly_score", [score and score.value for score in scores])
        yield _Column("anomaly_threshold", [score and score.threshold for score in scores])
        shares = [score.shares if score else {} for score in scores]
        for model in MODELS:
            yield _Column(_SHARE, [own.get(model) for own in shares], {"scorer": model})

    def _of_clusters(self) -> list[Metric]:
        present, clusters = self._store.present, self._clusters()
        alerts = GaugeMetricFamily(
            "gpuvigil_open_alerts", "Open alerts that are not suppressed.", labels=["cluster", "kind", "severity"]
        )
        for cluster in clusters:
            counts = Counter(
                (alert.kind, alert.severity.value) for alert in present.alerts_of(cluster) if not alert.suppressed
            )
            for kind_and_severity, count in counts.items():
                alerts.add_metric([cluster, *kind_and_severity], count)
        return [alerts, *_predictor_metrics([present.rankings[each] for each in clusters if each in present.rankings])]


class _Given(Collector):
    def __init__(self, metrics: list[Metric]) -> None:
        self._metrics = metrics

    def collect(self) -> list[Metric]:
        return self._metrics


def _labels_of(now: LatestGpu) -> dict[str, str]:
    summary, gpu = now.summary, now.gpu
    return {"cluster": summary.cluster, "gpu": str(gpu.index), "model": gpu.model or "", "node": summary.node}


def _as_text(labels: Mapping[str, str]) -> str:
    return ",".join(map(_pair, labels.items()))


@lru_cache(maxsize=1024)
def _pair(label: tuple[str, str]) -> str:
    return f'{label[0]}="{label[1].translate(_ESCAPES)}"'


def _lines(metric: str, labels: Sequence[bytes], column: _Column) -> bytes:
    """msgspec writes numbers ten times as fast as Python does."""
    numbers = json.encode(column.values)[1:-1].split(b",")
    more = f",{_as_text(column.labels)}".rstrip(",")
    pieces = zip(repeat(f"{metric}{{".encode()), labels, repeat(f"{more}}} ".encode()), numbers, repeat(b"\n"))
    return b"".join(map(b"".join, compress(pieces, map(b"null".__ne__, numbers))))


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
