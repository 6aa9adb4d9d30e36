"""Opens the history's DuckDB file and runs queries on it. Values are always passed as parameters."""

import logging
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import duckdb
from pydantic_core import to_json

from gpuvigil.history.migrations import format_of, latest_format, migrate
from gpuvigil.history.rows import Row
from gpuvigil.schemas.errors import GpuvigilError

log = logging.getLogger(__name__)

MEMORY_LIMIT = "2GB"
# The storage format of the oldest DuckDB that gpuvigil allows, so that every allowed version can open the file.
STORAGE_VERSION = "v2.0.0"
_DAMAGE = re.compile("corrupt|could not read enough bytes", re.IGNORECASE)

Schema = dict[str, dict[str, str]]  # the type of each column of each table


class Query(NamedTuple):
    sql: str
    values: Row


class InUseError(GpuvigilError):
    pass


class Database:
    """Any thread may read. Only one may write."""

    def __init__(self, connection: duckdb.DuckDBPyConnection, schema: Schema, resources: ExitStack) -> None:
        self._connection, self._schema, self._resources = connection, schema, resources

    @classmethod
    def open(cls, path: Path | None, *, read_only: bool = False) -> "Database":
        """With no path, in memory. A file of an older format is migrated; with `read_only`, a temporary copy is."""
        try:
            with ExitStack() as resources:
                if path and not read_only:
                    path.parent.mkdir(parents=True, exist_ok=True)
                connection = resources.enter_context(_connect(path, read_only=read_only))
                pending = _pending_migrations(connection, path, read_only=read_only)
                if path and read_only and pending:
                    folder = Path(resources.enter_context(TemporaryDirectory(prefix="gpuvigil-")))
                    connection = resources.enter_context(_connect(_copy(path, folder), read_only=False))
                _migrate(connection, path, pending, announce=not read_only)
                return cls(connection, _schema_of(connection), resources.pop_all())
        except duckdb.Error as error:
            if "lock" in str(error).lower().replace("block", ""):
                raise InUseError(f"Another process has {path} open. Stop it, or set history_file.") from None
            if "version number" in str(error):
                raise GpuvigilError(f"A newer DuckDB has written {path}. Upgrade the duckdb package.") from None
            raise GpuvigilError(f"Cannot open {path}: {_cause(error)}. Move it away, or set history_file.") from None

    def rows(self, query: str, **values: Any) -> list[Row]:
        """`$name` in the query stands for a value."""
        with _naming_damage(), self._cursor() as cursor:
            answer = cursor.execute(query, values)
            names = [column[0] for column in answer.description or ()]
            return [dict(zip(names, row, strict=True)) for row in answer.fetchall()]

    def row(self, query: str, **values: Any) -> Row:
        return self.rows(query, **values)[0]

    def columns_of(self, table: str) -> list[str]:
        return list(self._schema[table])

    def add_columns(self, tables: Sequence[str], columns: Sequence[str]) -> None:
        """Adds numeric columns. The names go into SQL unescaped, so the caller must have checked them."""
        with self.transaction() as change:
            for table, column in product(tables, columns):
                change.rows(f"ALTER TABLE {table} ADD COLUMN {column} FLOAT")
        with self._cursor() as cursor:
            self._schema = _schema_of(cursor)

    def select_rows(self, table: str) -> str:
        return select_rows(self._schema[table])

    def insert(self, table: str, rows: Sequence[Row]) -> None:
        if rows:
            self.rows(f"INSERT INTO {table} BY NAME {self.select_rows(table)}", rows=as_lines(rows))

    def replace(self, table: str, rows: Sequence[Row], *keys: str) -> None:
        if rows:
            self.delete(table, rows, *keys)
            self.insert(table, rows)

    def delete(self, table: str, rows: Sequence[Row], *keys: str) -> None:
        if rows:
            same = " AND ".join(f"{table}.{key} = gone.{key}" for key in keys)
            only_keys = as_lines([{key: row[key] for key in keys} for row in rows])
            self.rows(f"DELETE FROM {table} USING ({self.select_rows(table)}) gone WHERE {same}", rows=only_keys)

    @contextmanager
    def transaction(self) -> Iterator["Database"]:
        try:
            with _naming_damage(), self._connection.cursor() as cursor:
                cursor.begin()
                yield _Transaction(cursor, self._schema, ExitStack())
                cursor.commit()
        except (duckdb.IOException, duckdb.TransactionException, duckdb.FatalException) as error:
            raise GpuvigilError(
                f"Cannot write the history: {_cause(error)}. "
                "Make room on its disk and start again. It will go on where it stopped."
            ) from None

    def close(self) -> None:
        self._resources.close()

    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        with self._connection.cursor() as cursor:
            yield cursor


class _Transaction(Database):
    @contextmanager
    def _cursor(self) -> Iterator[duckdb.DuckDBPyConnection]:
        yield self._connection


@contextmanager
def _naming_damage() -> Iterator[None]:
    """DuckDB checks a block only when it reads it, so damage can show in any query."""
    try:
        yield
    except duckdb.Error as error:
        if not (isinstance(error, duckdb.SerializationException) or _DAMAGE.search(str(error))):
            raise
        raise GpuvigilError(
            f"The history's file is damaged: {_cause(error)}. "
            "Restore it, or move it away. `gpuvigil serve` then reads again what Kafka still holds."
        ) from None


def _connect(path: Path | None, *, read_only: bool) -> duckdb.DuckDBPyConnection:
    config: dict[str, Any] = {
        "memory_limit": MEMORY_LIMIT,
        "autoinstall_known_extensions": False,
        "storage_compatibility_version": STORAGE_VERSION,
    }
    return duckdb.connect(path.absolute() if path else ":memory:", read_only, config)


def _pending_migrations(connection: duckdb.DuckDBPyConnection, path: Path | None, *, read_only: bool) -> range:
    version, latest = format_of(connection), latest_format()
    if version is None or (read_only and not version):
        raise GpuvigilError(f"{path} is not a history of gpuvigil. Set history_file.")
    if version > latest:
        raise GpuvigilError(f"{path} has format {version}, and this release reads {latest}. Upgrade gpuvigil.")
    return range(version + 1, latest + 1)


def _migrate(connection: duckdb.DuckDBPyConnection, path: Path | None, pending: range, *, announce: bool) -> None:
    is_new = pending.start == 1
    for number in pending:
        if announce and not is_new:
            log.info("Migrating %s to format %d.", path, number)
        try:
            migrate(connection, number)
        except duckdb.Error as error:
            failure = f"Cannot migrate {path} to format {number}: {_cause(error)}."
            raise GpuvigilError(f"{failure} That migration was rolled back, and no data is lost.") from None


def _copy(path: Path, folder: Path) -> Path:
    """Copies the file and its write-ahead log, which holds the last commits of a server that was killed."""
    for file in (path.with_name(f"{path.name}.wal"), path):
        if file.exists():
            shutil.copyfile(file, folder / file.name)
    return folder / path.name


def _schema_of(connection: duckdb.DuckDBPyConnection) -> Schema:
    query = "SELECT table_name, column_name, data_type FROM duckdb_columns() WHERE NOT internal ORDER BY column_index"
    schema: Schema = {}
    for table, column, data_type in connection.execute(query).fetchall():
        schema.setdefault(table, {})[column] = data_type
    return schema


def _cause(error: duckdb.Error) -> str:
    return str(error).partition("\n")[0].rstrip(".")


def select_rows(types: dict[str, str]) -> str:
    """A query for `as_lines` in `$rows`. That is far quicker than a parameter a value, or than one JSON array."""
    lines = "SELECT unnest(string_split($rows, chr(10))) AS line"
    return f"SELECT unnest(from_json(line, '{as_json(types)}')) FROM ({lines}) WHERE line != ''"


def as_lines(rows: Iterable[Row]) -> str:
    return "\n".join(map(as_json, rows))


def mean(sql: str) -> str:
    """An SQL aggregate for the time-weighted mean."""
    return f"sum(({sql}) * seconds) / nullif(sum(seconds) FILTER (({sql}) IS NOT NULL), 0)"


def as_json(value: object) -> str:
    return to_json(value, inf_nan_mode="null").decode()
