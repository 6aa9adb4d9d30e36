"""Fits the forecasts of a cluster of any size into records."""

from collections.abc import Iterable

from pydantic_core import to_json

from gpuvigil.schemas.base import MAX_RECORD_BYTES
from gpuvigil.schemas.health import Forecast, ForecastPage, Ranking

_PAGE_HEADER_BYTES = 100


def with_forecasts(ranking: Ranking, forecasts: Iterable[Forecast]) -> list[Ranking]:
    """The same ranking once for each page, which a reader that knows no forecasts takes for a repeat."""
    room, size = MAX_RECORD_BYTES - len(ranking.encode()) - _PAGE_HEADER_BYTES, 0
    pages: list[list[Forecast]] = [[]]
    for forecast in forecasts:
        length = len(to_json(forecast, exclude_none=True)) + 1
        if (size := size + length) > room:
            pages.append([])
            size = length
        pages[-1].append(forecast)
    return [
        ranking.model_copy(update={"forecasts": ForecastPage(page=page, pages=len(pages), gpus=gpus)})
        for page, gpus in enumerate(pages)
    ]
