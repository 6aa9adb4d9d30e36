"""GPU-hours, energy and money, from the hourly roll-ups."""

from collections import defaultdict
from dataclasses import asdict, dataclass, field
from typing import Literal

from gpuvigil.dashboard.rows import USES, Row
from gpuvigil.dashboard.store import HOUR_S, Store

JOULES_PER_KWH = 3.6e6

Grouping = Literal["owner", "job", "model", "NULL"]


def _by_use() -> dict[str, float]:
    return dict.fromkeys(("total", *USES), 0.0)


@dataclass
class Cost:
    name: str | None = None
    gpu_hours: dict[str, float] = field(default_factory=_by_use)
    energy_kwh: dict[str, float] = field(default_factory=_by_use)
    money: dict[str, float] = field(default_factory=_by_use)
    unpriced_gpu_hours: float = 0.0

    def plain(self) -> Row:
        is_unknown = self.unpriced_gpu_hours > 0 and not self.money["total"]
        return asdict(self) | ({"money": None} if is_unknown else {})


def costs(store: Store, cluster: str, start: float, end: float, by: Grouping, job: str | None = None) -> list[Cost]:
    """The cost of each group over the hours that begin in this period, with the most GPU-hours first."""
    rows = store.db.rows(
        f"""SELECT {by} AS name, model, use, sum(seconds) AS seconds, sum(energy_j) AS energy_j FROM hours
        WHERE cluster = $cluster AND time >= $start AND time < $stop AND ($job IS NULL OR job = $job) GROUP BY ALL""",
        cluster=cluster,
        start=start,
        stop=end,
        job=job,
    )
    prices = {model: store.settings.price_of(model) for model in {row["model"] for row in rows}}
    found: dict[str | None, Cost] = defaultdict(Cost)
    for row in rows:
        cost, hours, price = found[row["name"]], row["seconds"] / HOUR_S, prices[row["model"]]
        cost.name = row["name"]
        cost.unpriced_gpu_hours += hours * (price is None)
        for use in ("total", row["use"]):
            cost.gpu_hours[use] += hours
            cost.energy_kwh[use] += (row["energy_j"] or 0) / JOULES_PER_KWH
            cost.money[use] += hours * (price or 0)
    return sorted(found.values(), key=lambda cost: (-cost.gpu_hours["total"], cost.name or ""))


def total_cost(store: Store, cluster: str, start: float, end: float, job: str | None = None) -> Cost:
    return next(iter(costs(store, cluster, start, end, "NULL", job)), Cost())
