"""What every reader of tables yields, and what it is told."""

from dataclasses import dataclass
from datetime import UTC, tzinfo
from enum import StrEnum
from typing import NamedTuple

# Values that are not metrics, but from which `assemble` derives one or an event.
MEMORY_FREE = "memory_free_bytes"
XID_GAUGE = "xid_gauge"


class Row(NamedTuple):
    """Some of one GPU's readings at one moment."""

    time: float
    node: str
    gpu: int
    labels: dict[str, str]  # any of uuid, pci, model, status, job and driver_version
    values: dict[str, float]


class DateOrder(StrEnum):
    DAY_FIRST = "dmy"
    MONTH_FIRST = "mdy"


@dataclass(frozen=True)
class ReadOptions:
    cluster: str | None = None
    node: str | None = None
    zone: tzinfo = UTC
    date_order: DateOrder | None = None


class BadLineError(ValueError):
    """This line is skipped and counted; the rest of the file is read."""
