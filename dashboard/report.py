"""Health, cost and alerts for a period, each figure beside that of the period before."""

import math
from collections.abc import Iterator

from pydantic import Field

from gpuvigil.dashboard.costs import Cost, Grouping, costs, total_cost
from gpuvigil.dashboard.database import mean
from gpuvigil.dashboard.rows import USES
from gpuvigil.dashboard.store import HOUR_S, Store
from gpuvigil.schemas.base import Record, Time, utc

_Key = tuple[str, str, str]  # section, name and measure
_GROUPS: dict[str, Grouping] = {"user": "owner", "job": "job", "model": "model"}


class Figure(Record):
    cluster: str
    start: Time
    end: Time
    section: str = Field(description="`health`, `cost`, `user`, `job`, `model` or `alerts`.")
    name: str = Field(description="The user, job, model or kind. Empty for totals, and for GPUs that had none.")
    measure: str
    value: float | None
    previous: float | None = Field(description="The value for the period of the same length before.")

    def encode(self) -> bytes:
        return self.model_dump_json().encode()


def report(store: Store, cluster: str | None, start: float, end: float) -> list[Figure]:
    """The period is rounded to whole hours. With no cluster, it reports on each cluster."""
    end = math.ceil(end / HOUR_S) * HOUR_S
    start = min(math.ceil(start / HOUR_S) * HOUR_S, end - HOUR_S)
    names = [
        row["cluster"] for row in store.db.rows("SELECT cluster FROM hours UNION SELECT cluster FROM alerts ORDER BY 1")
    ]
    figures = []
    for name in (each for each in names if cluster in (None, each)):
        now, before = (dict(_measure(store, name, *period)) for period in ((start, end), (2 * start - end, start)))
        sections = [*dict.fromkeys(key[0] for key in now | before)]
        for key in sorted(now | before, key=lambda key: sections.index(key[0])):
            values = {"value": _rounded(now.get(key, 0)), "previous": _rounded(before.get(key, 0))}
            named = dict(zip(("section", "name", "measure"), key, strict=True))
            figures.append(
                Figure.model_validate({"cluster": name, "start": utc(start), "end": utc(end)} | named | values)
            )
    return figures


def _measure(store: Store, cluster: str, start: float, end: float) -> Iterator[tuple[_Key, float | None]]:
    within = {"cluster": cluster, "start": start, "stop": end}
    fleet = store.db.row(
        f"""SELECT count(DISTINCT (node, gpu)) AS gpus, {mean("utilization_pct")} AS utilization_pct,
        {mean("temperature_c")} AS temperature_c
        FROM hours WHERE cluster = $cluster AND time >= $start AND time < $stop""",
        **within,
    )
    begun = "FROM alerts WHERE cluster = $cluster AND started_at >= $start AND started_at < $stop"
    faulty = store.db.row(
        f"""SELECT count(DISTINCT place) AS gpus_with_a_fault FROM (SELECT unnest(subjects) AS place {begun}
        AND category = 'hardware' AND kind != 'failure_risk' AND resolution IS DISTINCT FROM 'false_alarm')
        WHERE NOT starts_with(place, '/')""",
        **within,
    )
    yield from ((("health", "", measure), value) for measure, value in (fleet | faulty).items())
    kinds = store.db.rows(
        f"""SELECT kind, count() AS fired, count() FILTER (resolution = 'false_alarm') AS marked_false {begun}
        AND resolution IS DISTINCT FROM 'merged' GROUP BY kind ORDER BY fired DESC, kind""",
        **within,
    )
    yield from (
        (("alerts", "", measure), sum(each[measure] for each in kinds)) for measure in ("fired", "marked_false")
    )
    yield from (
        (("alerts", each["kind"], measure), each[measure]) for each in kinds for measure in ("fired", "marked_false")
    )
    yield from _of_cost("cost", total_cost(store, cluster, start, end))
    for section, by in _GROUPS.items():
        for cost in costs(store, cluster, start, end, by):
            yield from _of_cost(section, cost)


def _of_cost(section: str, cost: Cost) -> Iterator[tuple[_Key, float | None]]:
    plain, name = cost.plain(), cost.name or ""
    for measure in ("gpu_hours", "energy_kwh", "money"):
        for use in ("total", *USES):
            yield (
                (section, name, measure if use == "total" else f"{measure}_{use}"),
                plain[measure] and plain[measure][use],
            )
    yield (section, name, "gpu_hours_unpriced"), cost.unpriced_gpu_hours


def _rounded(value: float | None) -> float | None:
    return value and round(value, 4)
