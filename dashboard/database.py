"""The DuckDB file: its format, and the one way to ask it anything. Values are always parameters."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
from pydantic_core import to_json

from gpuvigil.dashboard.rows import READINGS, Row
from gpuvigil.schemas.errors import GpuvigilError

STORE_VERSION = 1
MEMORY_LIMIT = "2GB"


def _columns(kind: str, *names: str) -> dict[str, str]:
    return dict.fromkeys(names, kind)


# Times are seconds since 1970. `hours` has the columns of `windows`, so that one query serves both.
_WINDOWS = (
    _columns("VARCHAR", "cluster", "node", "model", "job", "owner", "use")
    | {"gpu": "SMALLINT", "time": "DOUBLE", "seconds": "DOUBLE"}
    | _columns("FLOAT", *READINGS)
)
TABLES = {
    "windows": _WINDOWS,
    "hours": _WINDOWS | {"energy_j": "DOUBLE", "first_at": "DOUBLE", "last_at": "DOUBLE"},
    "steps": _columns("VARCHAR", "cluster", "node", "job")
    | {"time": "DOUBLE"}
    | _columns("FLOAT", "step_s", "compute_s", "samples_per_s", "tokens_per_s", "loss"),
    "alerts": _columns("VARCHAR", "id", "cluster", "kind", "category", "state", "resolution", "record")
    | _columns("VARCHAR[]", "subjects", "jobs")
    | {"revision": "BIGINT", "started_at": "DOUBLE", "time": "DOUBLE"},
    "nodes": _columns("VARCHAR", "cluster", "node", "record") | {"written_at": "DOUBLE"},
    "rankings": _columns("VARCHAR", "cluster", "record"),
    "unrolled": {"cluster": "VARCHAR", "time": "DOUBLE"},
    "expired": {"cluster": "VARCHAR", "time": "DOUBLE"},
    "positions": {"topic": "VARCHAR", "part": "INTEGER", "next_offset": "BIGINT"},
}


class InUseError(GpuvigilError):
    pass


class Database:
    """Any thread may ask it. Only one may write."""

    def __init__(self, connection: duckdb.DuckDBPyConnection) -> None:
        self._connection = connection

    @classmethod
    def open(cls, path: Path | None, *, read_only: bool = False) -> "Database":
        """With no path, in memory."""
        config: dict[str, Any] = {"memory_limit": MEMORY_LIMIT, "autoinstall_known_extensions": False}
        try:
            if path and not read_only:
                path.parent.mkdir(parents=True, exist_ok=True)
            database = cls(duckdb.connect(path.absolute() if path else ":memory:", read_only, config))
            database._require_format(path, read_only=read_only)
        except duckdb.Error as error:
            if "lock" in str(error).lower().replace("block", ""):
                raise InUseError(f"Another process has {path} open. Stop it, or set history_file.") from None
            cause = str(error).partition("\n")[0].rstrip(".")
            raise GpuvigilError(f"Cannot open {path}: {cause}. Move it away, or set history_file.") from None
        return database

    def rows(self, query: str, **values: Any) -> list[Row]:
        """`$name` in the query stands for a value."""
        with self._cursor() as cursor:
            answer = cursor.execute(query, values)
            names = [column[0] for column in answer.description or ()]
            return [dict(zip(names, row, strict=True)) for row in answer.fetchall()]

    def row(self, query: str, **values: Any) -> Row:
        return self.rows(query, **values)[0]

    def insert(self, table: str, rows: Sequence[Row]) -> None:
        if rows:
            self.rows(f"INSERT INTO {table} BY NAME {given(table)}", rows=as_json(rows))

    def replace(self, table: str, rows: Sequence[Row], *keys: str) -> None:
        if rows:
            self.delete(table, rows, *keys)
            self.insert(table, rows)

    def delete(self, table: str, rows: Sequence[Row], *keys: str) -> None:
        if rows:
            same = " AND ".join(f"{table}.{key} = gone.{key}" for key in keys)
            only_keys = as_json([{key: row[key] for key in keys} for row in rows])
            self.rows(f"DELETE FROM {table} USING ({given(table)}) gone WHERE {same}", rows=only_keys)

    @contextmanager
    def transaction(self) -> Iterator["Database"]:
        with self._connection.cursor() as cursor:
            cursor.begin()
            yield _Transaction(cursor)
            cursor.commit()

    def close(self) -> None:
        self._connection.close()

    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._connection.cursor() as cursor:
            yield cursor

    def _require_format(self, path: Path | None, *, read_only: bool) -> None:
        if not self.rows("SHOW TABLES") and not read_only:
            with self.transaction() as change:
                for table, columns in TABLES.items():
                    change.rows(
                        f"CREATE TABLE {table} ({', '.join(f'{name} {kind}' for name, kind in columns.items())})"
                    )
                change.rows(f"CREATE TABLE gpuvigil AS SELECT {STORE_VERSION} AS version")
        if {"name": "gpuvigil"} not in self.rows("SHOW TABLES"):
            raise GpuvigilError(f"{path} is not a history of gpuvigil. Set history_file.")
        if (version := self.row("SELECT version FROM gpuvigil")["version"]) > STORE_VERSION:
            raise GpuvigilError(
                f"{path} has format {version}, and this release reads {STORE_VERSION}. Upgrade gpuvigil."
            )


class _Transaction(Database):
    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        yield self._connection


def given(table: str) -> str:
    """A query for the rows in the parameter `$rows`. One JSON text is far quicker than a parameter for each value."""
    return f"SELECT unnest(from_json($rows, '{as_json([TABLES[table]])}'), max_depth := 2)"


def mean(sql: str) -> str:
    """Over time, as an aggregate."""
    return f"sum(({sql}) * seconds) / nullif(sum(seconds) FILTER (({sql}) IS NOT NULL), 0)"


def as_json(value: object) -> str:
    return to_json(value, inf_nan_mode="null").decode()
