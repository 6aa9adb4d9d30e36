"""Finds a site's own metrics among an exporter's series, and the node and GPU that each belongs to."""

import math
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache

from gpuvigil.collectors.dcgm.labels import gpu_label, host_names, normalized
from gpuvigil.collectors.prometheus.exposition import Labels, read_labels
from gpuvigil.collectors.rows import SiteSample
from gpuvigil.schemas.metrics import is_blank_marker
from gpuvigil.schemas.site_metrics import SiteMetric


class SiteSeriesReader:
    """Series are looked up by their names in upper case, as DCGM's are."""

    def __init__(self, metrics: Mapping[str, SiteMetric], default_node: str) -> None:
        self._default_node = default_node
        self.names: list[str] = []  # as the config spells them
        # By series: each metric that it feeds, and the labels that it must have for that.
        self._wanted: dict[str, list[tuple[str, Mapping[str, str]]]] = {}
        # By host name or address: the nodes whose DCGM series carry it. The empty name stands for the whole source.
        self._nodes: dict[str, set[str]] = defaultdict(set)
        for name, metric in metrics.items():
            series, _, labels = (metric.series or name).partition("{")
            self.names.append(series)
            self._wanted.setdefault(series.upper(), []).append((name, normalized(read_labels(labels))))

    def wants(self, name: str) -> bool:
        return name in self._wanted

    def note_gpu_series(self, node: str, labels: Labels) -> None:
        """DCGM's series often have both a host name and an address, where another exporter's have only the address."""
        if self._wanted:
            for host in ("", *_hosts(labels)):
                self._nodes[host].add(node)

    def can_place(self, labels: Labels) -> bool:
        """A series that names no host belongs to the node of the source's DCGM series, so it has to wait for one."""
        return bool(self._nodes or _hosts(labels))

    def samples(self, time: float, name: str, labels: Labels, value: float | None) -> list[SiteSample]:
        if not self.wants(name):
            return []
        if value is not None and (not math.isfinite(value) or (name.startswith("DCGM_") and is_blank_marker(value))):
            value = None
        named, host = normalized(labels), next(iter(_hosts(labels)), "")
        nodes = self._nodes.get(host, ())
        node = next(iter(nodes)) if len(nodes) == 1 else host or self._default_node
        return [
            SiteSample(time, node, gpu_label(named), metric, value)
            for metric, required in self._wanted[name]
            if required.items() <= named.items()
        ]


@lru_cache(maxsize=1 << 15)
def _hosts(labels: Labels) -> list[str]:
    return host_names(normalized(labels))
