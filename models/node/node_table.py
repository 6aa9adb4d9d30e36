"""The nodes of one partition, and the limit on their number."""

from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.node.node import Node, NodeKey


@state
class NodeTable:
    """When it is full, a new node evicts the oldest unconfirmed one. A flood of new names evicts no real node."""

    nodes: dict[NodeKey, Node] = stored("nodes", factory=dict)
    # Those with under three samples and no fact so far, the oldest first.
    unconfirmed: dict[NodeKey, None] = stored("strangers", factory=dict)

    def add(self, key: NodeKey, limit: float) -> Node | None:
        if len(self.nodes) >= limit:
            if not self.unconfirmed:
                return None
            self.remove(self.nodes[next(iter(self.unconfirmed))])
        cluster, recording, name = key
        self.nodes[key], self.unconfirmed[key] = Node(name, cluster, recording), None
        return self.nodes[key]

    def confirm(self, node: Node) -> None:
        self.unconfirmed.pop(node.key, None)

    def remove(self, node: Node) -> None:
        self.confirm(node)
        del self.nodes[node.key]
