"""Finds nodes, GPUs, jobs, users and alerts by a part of their name, in all clusters and all of the history."""

from concurrent.futures import ThreadPoolExecutor

from gpuvigil.dashboard.pages.common import ALERTS, OPEN_FIRST, View
from gpuvigil.history.database import Query
from gpuvigil.history.rows import Row

LISTED = 10
# A digit or two is in the names of nearly all jobs that ever ran.
MAX_JOB_DAYS = 10_000

# Each gives `is_exact`, and what its page needs. `$text` is in lower case.
_SEARCHES = {
    "nodes": (
        """SELECT cluster, node, max(last_at) AS seen_at, lower(node) = $text AS is_exact FROM (
            SELECT cluster, node, last_at FROM sightings UNION ALL SELECT cluster, node, NULL FROM nodes UNION ALL
            SELECT cluster, node, NULL FROM log_lines
        ) WHERE contains(lower(node), $text) GROUP BY cluster, node""",
        "length(node), node, cluster",
    ),
    "users": (
        """SELECT cluster, coalesce(owner, split_part(name, '/', 1)) AS user, max(last_at) AS seen_at,
            bool_or(lower(coalesce(owner, split_part(name, '/', 1))) = $text) AS is_exact FROM jobs
        WHERE if(owner IS NULL, contains(name, '/') AND contains(lower(split_part(name, '/', 1)), $text),
            contains(lower(owner), $text)) GROUP BY 1, 2""",
        "seen_at DESC, user, cluster",
    ),
    "jobs": (
        f"""SELECT cluster, if(number IS NULL, stem, name) AS job, arg_max(owner, last_at) AS user,
            max(last_at) AS seen_at, bool_or(is_exact) AS is_exact, sum(count()) OVER () = {MAX_JOB_DAYS} AS is_cut
        FROM (
            SELECT *, lower(name) = $text OR lower(stem) = $text AS is_exact
            FROM jobs WHERE contains(lower(name), $text)
            ORDER BY is_exact DESC, last_at DESC LIMIT {MAX_JOB_DAYS}
        ) GROUP BY 1, 2""",
        "seen_at DESC, job, cluster",
    ),
    "gpus": (
        """SELECT uuid, serial, arg_max(cluster, last_at) AS cluster, arg_max(node, last_at) AS node,
            arg_max(gpu, last_at) AS gpu, max(last_at) AS seen_at,
            coalesce($text IN (lower(uuid), lower(serial)), false) AS is_exact
        FROM sightings LEFT JOIN identities USING (uuid)
        WHERE contains(lower(uuid), $text) OR contains(lower(serial), $text) GROUP BY uuid, serial""",
        "seen_at DESC, uuid",
    ),
    "alerts": (f"SELECT *, id = $text AS is_exact FROM ({ALERTS.format(where='starts_with(id, $text)')})", OPEN_FIRST),
}


def search_page(view: View, text: str) -> Row:
    def search(name: str) -> Row:
        sql, order = _SEARCHES[name]
        return view.lists.of_query(name, Query(sql, {"text": text.strip().lower()}), f"is_exact DESC, {order}", LISTED)

    with ThreadPoolExecutor() as threads:
        return {"text": text.strip(), "found": dict(zip(_SEARCHES, threads.map(search, _SEARCHES), strict=True))}
