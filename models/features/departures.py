"""Computes the signals: how far each GPU departs from what its load, its past and its ranks lead one to expect."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, any_of, known, only, otherwise, ratios
from gpuvigil.models.core.gpu_state import SITE, Column, Columns, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines import Baselines, ranks, stuck, swings
from gpuvigil.models.features.baselines.job import WORKING_PCT
from gpuvigil.models.features.readings import Reading, all_readings
from gpuvigil.models.features.signals import EXPECTED, HARMLESS, NOTABLE, OBSERVED, SIGNAL, STUCK, SWING, all_signals

BEGAN_TOGETHER_S, SIMILAR_MEMORY = 120.0, 1.4
# A room's air moves a temperature by this much.
LEAST_EXCESS_C = 5.0

Stacked = Callable[[Sequence[str]], GpuState]  # gives the state of several owners at once


class _Departure(NamedTuple):
    name: str
    signal: Floats
    observed: Floats
    expected: Floats


class _Part:
    """The readings that one baseline takes, and the owners of their state."""

    def __init__(self, baseline: str, readings: Sequence[Reading], takes: Callable[[Reading], bool]) -> None:
        self.places = [place for place, reading in enumerate(readings) if takes(reading)]
        self.table = ranks.Table([readings[place] for place in self.places])
        self.owners = [f"{SITE * reading.is_site}{baseline}.{reading.metric}" for reading in self.table.readings]


class Departures:
    def __init__(self, site_metrics: Sequence[str] = ()) -> None:
        readings, self._signals = all_readings(site_metrics), all_signals(tuple(site_metrics))
        self._levels = _Part("ranks", readings, lambda each: True)
        self._swings = _Part("swings", readings, lambda reading: reading.noise.can_swing)
        self._stuck = _Part("stuck", readings, lambda reading: reading.noise.can_stick)
        parts = (self._levels, ranks.COLUMNS), (self._swings, swings.COLUMNS), (self._stuck, stuck.COLUMNS)
        self.columns: dict[str, Columns] = {owner: columns for part, columns in parts for owner in part.owners}
        self.columns["departures"] = {"is_odd": Column(0), "signals": Column(0)}

    def update(
        self, window: Window, baselines: Baselines, is_suspect: Mask, suspect_in: Mapping[str, Mask], stacked: Stacked
    ) -> dict[str, Floats]:
        """The features, of the GPUs that are under load and that no named detector suspects.

        A site's own detector speaks only for the metrics that it reads, and `suspect_in` has those.
        """
        is_loaded = baselines.power.loaded | (window.mean["utilization_pct"] >= WORKING_PCT)
        # A rank that waits for the others is busy too, but moves no memory.
        works = is_loaded & ~(window.mean["memory_utilization_pct"] == 0)
        state = stacked(["departures"])
        is_odd = is_suspect | (state["is_odd"][0] > 0)
        departures = (
            *_of_baselines(window, baselines),
            *self._of_readings(window, baselines, works, is_odd, stacked),
        )
        names, *parts = zip(*departures, strict=True)
        signals, observed, expected = (only(is_loaded & ~is_suspect, np.array(part)) for part in parts)

        state["is_odd"] = any_of(np.abs(signals) >= ranks.SOUND, 0)
        for at, name in enumerate(names if suspect_in else ()):
            signals[at] *= ~suspect_in.get(self._signals[name].metric, np.False_)
        # Most are zero on all of a node's GPUs, and are left out. The first says which GPUs are to be scored.
        signals = signals.round(1) + 0.0
        signals[0] = np.where(any_of(known(signals), 0), otherwise(signals[0], 0), np.nan)
        # All are sent when their number grows, since the models' scale depends on how many a GPU has.
        count = known(signals).sum(0)
        is_new, state["signals"] = any_of(count > state["signals"]), count
        signals[1:] = only((is_new | any_of(np.abs(signals[1:]) > 0))[..., None], signals[1:])
        features = {SIGNAL + names[at]: signals[at] for at in np.flatnonzero(any_of(known(signals), (1, 2)))}
        is_notable = np.abs(signals) >= NOTABLE
        for at in np.flatnonzero(any_of(is_notable, (1, 2))).tolist():
            features[OBSERVED + names[at]] = only(is_notable[at], observed[at])
            features[EXPECTED + names[at]] = only(is_notable[at], expected[at])
        return features

    def _of_readings(
        self, window: Window, baselines: Baselines, works: Mask, is_odd: Mask, stacked: Stacked
    ) -> Iterator[_Departure]:
        part, state = self._levels, stacked(self._levels.owners)
        state.reset(baselines.job.is_new)
        levels = ranks.update(window, part.table, works, _same_job(window, baselines), is_odd, state)
        for reading, signal, observed, expected in zip(part.table.readings, *levels[:3], strict=True):
            yield _Departure(reading.name, signal, observed / reading.unit.size, expected / reading.unit.size)

        part = self._swings
        found = swings.update(window, part.table, works, levels.ranks[part.places], stacked(part.owners))
        for reading, *values in zip(part.table.readings, *found, strict=True):
            yield _Departure(reading.name + SWING, *values)

        part = self._stuck
        still = stuck.update(
            window, part.table, works, levels.ranks[part.places], baselines.power, stacked(part.owners)
        )
        for reading, signal, missed in zip(part.table.readings, *still, strict=True):
            yield _Departure(reading.name + STUCK, signal, 0 * missed, missed)


def _of_baselines(window: Window, baselines: Baselines) -> Iterator[_Departure]:
    power, thermal, clock = baselines.power, baselines.thermal, baselines.clock
    temperature = window.mean["temperature_c"]
    # A GPU that is much cooler than it used to be has been repaired, and one that is cooler than its peers is healthy.
    heat = np.maximum(4 * thermal.excess / thermal.margin, -HARMLESS)
    heat = np.where(thermal.excess < LEAST_EXCESS_C, np.minimum(heat, HARMLESS), heat)
    yield _Departure("heat", heat, temperature, temperature - thermal.excess)
    # Between bursts, a temperature says little about the power of the moment.
    among_peers = only(power.steady & power.loaded, (temperature - thermal.like_peers) / 7)
    yield _Departure("heat_among_peers", np.maximum(among_peers, -HARMLESS), temperature, thermal.like_peers)
    # A clock that is faster than expected does no harm either.
    slower = clock.shortfall / np.hypot(0.035, 2 * clock.shortfall_error)
    yield _Departure("clock", only(power.steady, np.maximum(slower, -HARMLESS)), clock.actual, clock.expected)
    yield _Departure("wobble", 3 * power.recent_excess_swing, power.swing, power.peers_swing)


def _same_job(window: Window, baselines: Baselines) -> Mask:
    """With no job names, a GPU whose memory is like no other's is still a rank of those that began with it."""
    began_at, is_unnamed = baselines.job.began_at, ~baselines.job.is_named
    together = np.abs(began_at[:, None, :] - began_at[:, :, None]) <= BEGAN_TOGETHER_S
    similar = np.abs(np.log(ratios(window.mean["memory_used_bytes"]))) < np.log(SIMILAR_MEMORY)
    likely = window.same_model & together & similar & is_unnamed[:, None, :] & is_unnamed[:, :, None]
    return np.where(any_of(window.same_job)[..., None], window.same_job, likely)
