"""The nodes of one partition, and the limit on their number."""

from typing import NamedTuple

from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.node.node import Node, NodeKey
from gpuvigil.schemas.telemetry import Telemetry


class Forwarding(NamedTuple):
    partition: int
    used_at: float


@state
class NodeTable:
    """When it is full, a new node evicts the oldest unconfirmed one. A flood of new names evicts no real node."""

    nodes: dict[NodeKey, Node] = stored("nodes", factory=dict)
    # Those with under three samples and no fact so far, the oldest first.
    unconfirmed: dict[NodeKey, None] = stored("strangers", factory=dict)
    # Those that were handed over. Their collectors take some minutes to learn of the new partitions.
    moved: dict[NodeKey, Forwarding] = stored("moved", factory=dict)

    def add(self, node: Node, limit: float) -> Node | None:
        if len(self.nodes) >= limit and node.key not in self.nodes:
            if not self.unconfirmed:
                return None
            self.remove(self.nodes[next(iter(self.unconfirmed))])
        self.nodes[node.key], self.unconfirmed[node.key] = node, None
        return node

    def confirm(self, node: Node) -> None:
        self.unconfirmed.pop(node.key, None)

    def remove(self, node: Node) -> None:
        self.confirm(node)
        del self.nodes[node.key]

    def namesakes_of(self, node: Node) -> list[Node]:
        known = (self.nodes.get((node.cluster, node.recording, alias)) for alias in node.namesakes.aliases)
        return [each for each in known if each]

    def alias_in_use(self, node: Node, record: Telemetry) -> str | None:
        others = self.namesakes_of(node)
        return next((each.name for each in others if not each.inventory.is_of_another_machine(record.gpus)), None)
