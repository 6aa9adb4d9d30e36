"""Costs as the pages list them and as a file to download, and the page of one user's."""

from io import StringIO

from gpuvigil.analysis.costs import MEASURES, Costs, Grouping
from gpuvigil.dashboard.pages.common import View
from gpuvigil.history.rows import Row
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.text import write_csv
from gpuvigil.schemas.units import DAY_S

USUAL_RANGE_S = 7 * DAY_S
LISTED = 10


def spending(view: View, books: Costs, *groupings: Grouping) -> Row:
    lists = {by: view.lists.of_query(by, books.by(by), books.order(by), LISTED) for by in groupings}
    return {"total": books.total(), "by": lists}


def user_page(view: View, user: str) -> Row:
    start, end = view.period(USUAL_RANGE_S)
    books = Costs(view.store, view.cluster, start, end, user=user)
    alerts = view.alerts(
        "alerts",
        """list_contains(json_extract_string(record, '$.users[*]'), $user)
        AND started_at < $stop AND (state = 'firing' OR time >= $start)""",
        user=user,
        start=start,
        stop=end,
    )
    return {"user": user, "range": (start, end), "alerts": alerts} | spending(view, books, "job", "model")


def costs_csv(view: View, by: Grouping, user: str | None) -> str:
    start, end = view.period(USUAL_RANGE_S)
    of_jobs = by == "job"
    fields = ["cluster", "start", "end", by, *["user", "job_start"] * of_jobs, *MEASURES, "currency"]
    shared = {
        "cluster": view.cluster,
        "start": _time(start),
        "end": _time(end),
        "currency": view.store.settings.currency,
    }
    rows = (
        row
        | shared
        | {by: row["name"], "job_start": row.get("started_at") and _time(row["started_at"])}
        | {name: row[name] and round(row[name], 4) for name in MEASURES}
        for row in Costs(view.store, view.cluster, start, end, user=user).rows(by)
    )
    write_csv(text := StringIO(), fields, ([row[name] for name in fields] for row in rows))
    return text.getvalue()


def _time(seconds: float) -> str:
    return f"{utc(seconds):%Y-%m-%dT%H:%M:%SZ}"
