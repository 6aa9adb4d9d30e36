"""Moves a node, with all that is known of it, to another partition when the topic has grown."""

from base64 import b64decode, b64encode

from gpuvigil.models.core.gpu_state import Spans
from gpuvigil.models.core.snapshot import DamagedSnapshotError, SnapshotCodec
from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.node.node import Node
from gpuvigil.models.node.window_state import Rows
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.schemas.telemetry import Handover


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
    """A node's records can reach its new partition before its handover does."""
    if not here:
        return moved
    if here.known_since != moved.known_since:
        here.windows, here.inventory = moved.windows, moved.inventory
        # What it has found here is newer. The fleet stage keeps the older alerts open meanwhile.
        if not here.facts:
            here.fact_detectors, here.facts, here.known_since = moved.fact_detectors, moved.facts, moved.known_since
            here.note_record()
    return here
