"""What a partition's node stage keeps in its checkpoint, and how a node's part of it moves to another partition."""

from base64 import b64decode, b64encode
from typing import NamedTuple

from gpuvigil.models.core.diagnosis import Findings
from gpuvigil.models.core.gpu_state import Spans
from gpuvigil.models.core.snapshot import DamagedSnapshotError, SnapshotCodec
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.core.window_buffer import WindowBuffer
from gpuvigil.models.node.node import Node, NodeInfo, NodeKey
from gpuvigil.models.node.sender import BrokerClock
from gpuvigil.models.node.window_state import Rows
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.schemas.telemetry import Handover, Telemetry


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
        return [node for node in known if node]

    def alias_in_use(self, node: Node, record: Telemetry) -> str | None:
        others = self.namesakes_of(node)
        return next((node.name for node in others if not node.inventory.is_of_another_machine(record.gpus)), None)


class Waiting(NamedTuple):
    """A closed window that has no position in the output yet."""

    node: NodeKey
    buffer: WindowBuffer
    facts: Findings
    info: NodeInfo
    time: float


@state
class NodeStageState(NodeTable):
    columns: Spans = stored("columns", factory=dict)
    live_time: float = stored("live_time", default=0.0)
    waiting: list[Waiting] = stored("waiting", factory=list)
    clock: BrokerClock = stored("clock", factory=BrokerClock)
    partitions: int = stored("partitions", default=0)  # as of the last live tick


@state
class Moving:
    node: Node = stored("node")
    columns: Spans = stored("columns")


_CODEC = SnapshotCodec(Moving, {})


def pack(node: Node, layout: Rows) -> Handover:
    return Handover(state=b64encode(_CODEC.dump(Moving(node, layout.spans))).decode())


def unpack(handover: Handover, layout: Rows) -> Node | None:
    """None if it is damaged, or from a newer release. The node is then learned afresh."""
    try:
        moving = _CODEC.load(b64decode(handover.state))
        moving.node.windows.convert(moving.columns, layout)
    except (ValueError, IndexError, DamagedSnapshotError, GpuvigilError):
        return None
    return moving.node


def joined(moved: Node, here: Node | None) -> Node:
    """Merges a handed-over node with any state from records that reached the new partition first."""
    if not here:
        return moved
    if here.known_since != moved.known_since:
        here.windows, here.inventory = moved.windows, moved.inventory
        # What it has found here is newer. The fleet stage keeps the older alerts open meanwhile.
        if not here.facts:
            here.fact_detectors, here.facts, here.known_since = moved.fact_detectors, moved.facts, moved.known_since
            here.note_record()
    return here
