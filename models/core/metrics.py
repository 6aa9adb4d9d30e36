"""The metrics that the engine reads: the built-in ones, and a site's own."""

from collections.abc import Iterable, Mapping

from gpuvigil.schemas.metrics import Shape
from gpuvigil.schemas.site_metrics import SiteMetric, all_metrics


class Metrics:
    def __init__(self, site: Mapping[str, SiteMetric], sampled: Iterable[str] = ()) -> None:
        """`sampled` names metrics whose every sample is wanted, where otherwise only the latest would be kept."""
        self.site = tuple(site)
        self.all = all_metrics(site)
        wanted = set(sampled)
        self.series = tuple(name for name, metric in self.all.items() if metric.shape is Shape.SERIES or name in wanted)
