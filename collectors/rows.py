"""The pieces that sources yield, for `assemble` to join into records. They hold only plain data."""

from typing import Any, NamedTuple

from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import MAX_GPUS_PER_NODE

# Values that are not metrics, but from which `assemble` derives one or an event.
MEMORY_FREE = "memory_free_bytes"
XID_GAUGE = "xid_gauge"
XID_COUNT = "xid_count:"  # and the code

# A GPU's parts, by their kind and id.
INSTANCE, PROCESS = "instance", "process"
Parts = dict[tuple[str, int], dict[str, Any]]


class Row(NamedTuple):
    """Some of one GPU's readings at one moment."""

    time: float
    node: str
    gpu: int
    labels: dict[str, str]  # any of uuid, pci, model, status, job and driver_version
    values: dict[str, float]
    parts: Parts | None = None


class LogLine(NamedTuple):
    """A line of a kernel log. One with no event only shows that time has passed."""

    time: float
    node: str
    event: dict[str, Any] | None


class WholeRecord(NamedTuple):
    time: float
    node: str
    json: str


Item = Row | LogLine | WholeRecord


class GpuIndices:
    """Numbers the GPUs of a source that names them only by UUID or address, as they first appear."""

    def __init__(self) -> None:
        self._by_node: dict[str, dict[str, int]] = {}

    def of(self, node: str, identity: str) -> int:
        indices = self._by_node.setdefault(node, {})
        if identity not in indices and len(indices) == MAX_GPUS_PER_NODE:
            raise too_many_gpus(node)
        return indices.setdefault(identity, len(indices))


def too_many_gpus(node: str) -> InputError:
    return InputError(f"{node} has more than {MAX_GPUS_PER_NODE} GPUs. If these are several nodes, add a host column.")
