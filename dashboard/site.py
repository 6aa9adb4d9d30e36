"""What each address answers. It knows nothing of sockets, or of who may ask."""

import math
import time
from collections.abc import Callable, Mapping
from http import HTTPStatus
from importlib.resources import files
from typing import NamedTuple

from gpuvigil.dashboard import api
from gpuvigil.dashboard.database import as_json
from gpuvigil.dashboard.pages.alert import alert_page, find_alert
from gpuvigil.dashboard.pages.capacity import capacity_page
from gpuvigil.dashboard.pages.common import NotFoundError, View
from gpuvigil.dashboard.pages.fleet import fleet_page, freshness
from gpuvigil.dashboard.pages.gpu import gpu_page
from gpuvigil.dashboard.pages.job import job_page
from gpuvigil.dashboard.report import report
from gpuvigil.dashboard.rows import Row
from gpuvigil.dashboard.store import DAY_S, Store
from gpuvigil.schemas.base import LATEST

STATIC = files("gpuvigil.dashboard") / "static"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
LONGEST_SPAN_S = 20 * 365 * DAY_S


class Reply(NamedTuple):
    body: bytes
    content_type: str = "application/json"
    status: HTTPStatus = HTTPStatus.OK


class _BadQueryError(Exception):
    pass


class Query(dict[str, str]):
    def __missing__(self, name: str) -> str:
        raise _BadQueryError(f"The parameter {name} is missing.")

    def number(self, name: str, usual: float | None = None, most: float = 2**62) -> float:
        try:
            value = usual if usual is not None and name not in self else float(self[name])
        except ValueError:
            value = math.nan
        if not 0 <= value <= most:
            raise _BadQueryError(f"The parameter {name} must be a number from 0 to {most:g}.")
        return value


class Site:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._files = {f"/{each.name}": each for each in STATIC.iterdir() if each.name.rpartition(".")[2] in _TYPES}
        self._routes: dict[str, Callable[[Query], object]] = {
            "/page/fleet": lambda query: self._page(query, fleet_page),
            "/page/alert": self._alert_page,
            "/page/gpu": lambda query: self._page(
                query, lambda view: gpu_page(view, query["node"], int(query.number("gpu")))
            ),
            "/page/job": lambda query: self._page(query, lambda view: job_page(view, query["job"])),
            "/page/capacity": lambda query: self._page(query, capacity_page),
            "/api/v1/alerts": lambda query: {
                "alerts": [alert for cluster in self._clusters(query) for alert in store.present.alerts_of(cluster)]
            },
            "/api/v1/gpus": lambda query: {"gpus": api.list_gpus(store.present, self._clusters(query))},
            "/api/v1/gpus/free": self._free_gpus,
            "/api/v1/report": self._report,
        }

    def answer(self, path: str, query: Mapping[str, str]) -> Reply:
        if file := self._files.get("/index.html" if path == "/" else path):
            return Reply(file.read_bytes(), f"{_TYPES[file.name.rpartition('.')[2]]}; charset=utf-8")
        try:
            if path not in self._routes:
                raise NotFoundError("There is nothing at this address.")
            return Reply(as_json(self._routes[path](Query(query))).encode())
        except NotFoundError as error:
            return refusal(str(error), HTTPStatus.NOT_FOUND)
        except _BadQueryError as error:
            return refusal(str(error), HTTPStatus.BAD_REQUEST)

    def _clusters(self, query: Query) -> list[str]:
        return [query["cluster"]] if "cluster" in query else self._store.present.clusters()

    def _page(self, query: Query, page: Callable[[View], Row]) -> Row:
        present = self._store.present
        clusters = present.clusters()
        cluster = query.get("cluster") or max(clusters, key=lambda name: len(present.nodes_of(name)), default="default")
        view = View(self._store, cluster, query.number("span", 0, LONGEST_SPAN_S) or None)
        others = [{"name": name, "alerts": len(present.alerts_of(name))} for name in clusters]
        about = {"cluster": cluster, "clusters": others, "currency": self._store.settings.currency}
        return about | {"freshness": freshness(view), "page": page(view)}

    def _alert_page(self, query: Query) -> Row:
        alert = find_alert(self._store, query["id"])
        return self._page(Query(query, cluster=alert.cluster), lambda view: alert_page(view, alert))

    def _free_gpus(self, query: Query) -> Row:
        wanted = query.get("model", "*"), query.number("min_free_bytes", 0)
        gpus = api.list_free_gpus(self._store.present, self._clusters(query), *wanted)
        return {"gpus": gpus[: int(query.number("limit", len(gpus)))]}

    def _report(self, query: Query) -> Row:
        end = query.number("until", time.time(), LATEST.timestamp() - DAY_S)
        start = query.number("since", max(end - 7 * DAY_S, 0), end)
        return {"figures": report(self._store, query.get("cluster"), start, max(end, DAY_S))}


def refusal(message: str, status: HTTPStatus) -> Reply:
    return Reply(as_json({"error": message}).encode(), status=status)
