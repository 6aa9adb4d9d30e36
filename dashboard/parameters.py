"""The routes' query parameters, with their limits and their text in the OpenAPI document."""

from typing import Annotated, Any

from fastapi import Depends, Query, Request

from gpuvigil.history.store import Store
from gpuvigil.schemas.base import LATEST
from gpuvigil.schemas.units import DAY_S

_LATEST_S = LATEST.timestamp() - DAY_S
_UNBOUNDED = 2**62
# Each numeric parameter runs from 0 to this.
MAXIMA: dict[str, float] = {
    "span": 20 * 365 * DAY_S,
    "gpu": _UNBOUNDED,
    "min_free_bytes": _UNBOUNDED,
    "limit": _UNBOUNDED,
    "since": _LATEST_S,
    "until": _LATEST_S,
}


class OutOfRangeError(Exception):
    def __init__(self, name: str, maximum: float) -> None:
        super().__init__(f"The parameter {name} must be a number from 0 to {maximum:g}.")


def _number(name: str, description: str) -> Any:
    return Query(ge=0, le=MAXIMA[name], allow_inf_nan=False, description=description)


async def _store(request: Request) -> Store:
    store: Store = request.app.state.store
    return store


History = Annotated[Store, Depends(_store)]

Cluster = Annotated[str | None, Query(description="Only this cluster. Default: all.")]
PerGpu = Annotated[bool, Query(description="Whether to include the series of each GPU.")]
ModelPattern = Annotated[str, Query(description="A shell pattern for the GPU's model, such as `*H100*`.")]
MinFreeBytes = Annotated[float, _number("min_free_bytes", "Only GPUs with at least this much free memory.")]
Limit = Annotated[float | None, _number("limit", "At most this many GPUs. Default: all.")]
Since = Annotated[float | None, _number("since", "In seconds since 1970. Default: 7 days before `until`.")]
Until = Annotated[float | None, _number("until", "In seconds since 1970. Default: now.")]
Span = Annotated[float, _number("span", "The time range in seconds, or 0 for the page's default.")]
Unallocated = Annotated[
    bool, Query(description="False also lists the GPUs that are in use, for sites that share them.")
]
GpuIndex = Annotated[float, _number("gpu", "The index that nvidia-smi shows.")]


def clusters_of(store: Store, cluster: str | None) -> list[str]:
    return [cluster] if cluster else store.clusters()
