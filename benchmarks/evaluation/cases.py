"""A case is telemetry and the truth about it. A call is what a contender made of it."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.telemetry import Telemetry

THERMAL = frozenset({Kind.COOLING_DEGRADED, Kind.OVERHEATING})


class Label(NamedTuple):
    row: str  # the table row that it counts in
    kind: Kind
    node: str
    gpus: frozenset[int]
    start: float
    end: float
    deadline: float | None = None  # a call after this is too late to count; the default is `end`

    @property
    def right_kinds(self) -> frozenset[Kind]:
        """Whether poor cooling reaches the limit depends on the load and the room, so either name is right."""
        return THERMAL if self.kind in THERMAL else frozenset({self.kind})


class Case(NamedTuple):
    part: str
    name: str
    load: Callable[[], tuple[Iterable[Telemetry], list[Label]]]


class Call(NamedTuple):
    """One alert, however often it was revised."""

    what: str  # a kind, or a baseline's rule
    node: str
    named_at: dict[int | None, float]  # when each GPU was first named; None for the whole node
    loud: bool  # it reached warning or above

    @property
    def time(self) -> float:
        return min(self.named_at.values())
