"""Nodes as operators name them: a Slurm host list such as `gpu[01-04,09],login`, whose names may be shell patterns."""

import re
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import product
from math import prod
from typing import Annotated, NamedTuple

from pydantic import AfterValidator, Field

MAX_NAMES = 100_000

_ITEM = re.compile(r"(?:\[[^\]]*\]|[^,\s])+")
_RANGES = re.compile(r"\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]")
_WILDCARDS = frozenset("*?[")


class NodeSet(NamedTuple):
    names: dict[str, None]
    patterns: list[str]

    def has(self, node: str) -> bool:
        return node in self.names or any(fnmatchcase(node, pattern) for pattern in self.patterns)


@lru_cache(maxsize=256)
def node_set(text: str) -> NodeSet:
    """Raises `ValueError`. Brackets that hold numbers are ranges, and any others belong to a pattern."""
    expanded: list[str] = []
    for item in _ITEM.findall(text):
        parts = _RANGES.split(item)
        ranges = [[_range(each) for each in part.split(",")] for part in parts[1::2]]
        if len(expanded) + prod(sum(len(numbers) for numbers, _ in each) for each in ranges) > MAX_NAMES:
            raise ValueError(f"it names over {MAX_NAMES:,} nodes; use a pattern such as gpu*")
        choices = [[part] for part in parts]
        choices[1::2] = [[f"{number:0{width}}" for numbers, width in each for number in numbers] for each in ranges]
        expanded += map("".join, product(*choices))
    if not expanded:
        raise ValueError("it names no node")
    patterns = [each for each in expanded if not _WILDCARDS.isdisjoint(each)]
    return NodeSet(dict.fromkeys(each for each in expanded if _WILDCARDS.isdisjoint(each)), patterns)


def as_node_names(node: str) -> str:
    """A text that names this node, whichever characters it has."""
    return re.sub(r"[*?\[\],\s]", lambda match: f"[{match[0]}]" if match[0] in "*?" else "?", node)


def _range(text: str) -> tuple[range, int]:
    first, _, last = text.partition("-")
    if int(last or first) < int(first):
        raise ValueError(f"the range {text} runs backwards")
    return range(int(first), int(last or first) + 1), len(first)


def _checked(text: str) -> str:
    node_set(text)
    return text


NodeNames = Annotated[str, Field(max_length=500_000), AfterValidator(_checked)]
