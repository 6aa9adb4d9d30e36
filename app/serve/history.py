"""The history that `report` reads: its file, or the `serve` that has the file open."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from gpuvigil.analysis.report import report
from gpuvigil.analysis.survival.groups import survival_of
from gpuvigil.config import Settings
from gpuvigil.history.database import Database, InUseError
from gpuvigil.history.store import Store
from gpuvigil.schemas.answers import Figure
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.survival import Survival
from gpuvigil.serve.address import address_file
from gpuvigil.serve.client import Server


class HistoryFile:
    def __init__(self, store: Store, cluster: str | None) -> None:
        self._store, self._cluster = store, cluster

    def figures(self, start: float, end: float) -> list[Figure]:
        return report(self._store, self._cluster, start, end)

    def survival(self) -> list[Survival]:
        clusters = [self._cluster] if self._cluster else self._store.clusters()
        return [survival for cluster in clusters for survival in survival_of(self._store, cluster)]


class HistoryServer:
    def __init__(self, settings: Settings, cluster: str | None) -> None:
        self._server, self._cluster = Server(settings, timeout_s=300), cluster

    def figures(self, start: float, end: float) -> list[Figure]:
        return self._server.ask("report", list[Figure], "figures", since=start, until=end, cluster=self._cluster)

    def survival(self) -> list[Survival]:
        return self._server.ask("survival", list[Survival], "survival", cluster=self._cluster)


@contextmanager
def open_history(settings: Settings, cluster: str | None) -> Iterator[HistoryFile | HistoryServer]:
    if settings.url:
        yield HistoryServer(settings, cluster)
        return
    if not settings.history_path.exists():
        raise InputError(f"There is no history at {settings.history_path}. `gpuvigil serve` keeps it; or pass --url.")
    try:
        database = Database.open(settings.history_path, read_only=True)
    except InUseError:
        if not address_file(settings).exists():
            raise
        yield HistoryServer(settings, cluster)
    else:
        with closing(database):
            yield HistoryFile(Store(database, settings), cluster)
