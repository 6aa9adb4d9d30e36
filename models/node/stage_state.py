"""What a partition's node stage keeps in its checkpoint."""

from typing import NamedTuple

from gpuvigil.models.core.diagnosis import Findings
from gpuvigil.models.core.gpu_state import Spans
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.core.window_buffer import WindowBuffer
from gpuvigil.models.node.clock import BrokerClock
from gpuvigil.models.node.node import NodeInfo, NodeKey
from gpuvigil.models.node.node_table import NodeTable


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
