"""Compares a GPU with its job's ranks on other nodes, which the node stage cannot see.

This finds a whole node that has left its job, and a rank that has a node to itself. It keeps no past, so it takes only
the readings in which ranks may differ by a limited amount.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean, median_high, median_low

import numpy as np

from gpuvigil.models.features.baselines.ranks import LOAD_ERROR, MOST_PER_WINDOW
from gpuvigil.models.features.gpu_groups import GpuGroup
from gpuvigil.models.features.peers import Fleet, Peers
from gpuvigil.models.features.readings import ACROSS_NODES, Reading
from gpuvigil.models.features.rolling import feature_of
from gpuvigil.models.features.signals import EXPECTED, NOTABLE, OBSERVED, SIGNAL
from gpuvigil.schemas.summaries import Summary

Ranks = list[tuple[Summary, list[int]]]  # for each node, the places of the team's GPUs


def with_other_nodes(
    summaries: Sequence[Summary], groups: Mapping[str, list[GpuGroup]], fleet: Fleet
) -> Sequence[Summary]:
    """The summaries, with each signal replaced where the other nodes show a greater departure."""
    teams: dict[Peers, Ranks] = defaultdict(list)
    for summary in summaries:
        for group in groups.get(summary.node, ()):
            if group.job and (team := fleet.team(group)):
                places = [place for place, gpu in enumerate(summary.gpus) if gpu.index in group.compared]
                teams[team].append((summary, places))
    changed: dict[str, Summary] = {}
    for ranks in teams.values():
        for reading in ACROSS_NODES:
            for summary, place, values in _departures(reading, ranks):
                changed[summary.node] = _with_values(changed.get(summary.node, summary), place, reading.name, values)
    return [changed.get(summary.node, summary) for summary in summaries]


def _departures(reading: Reading, ranks: Ranks) -> Iterator[tuple[Summary, int, dict[str, float]]]:
    nodes = [(summary, own) for summary, places in ranks if (own := _levels(reading, summary, places))]
    if len(nodes) < 2:
        return
    # Of two nodes, the one that reads on the harmless side is taken to be right.
    side, allowed, middle = (
        (-1, reading.noise.below, median_high) if reading.noise.below < np.inf else (1, reading.noise.above, median_low)
    )
    means = [fmean(own.values()) for _, own in nodes]
    typical = middle(means)
    least = float(np.hypot(reading.noise.floor, reading.noise.share * typical))
    scatter = max(least, 1.4826 * median_low(abs(mean - typical) for mean in means))
    watts = median_high(feature_of(summary, "power_w.mean", next(iter(own))) or 0 for summary, own in nodes)
    for summary, own in nodes:
        for place, level in own.items():
            if (beyond := side * (level - typical) - allowed * least) >= NOTABLE * scatter:
                unlike = abs(1 - (feature_of(summary, "power_w.mean", place) or watts) / watts) if watts else 0
                by_load = LOAD_ERROR * typical * unlike * (not reading.noise.is_physical)
                size = side * min(beyond / float(np.hypot(scatter, by_load)), MOST_PER_WINDOW)
                observed = feature_of(summary, f"{reading.metric}.mean", place) or 0
                expected = observed - level + typical
                yield (
                    summary,
                    place,
                    {SIGNAL: size, OBSERVED: observed / reading.unit.size, EXPECTED: expected / reading.unit.size},
                )


def _levels(reading: Reading, summary: Summary, places: list[int]) -> dict[int, float]:
    """By place."""
    values = summary.features.get(f"{reading.metric}.mean")
    bases = summary.features.get(f"{reading.noise.gap_to}.mean") if reading.noise.gap_to else [0.0] * len(summary.gpus)
    if not (values and bases):
        return {}
    return {at: value - base for at in places if (value := values[at]) is not None and (base := bases[at]) is not None}


def _with_values(summary: Summary, place: int, name: str, values: dict[str, float]) -> Summary:
    if abs(feature_of(summary, SIGNAL + name, place) or 0) >= abs(values[SIGNAL]):
        return summary
    features = dict(summary.features)
    for prefix, value in values.items():
        features[prefix + name] = column = list(features.get(prefix + name) or [None] * len(summary.gpus))
        column[place] = value
    return summary.model_copy(update={"features": features})
