"""The user's options for reading a recording."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, tzinfo
from enum import StrEnum

from gpuvigil.schemas.site_metrics import SiteMetric


class DateOrder(StrEnum):
    DAY_FIRST = "dmy"
    MONTH_FIRST = "mdy"


@dataclass(frozen=True)
class ReadOptions:
    cluster: str | None = None
    node: str | None = None
    zone: tzinfo = UTC
    date_order: DateOrder | None = None
    columns: tuple[str, ...] = ()  # for a file with no header
    renames: Mapping[str, str] = field(default_factory=dict)  # maps a heading to a name that gpuvigil knows
    start: str | None = None  # of a file with no dates
    interval_s: float | None = None  # of a file with no times
    site_metrics: Mapping[str, SiteMetric] = field(default_factory=dict)
