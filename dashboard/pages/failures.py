"""The failures page: forecasts and their track record, spares, failure rates and survival curves."""

from heapq import nlargest

from gpuvigil.dashboard.forecasts import predictor_of
from gpuvigil.dashboard.pages.common import View
from gpuvigil.dashboard.present import HEALTH
from gpuvigil.dashboard.rows import Row

FORECASTS_SHOWN = 10


def failures_page(view: View) -> Row:
    present, cluster = view.store.present, view.cluster
    known = ((each.forecast, each.health) for each in present.gpus_of(cluster) if each.forecast and not each.is_stale)
    likeliest = nlargest(FORECASTS_SHOWN, known, key=lambda pair: pair[0].probability)
    return {
        "forecasts": [forecast.model_dump() | {"health": HEALTH[health]} for forecast, health in likeliest],
        "predictor": predictor_of(cluster, present.rankings.get(cluster)),
        "survival": view.store.survival.of(cluster),
    }
