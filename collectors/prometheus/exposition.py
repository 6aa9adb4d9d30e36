"""Parses Prometheus's text format a line at a time, so that a bad line does not affect the others."""

import re
from functools import lru_cache
from typing import NamedTuple

Labels = tuple[tuple[str, str], ...]


_SAMPLE = re.compile(r"([A-Za-z_:][\w:]*+)(?:\s*\{(.*)\}\s*|\s+)(\S++)(?:\s+(\d{9,13}(?:\.\d+)?))?\s*")
_LABEL = re.compile(r'\b(\w++)\s*=\s*"((?:[^"\\]|\\.)*+)"')
_ESCAPE = re.compile(r"\\(.)")


class Sample(NamedTuple):
    name: str  # in upper case
    labels: Labels
    value: float
    time: float | None


def read_sample(line: str) -> Sample | None:
    match = _SAMPLE.fullmatch(line)
    if not match:
        return None
    name, labels, value, stamp = match.groups()
    try:
        number = float(value)
    except ValueError:
        return None
    # Prometheus writes milliseconds, and OpenMetrics seconds.
    time = stamp and (float(stamp) / 1000 if float(stamp) > 1e10 else float(stamp))
    return Sample(name.upper(), read_labels(labels or ""), number, time or None)


@lru_cache(maxsize=1 << 15)
def read_labels(text: str) -> Labels:
    return tuple((name, _ESCAPE.sub(_unescaped, value)) for name, value in _LABEL.findall(text))


def _unescaped(match: re.Match[str]) -> str:
    return "\n" if match[1] == "n" else match[1]
