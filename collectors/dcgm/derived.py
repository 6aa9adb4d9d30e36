"""Metrics that DCGM spreads over several fields, or gives in a code of its own."""

from collections.abc import Mapping

# Values that are not metrics, but from which one is derived.
RETIRED_SBE, RETIRED_DBE, PAGES_PENDING = "retired_sbe", "retired_dbe", "pages_pending"
FABRIC_STATUS, FABRIC_HEALTH = "fabric_status", "fabric_health"
CRC_FLIT, CRC_DATA, CRC_HOPPER, CRC_BLACKWELL = "crc_flit", "crc_data", "crc_hopper", "crc_blackwell"
REPLAYS, REPLAYS_HOPPER = "replays", "replays_hopper"
RECOVERIES, RECOVERIES_HOPPER, RECOVERIES_BLACKWELL = "recoveries", "recoveries_hopper", "recoveries_blackwell"

# The values of a group are summed. Each group is one GPU generation's way to count the same thing, and a GPU may
# give 0 or the same count for another's, so the largest sum is taken.
_COUNTS = {
    "retired_pages": ((RETIRED_SBE, RETIRED_DBE),),
    "nvlink_crc_errors_total": ((CRC_FLIT, CRC_DATA), (CRC_HOPPER,), (CRC_BLACKWELL,)),
    "nvlink_replays_total": ((REPLAYS,), (REPLAYS_HOPPER,)),
    "nvlink_recoveries_total": ((RECOVERIES,), (RECOVERIES_HOPPER,), (RECOVERIES_BLACKWELL,)),
}
# Whether each code means that the fabric is ready. The other codes mean that there is none, or that DCGM cannot tell.
_FABRIC_CODES: dict[str, dict[float, bool]] = {
    FABRIC_STATUS: {1: False, 2: False, 3: True, 4: False},  # not started, in progress, success, failure
    FABRIC_HEALTH: {1: True, 2: False, 3: True},  # healthy, unhealthy, limited capacity
}

# The metric that each of these values goes into.
DERIVED_METRIC = {
    **{name: metric for metric, groups in _COUNTS.items() for group in groups for name in group},
    **dict.fromkeys(_FABRIC_CODES, "fabric_ready"),
    PAGES_PENDING: "retirement_pending",
}


def derived_metrics(values: Mapping[str, float]) -> dict[str, float]:
    derived: dict[str, float] = {}
    if DERIVED_METRIC.keys().isdisjoint(values):
        return derived
    for metric, groups in _COUNTS.items():
        found = ([values[name] for name in group if values.get(name, -1) >= 0] for group in groups)
        if sums := [sum(counts) for counts in found if counts]:
            derived[metric] = max(sums)
    if ready := [codes[values[name]] for name, codes in _FABRIC_CODES.items() if values.get(name) in codes]:
        derived["fabric_ready"] = float(all(ready))
    if PAGES_PENDING in values:
        derived["retirement_pending"] = min(values[PAGES_PENDING], 1)
    return derived
