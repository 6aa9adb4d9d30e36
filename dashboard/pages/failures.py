"""The failures page: forecasts and their track record, spares, failure rates and survival curves."""

from heapq import nlargest

from gpuvigil.dashboard.forecasts import predictor_of
from gpuvigil.dashboard.pages.common import View
from gpuvigil.dashboard.rows import Row

FORECASTS_SHOWN = 10


def failures_page(view: View) -> Row:
    present, cluster = view.store.present, view.cluster
    forecasts = [each.forecast for each in present.gpus_of(cluster) if each.forecast and not each.is_stale]
    return {
        "forecasts": nlargest(FORECASTS_SHOWN, forecasts, key=lambda each: each.probability),
        "predictor": predictor_of(cluster, present.rankings.get(cluster)),
        "survival": view.store.survival.of(cluster),
    }
