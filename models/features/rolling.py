"""The features that a window's summary carries."""

from collections.abc import Iterable

from gpuvigil.models.core.arrays import Floats, only
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.features.readings import ACROSS_NODES
from gpuvigil.schemas.summaries import Summary

# 1 for a GPU that a node detector suspects. The name is part of the summaries' format.
IS_SUSPECT = "spoken_for"

_MEANS = (
    "utilization_pct",
    "memory_utilization_pct",
    "memory_used_bytes",
    "temperature_c",
    "power_w",
    "sm_clock_mhz",
    "fan_pct",
    *(each.metric for each in ACROSS_NODES),
)
_SPREADS = ("utilization_pct", "temperature_c", "power_w", "sm_clock_mhz")
_SLOPES = ("memory_used_bytes", "temperature_c", "power_w")
_RATES = ("ecc_corrected_total",)
_LATEST = (
    "memory_total_bytes",
    "power_limit_w",
    "remapped_rows_uncorrected_total",
    "pcie_link_generation",
    "pcie_link_width",
    "nvlink_links_up",
)
# These are for a GPU's record. They are zero on most, and are then left out.
_WEAR = (
    "ecc_corrected_lifetime_total",
    "ecc_uncorrected_lifetime_total",
    "remapped_rows_corrected_total",
    "retired_pages",
)


def rolling_features(window: Window, baselines: Baselines, site_metrics: Iterable[str]) -> dict[str, Floats]:
    """Slopes and rates are per second."""
    return {
        **{f"{metric}.mean": window.mean[metric] for metric in (*_MEANS, *site_metrics)},
        **{f"{metric}.spread": window.spread[metric] for metric in _SPREADS},
        **{f"{metric}.slope": window.slope[metric] for metric in _SLOPES},
        **{f"{metric}.rate": window.growth[metric] / window.elapsed for metric in _RATES},
        **{f"{metric}.latest": window.latest[metric] for metric in _LATEST},
        **{f"{metric}.latest": only(window.latest[metric] > 0, window.latest[metric]) for metric in _WEAR},
        "sm_clock_mhz.busy": baselines.clock.actual,
        "power_w.busy": baselines.clock.draw,
        "temperature_c.expected": baselines.thermal.temperature,
        "sm_clock_mhz.expected": baselines.clock.expected,
    }


def feature_of(summary: Summary, name: str, place: int) -> float | None:
    return values[place] if (values := summary.features.get(name)) else None
