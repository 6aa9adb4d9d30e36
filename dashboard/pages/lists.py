"""Lists that are paged, sorted and filtered as the page's address says."""

import re
from collections.abc import Mapping, Sequence

from gpuvigil.history.database import Database, Query, as_lines, select_rows
from gpuvigil.history.rows import Row

PAGE_ROWS = 25
MAX_WORDS = 8
# A column of this name is searched by the filter, and not sent.
TERMS = "terms"


class Lists:
    """A list named `jobs` follows the parameters `jobs.page`, `jobs.filter` and `jobs.sort`, as in `-gpu_hours`."""

    def __init__(self, database: Database, parameters: Mapping[str, str]) -> None:
        self._db, self._parameters = database, parameters

    def of_query(self, name: str, query: Query, order: str, page_rows: int = PAGE_ROWS) -> Row:
        """`order` is the default, and decides ties. It must leave none, or pages could repeat a row."""
        sort, text, page = (self._parameters.get(f"{name}.{part}", "") for part in ("sort", "filter", "page"))
        words = {f"word{place}": word for place, word in enumerate(text.lower().split()[:MAX_WORDS])}
        types = self._types(query) if sort or words else {}
        if (column := sort.removeprefix("-")) in types:
            key = natural(column) if types[column] == "VARCHAR" else column
            order = f"{key} {'ASC' if column == sort else 'DESC'} NULLS LAST, {order}"
        texts = ", ".join(each for each, data_type in types.items() if data_type.startswith("VARCHAR")) or "''"
        where = " AND ".join(f"contains(lower(concat_ws(' ', {texts})), ${word})" for word in words) or "true"
        select = f"SELECT COLUMNS(lambda label: label != '{TERMS}'), count() OVER () AS total FROM ({query.sql})"
        # A page past the end, as in an old link, gives the first.
        for number in dict.fromkeys([int(page) if re.fullmatch("[1-9][0-9]{0,8}", page) else 1, 1]):
            part = f"LIMIT {page_rows} OFFSET {(number - 1) * page_rows}"
            if rows := self._db.rows(f"{select} WHERE {where} ORDER BY {order} {part}", **query.values, **words):
                break
        about = {"name": name, "sort": sort, "filter": text, "page": number, "page_rows": page_rows}
        return about | {"rows": rows, "total": rows[0]["total"] if rows else 0}

    def of_rows(
        self, name: str, rows: Sequence[Row], types: dict[str, str], order: str, page_rows: int = PAGE_ROWS
    ) -> Row:
        return self.of_query(name, Query(select_rows(types), {"rows": as_lines(rows)}), order, page_rows)

    def _types(self, query: Query) -> dict[str, str]:
        return {
            row["column_name"]: row["column_type"] for row in self._db.rows(f"DESCRIBE {query.sql}", **query.values)
        }


def natural(column: str) -> str:
    """A sort key by which n2 comes before n10."""
    padded = rf"regexp_replace(lower({column}), '([0-9]+)', '000000000000\1', 'g')"
    return rf"regexp_replace({padded}, '0*([0-9]{{12}})', '\1', 'g')"
