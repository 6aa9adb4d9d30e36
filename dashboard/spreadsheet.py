"""CSV that a spreadsheet can open safely."""

import csv
from collections.abc import Iterable, Sequence
from typing import TextIO

from gpuvigil.schemas.text import printable


def write_csv(file: TextIO, fields: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file).writerows([fields, *(map(_as_text, row) for row in rows)])


def _as_text(cell: object) -> object:
    """Escapes a name that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    return f"'{printable(cell)}" if cell.lstrip().startswith(("=", "+", "-", "@")) else printable(cell)
