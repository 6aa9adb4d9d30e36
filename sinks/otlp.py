"""Prometheus metrics, sent by OTLP over HTTP in its JSON form."""

import gzip
import json
import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from pydantic import SecretStr

from gpuvigil.net.http import Http, RefusedError, UnavailableError

log = logging.getLogger(__name__)

POINTS_PER_REQUEST = 4000
_CUMULATIVE = 2


class Otlp:
    def __init__(self, url: SecretStr, headers: Mapping[str, SecretStr]) -> None:
        self._http = Http("--otlp", url.get_secret_value())
        self._headers = {name: value.get_secret_value() for name, value in headers.items()} | {
            "Content-Encoding": "gzip"
        }
        self._started_at = str(time.time_ns())

    def export_regularly(self, collectors: Sequence[Collector], interval_s: float, stop: threading.Event) -> None:
        """A failed export is not retried, since the next one has newer values."""
        pause_s = interval_s
        while not stop.wait(pause_s):
            pause_s = interval_s
            try:
                for family in chain.from_iterable(collector.collect() for collector in collectors):
                    for request in self._requests(family):
                        self._http.request(
                            "POST", "/v1/metrics", gzip.compress(json.dumps(request).encode(), 1), self._headers
                        )
            except (RefusedError, UnavailableError) as error:
                pause_s = max(interval_s, getattr(error, "retry_after_s", 0))
                log.warning("Cannot send metrics by OTLP: %s.", error)

    def _requests(self, family: Metric) -> Iterator[object]:
        times = {"timeUnixNano": str(time.time_ns()), "startTimeUnixNano": self._started_at}
        for start in range(0, len(family.samples), POINTS_PER_REQUEST):
            samples = family.samples[start : start + POINTS_PER_REQUEST]
            points = {
                "dataPoints": [
                    {"attributes": _attributes(sample.labels), "asDouble": float(sample.value)} | times
                    for sample in samples
                ]
            }
            counts = {"aggregationTemporality": _CUMULATIVE, "isMonotonic": True}
            data = {"sum": points | counts} if family.type == "counter" else {"gauge": points}
            metric = {"name": samples[0].name, "description": family.documentation} | data
            scope = {"scope": {"name": "gpuvigil"}, "metrics": [metric]}
            resource = {"attributes": _attributes({"service.name": "gpuvigil"})}
            yield {"resourceMetrics": [{"resource": resource, "scopeMetrics": [scope]}]}


def _attributes(labels: Mapping[str, str]) -> list[object]:
    return [{"key": name, "value": {"stringValue": value}} for name, value in labels.items()]
