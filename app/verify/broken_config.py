"""Finds the part of a config that is usable. A mistake in one place must not stop `check` from finding a lost GPU."""

import difflib
import logging
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from gpuvigil.broker.config_file import read_toml
from gpuvigil.config import Settings, load_settings, settings_from
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.settings import Expectation
from gpuvigil.plugins import load_node_detectors
from gpuvigil.schemas.errors import InputError

log = logging.getLogger(__name__)

MAX_BROKEN_LINES = 100
_SELECTORS = {"clusters", "nodes", "labels"}

Table = dict[str, Any]


def usable_part(path: Path, validate: Callable[[Table], object]) -> Table:
    """Leaves out each setting or table with which `validate` raises `InputError`."""
    whole = _parsed(path)
    # A table of a list goes as a whole, since without a misspelt condition it would apply everywhere.
    pieces = [(name, place) for name, value in whole.items() for place in _places(value)]
    kept: set[tuple[str, int | None]] = set()
    # A setting may need one that stands later in the file.
    for piece in (*pieces, *pieces):
        with suppress(InputError):
            if piece not in kept:
                validate(_only(whole, kept | {piece}))
                kept.add(piece)
    for name, place in pieces:
        if name == "expect" and place is not None and (name, place) not in kept:
            _withdraw(whole[name][place], whole[name][:place])
    return _only(whole, kept)


def _places(value: object) -> Iterator[int | None]:
    is_list_of_tables = isinstance(value, list) and value and all(isinstance(each, dict) for each in value)
    return iter(range(len(value))) if is_list_of_tables and isinstance(value, list) else iter([None])


def _only(whole: Table, kept: set[tuple[str, int | None]]) -> Table:
    return {
        name: value if (name, None) in kept else [each for place, each in enumerate(value) if (name, place) in kept]
        for name, value in whole.items()
        if any(name == each for each, _ in kept)
    }


def _withdraw(broken: Table, earlier: list[Table]) -> None:
    """A later table may have been meant to ask less of some nodes, so earlier ones must not drain those."""
    meant = {match for key in broken for match in difflib.get_close_matches(key, Expectation.model_fields, n=1)}
    for table in earlier:
        for key in meant - _SELECTORS:
            table.pop(key, None)


def _parsed(path: Path) -> Table:
    """Each line that is no TOML becomes an unknown key or table, which is left out as any other mistake is."""
    with suppress(InputError):
        return read_toml(path)
    try:
        lines = path.read_text("utf-8-sig", errors="replace").split("\n")
    except OSError:
        return {}
    marked = set()
    for _ in range(MAX_BROKEN_LINES):
        try:
            return tomllib.loads("\n".join(lines))
        except tomllib.TOMLDecodeError as error:
            place = int(found[1]) - 1 if (found := re.search(r"at line (\d+)", str(error))) else len(lines) - 1
        # A marked line that still fails is inside an array or a string that an earlier line has left open.
        while place in marked:
            lines[place], place = "", place - 1
        if place < 0:
            break
        marked.add(place)
        word = re.sub(r"\W", "", lines[place].partition("=")[0])[:64]
        is_heading = re.match(r"\s*\[[^=]*$", lines[place])
        lines[place] = f'["{word} {place}"]' if is_heading else f'"{word} {place}" = 0'
    return {}


def usable_config(config: Path | None, flags: dict[str, object]) -> tuple[Settings, Registry]:
    try:
        settings = load_settings(config, **flags)
        return settings, load_node_detectors(settings)
    except InputError as error:
        if not config:
            raise
        part = usable_part(config, lambda table: load_node_detectors(settings_from(table, config, flags)))
        settings = settings_from(part, config, flags)
        log.warning("%s Checking with the rest of the config.", error)
        return settings, load_node_detectors(settings)
