"""Names come from users and files, and must stay text wherever they are shown."""

import csv
from collections.abc import Iterable, Sequence
from typing import TextIO


def printable(text: str) -> str:
    """Escapes control characters, which could control a terminal."""
    return text if text.isprintable() else "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def write_csv(file: TextIO, fields: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    csv.writer(file).writerows([fields, *(map(_as_text, row) for row in rows)])


def _as_text(cell: object) -> object:
    """Escapes a name that a spreadsheet would run as a formula."""
    if not isinstance(cell, str):
        return cell
    return f"'{printable(cell)}" if cell.lstrip().startswith(("=", "+", "-", "@")) else printable(cell)
