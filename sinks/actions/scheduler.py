"""The interface to Slurm and Kubernetes. Each method may raise `UnavailableError` or `RefusedError`."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple


class Nodes(NamedTuple):
    is_out: dict[str, bool]  # by the scheduler's own names
    aliases: dict[str, str]

    def find(self, node: str) -> str | None:
        """The scheduler's own name for the node.

        Only names from its own list are passed to it, so a node name in an alert can never act as a pattern.
        """
        names = (self.aliases.get(name, name) for name in (node, node.partition(".")[0]))
        return node if node in self.is_out else next((name for name in names if name in self.is_out), None)


class Scheduler(ABC):
    """Marks the nodes that it takes out, so that it puts back only those. Both steps are safe to repeat."""

    name: ClassVar[str]
    take_out_action: ClassVar[str]
    put_back_action: ClassVar[str]

    @abstractmethod
    def nodes(self) -> Nodes: ...

    @abstractmethod
    def take_out(self, node: str, reason: str) -> str | None:
        """Returns why the node was left as it is, if it was."""

    @abstractmethod
    def put_back(self, node: str) -> str | None:
        """Returns why the node was left as it is, if it was."""
