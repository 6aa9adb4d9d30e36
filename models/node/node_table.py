"""The nodes of one partition, and how many of them there may be."""

from dataclasses import dataclass, field

from gpuvigil.models.node.node import Node, NodeKey


@dataclass
class Roster:
    """In a flood of new names, strangers make room for one another, and never push out a node that is known."""

    nodes: dict[NodeKey, Node] = field(default_factory=dict)
    # Those with under three samples and no fact to their name, the oldest first.
    strangers: dict[NodeKey, None] = field(default_factory=dict)

    def admit(self, key: NodeKey, limit: float) -> Node | None:
        if len(self.nodes) >= limit:
            if not self.strangers:
                return None
            self.remove(self.nodes[next(iter(self.strangers))])
        cluster, recording, name = key
        self.nodes[key], self.strangers[key] = Node(name, cluster, recording), None
        return self.nodes[key]

    def recognise(self, node: Node) -> None:
        self.strangers.pop(node.key, None)

    def remove(self, node: Node) -> None:
        self.recognise(node)
        del self.nodes[node.key]
