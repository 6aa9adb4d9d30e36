"""The history that `report` reads: its file, or the `serve` that has the file open."""

import json
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TypeVar
from urllib.parse import parse_qs, urlencode

from pydantic import BaseModel

from gpuvigil.commands.serve import address_file, token_of
from gpuvigil.config import Settings
from gpuvigil.dashboard.database import Database, InUseError
from gpuvigil.dashboard.report import Figure, report
from gpuvigil.dashboard.store import Store
from gpuvigil.dashboard.survival.results import Survival
from gpuvigil.schemas.errors import GpuvigilError, InputError
from gpuvigil.sinks.http import Http

Item = TypeVar("Item", bound=BaseModel)


class HistoryFile:
    def __init__(self, store: Store, cluster: str | None) -> None:
        self._store, self._cluster = store, cluster

    def figures(self, start: float, end: float) -> list[Figure]:
        return report(self._store, self._cluster, start, end)

    def survival(self) -> list[Survival]:
        clusters = [self._cluster] if self._cluster else self._store.present.clusters()
        return [each for cluster in clusters for each in self._store.survival.of(cluster)]


class HistoryServer:
    def __init__(self, login_url: str, settings: Settings, cluster: str | None) -> None:
        url, _, given = login_url.partition("?")
        token = parse_qs(given).get("token", [token_of(settings)])[0]
        self._server = Http("--url", url, timeout_s=300)
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._query = {"cluster": cluster} if cluster else {}

    def figures(self, start: float, end: float) -> list[Figure]:
        return self._ask("report", "figures", Figure, since=start, until=end)

    def survival(self) -> list[Survival]:
        return self._ask("survival", "survival", Survival)

    def _ask(self, route: str, field: str, kind: type[Item], **query: float) -> list[Item]:
        try:
            path = f"/api/v1/{route}?{urlencode(query | self._query)}"
            answer = json.loads(self._server.request("GET", path, headers=self._headers))
            return [kind.model_validate(each) for each in answer[field]]
        except GpuvigilError as error:
            raise GpuvigilError(f"Cannot ask `gpuvigil serve`: {error}.") from None
        except (ValueError, KeyError, TypeError):
            raise GpuvigilError("What answers at that address is not `gpuvigil serve`. Check --url.") from None


@contextmanager
def open_history(settings: Settings, url: str | None, cluster: str | None) -> Iterator[HistoryFile | HistoryServer]:
    if url:
        yield HistoryServer(url, settings, cluster)
        return
    if not settings.history_path.exists():
        raise InputError(f"There is no history at {settings.history_path}. `gpuvigil serve` keeps it; or pass --url.")
    try:
        database = Database.open(settings.history_path, read_only=True)
    except InUseError:
        if not address_file(settings).exists():
            raise
        yield HistoryServer(address_file(settings).read_text(), settings, cluster)
    else:
        with closing(database):
            yield HistoryFile(Store(database, settings), cluster)
