"""Fits the forecasts and the scores of a cluster of any size into records."""

from collections.abc import Iterable
from typing import TypeVar

from pydantic_core import to_json

from gpuvigil.schemas.base import MAX_RECORD_BYTES
from gpuvigil.schemas.health import Forecast, ForecastPage, Ranking
from gpuvigil.schemas.summaries import NodeScores, Scores

_PAGE_HEADER_BYTES = 100

Item = TypeVar("Item")


def with_forecasts(ranking: Ranking, forecasts: Iterable[Forecast]) -> list[Ranking]:
    """The same ranking once for each page, which a reader that knows no forecasts takes for a repeat."""
    pages = _pages(forecasts, len(ranking.encode()))
    return [
        ranking.model_copy(update={"forecasts": ForecastPage(page=page, pages=len(pages), gpus=gpus)})
        for page, gpus in enumerate(pages)
    ]


def paged(cluster: str, recording: str | None, nodes: Iterable[NodeScores]) -> list[Scores]:
    empty = Scores(cluster=cluster, recording=recording, nodes=[])
    return [empty.model_copy(update={"nodes": page}) for page in _pages(nodes, len(empty.encode()))]


def _pages(items: Iterable[Item], other_bytes: int) -> list[list[Item]]:
    room, size = MAX_RECORD_BYTES - other_bytes - _PAGE_HEADER_BYTES, 0
    pages: list[list[Item]] = [[]]
    for item in items:
        length = len(to_json(item, exclude_none=True)) + 1
        if (size := size + length) > room:
            pages.append([])
            size = length
        pages[-1].append(item)
    return pages
