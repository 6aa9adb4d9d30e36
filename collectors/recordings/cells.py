"""Parses cells: names, and numbers with or without units, in the format of any locale."""

import math
import re
from functools import lru_cache

_WORDS = {"active": 1.0, "yes": 1.0, "true": 1.0, "not active": 0.0, "no": 0.0, "false": 0.0}
_MISSING = {"", "-", "n/a", "#n/a", "na", "nan", "null", "none", "err!", "not supported", "unknown error"}
_MISSING |= {"gpu is lost", "gpu requires reset"}
_QUANTITY = re.compile(r"([-+]?[\d.,' ]*\d(?:e[-+]?\d+)?) ?([a-z%°/]*)")
_UNIT = re.compile(r"[\[(]([^\[(]*)[\])]$")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")


class BadLineError(ValueError):
    """This line is skipped and counted; the rest of the file is read."""


@lru_cache(maxsize=1 << 16)
def read_quantity(cell: str, *, whole: bool, decimal_comma: bool) -> tuple[float, str] | None:
    """The number and its unit in lower case, or None if the cell says that there is no value.

    `whole` marks a quantity that is never a fraction, so that "1,590" is 1590. `decimal_comma` marks a file that may
    use a decimal comma, in which a whole "1.590" is 1590 too.
    """
    text = " ".join(cell.lower().replace("\N{MINUS SIGN}", "-").split())
    if text in _MISSING or text.startswith(("[", "<")) or text.endswith("inf"):
        return None
    if text in _WORDS:
        return _WORDS[text], ""
    try:
        if text.startswith("0x"):
            return float(int(text, 16)), ""
        if match := _QUANTITY.fullmatch(text):
            number = float(_normalize_digits(match[1].replace("'", "").replace(" ", ""), whole, decimal_comma))
            return (number, match[2]) if math.isfinite(number) else None
    except (ValueError, OverflowError):
        pass
    raise BadLineError(f"{cell[:40]!r} is no number")


def _normalize_digits(digits: str, whole: bool, decimal_comma: bool) -> str:
    if "," in digits and "." in digits:
        grouping = "," if digits.index(",") < digits.index(".") else "."
        return digits.replace(grouping, "").replace(",", ".")
    if match := _THOUSANDS.fullmatch(digits):
        separator, repeats = match.groups()
        if repeats or (separator == "," and (whole or not decimal_comma)) or (whole and decimal_comma):
            return digits.replace(separator, "")
    return digits.replace(",", ".")


def read_index(cell: str) -> int:
    quantity = read_quantity(cell, whole=True, decimal_comma=False)
    if not quantity or quantity[0] % 1 or not 0 <= quantity[0] < 4096:
        raise BadLineError(f"{cell[:40]!r} is no GPU index")
    return int(quantity[0])


def read_label(cell: str) -> str | None:
    return None if cell.lower() in _MISSING or cell.startswith("[") else cell[:255]


def normalize_name(name: str) -> str:
    """The name without case, unit or punctuation, so that `Power Draw [W]` matches `power.draw`."""
    return re.sub(r"[\W_]", "", _UNIT.sub("", name).lower())


def unit_in(name: str) -> str:
    return match[1].strip().lower() if (match := _UNIT.search(name)) else ""
