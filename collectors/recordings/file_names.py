"""The names that a node or a cluster takes from a file's name."""

from pathlib import Path

_FORMATS = {".csv", ".tsv", ".txt", ".log", ".json", ".jsonl", ".xml", ".prom"}
_PACKAGING = {".gz", ".bz2", ".xz", ".zst", ".zip", ".tar", ".tgz", ".txz", ".tbz2"}


def stem_of(path: Path) -> str:
    while path.suffix.lower() in _FORMATS | _PACKAGING:
        path = path.with_suffix("")
    return as_label(path.name) or "recording"


def as_label(name: str) -> str:
    return name.encode(errors="replace").decode()[:255]
