"""A cluster's survival, as a whole and by model, slot and label."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuvigil.dashboard.database import Database
from gpuvigil.dashboard.rows import natural_sort_key
from gpuvigil.dashboard.survival.lives import Spell, lives_of
from gpuvigil.dashboard.survival.results import Factor, Survival, Unit
from gpuvigil.dashboard.survival.service import Service, read_service
from gpuvigil.schemas.base import utc

if TYPE_CHECKING:
    from gpuvigil.dashboard.survival.estimates import Estimator

MAX_LABELS, MAX_GROUPS, MAX_CURVES = 16, 50, 8
# A label with more values than this names single GPUs, and compares nothing.
MAX_VALUES = 2000
KEPT_S = 30.0


class SurvivalCache:
    """A large cluster takes seconds, so one is computed at a time, and its result is kept for a while."""

    def __init__(self, database: Database) -> None:
        self._database, self._lock = database, threading.Lock()
        self._results: dict[str, tuple[float, list[Survival]]] = {}

    def clear(self) -> None:
        self._results = {}

    def of(self, cluster: str) -> list[Survival]:
        with self._lock:
            results = self._results
            expires_at, survival = results.get(cluster, (0, []))
            if time.monotonic() > expires_at and (survival := survival_of(self._database, cluster)):
                results[cluster] = time.monotonic() + KEPT_S, survival
            return survival


def survival_of(database: Database, cluster: str) -> list[Survival]:
    """That of its GPUs, and that of its nodes if a log has any."""
    with database.transaction() as snapshot:
        services = read_service(snapshot, cluster)
    by_unit: dict[Unit, list[Service]] = {"gpu": [], "node": []}
    for each in services:
        by_unit["node" if each.is_of_a_node else "gpu"].append(each)
    found = (_survival(cluster, unit, *lives_of(own)) for unit, own in by_unit.items())
    return [each for each in found if each]


def _survival(cluster: str, unit: Unit, spells: Sequence[Spell], in_service: Sequence[str | None]) -> Survival | None:
    if not spells:
        return None
    from gpuvigil.dashboard.survival.estimates import Estimator

    estimator, everything, factors = Estimator(spells), range(len(spells)), _factors(spells)
    models, by_model = Counter(in_service), factors.get("model", {})
    stocked = [name for name, _ in models.most_common(MAX_GROUPS) if name in by_model] if len(models) > 1 else []
    return Survival(
        cluster=cluster,
        unit=unit,
        time=utc(max(each.end for each in spells)),
        sources=sorted({"history" if each.service.logged_at is None else "repair_log" for each in spells}),
        all=estimator.group("all", everything).model_copy(update={"curve": estimator.curve(everything), "ratio": None}),
        factors=[_factor(estimator, name, members) for name, members in factors.items()],
        spares=[
            estimator.spares(None, everything, len(in_service)),
            *(estimator.spares(name, by_model[name], models[name]) for name in stocked if name),
        ],
    )


def _factors(spells: Sequence[Spell]) -> dict[str, dict[str, list[int]]]:
    """For each factor that tells any apart, the places of the spells that have each of its values."""
    members: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    built_in = ("model", "slot", "first year")
    for place, spell in enumerate(spells):
        values = zip(built_in, (spell.model, spell.service.place[1], str(spell.first_year)), strict=True)
        for name, value in (spell.service.labels | {name: value for name, value in values if value}).items():
            members[name][value].append(place)
    useful = [
        name
        for name, values in members.items()
        if len(values) <= MAX_VALUES and max(map(len, values.values())) < len(spells)
    ]
    labels = sorted(set(useful) - set(built_in), key=lambda name: (len(members[name]), name))[:MAX_LABELS]
    return {name: members[name] for name in (*built_in, *sorted(labels)) if name in useful}


def _factor(estimator: "Estimator", name: str, members: dict[str, list[int]]) -> Factor:
    """A few groups come in the order of their names. Of many, those that surely fail the most come first."""
    groups = [estimator.group(value, members[value]) for value in sorted(members, key=natural_sort_key)]
    if len(groups) > MAX_CURVES:
        groups.sort(key=lambda group: -group.ratio.low if group.ratio else 0)
    drawn = [each.model_copy(update={"curve": estimator.curve(members[each.name])}) for each in groups[:MAX_CURVES]]
    return Factor(name=name, groups=[*drawn, *groups[MAX_CURVES:MAX_GROUPS]], more_groups=len(groups[MAX_GROUPS:]))
