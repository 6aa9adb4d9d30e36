"""What a scheduler must be able to do. Each method raises `UnavailableError` or `RefusedError`."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple


class Nodes(NamedTuple):
    is_out: dict[str, bool]  # by the scheduler's own names
    aliases: dict[str, str]

    def find(self, node: str) -> str | None:
        """The scheduler's name for it. No other name is ever passed on, so none can be taken for a pattern."""
        names = (self.aliases.get(name, name) for name in (node, node.partition(".")[0]))
        return node if node in self.is_out else next((name for name in names if name in self.is_out), None)


class Scheduler(ABC):
    """It knows by its own marks whether gpuvigil took a node out. Either step may be repeated."""

    name: ClassVar[str]
    taking_out: ClassVar[str]
    putting_back: ClassVar[str]

    @abstractmethod
    def nodes(self) -> Nodes: ...

    @abstractmethod
    def take_out(self, node: str, reason: str) -> str | None:
        """Returns why the node was left as it is, if it was."""

    @abstractmethod
    def put_back(self, node: str) -> str | None:
        """Returns why the node was left as it is, if it was."""
