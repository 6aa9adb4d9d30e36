"""A site's own per-GPU metrics, which it declares in the config file."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from gpuvigil.schemas.metrics import MEAN, METRICS, Metric, Noise, Shape

MAX_SITE_METRICS = 64

_NAME = re.compile(r"[a-z][a-z0-9_]{0,62}")
_SERIES = re.compile(r'[A-Za-z_:][\w:]*(\{(\s*\w+\s*=\s*"([^"\\]|\\.)*"\s*,?)*\})?', re.ASCII)


class SiteMetric(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    series: str | None = Field(None, min_length=1, description="The exporter's name for it, if that differs.")
    column: str | None = Field(None, min_length=1, description="Its CSV heading, if that differs.")
    low: float = Field(-1e18, description="A lower reading is a glitch, and is treated as missing.")
    high: float = Field(1e18, description="A higher reading is treated as missing too.")

    @field_validator("series")
    @classmethod
    def _name_and_labels(cls, series: str | None) -> str | None:
        if series and not _SERIES.fullmatch(series):
            raise ValueError('write the series as name, or as name{label="value"}')
        return series

    @model_validator(mode="after")
    def _in_order(self) -> Self:
        if self.low >= self.high:
            raise ValueError("low must be less than high")
        return self


def _check_names(metrics: dict[str, SiteMetric]) -> dict[str, SiteMetric]:
    for name in metrics:
        if name in METRICS:
            raise ValueError(f"{name} is built in, and needs no declaration")
        if not is_site_name(name):
            raise ValueError(f"{name[:63]} is no metric name: use lower-case letters, digits and underscores")
    return metrics


SiteMetrics = Annotated[dict[str, SiteMetric], Field(max_length=MAX_SITE_METRICS), AfterValidator(_check_names)]


class MetricSettings(BaseModel):
    """Collectors and workers both need these."""

    metrics: SiteMetrics = {}


def all_metrics(site: Mapping[str, SiteMetric]) -> dict[str, Metric]:
    return METRICS | {name: site_metric(name, each.low, each.high) for name, each in site.items()}


def site_metric(name: str, low: float = -math.inf, high: float = math.inf) -> Metric:
    """Its scale is unknown, so its noise is assumed to be a share of its level."""
    noise = Noise(f"site.{name}", f"site.{name}", 1e-9, 0.02, can_swing=True)
    return Metric(Shape.SERIES, low, high, name, name, history=MEAN, noise=noise)


def is_site_name(name: str) -> bool:
    return name not in METRICS and bool(_NAME.fullmatch(name))
