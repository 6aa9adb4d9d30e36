"""The failures page: forecasts and their track record, spares, failure rates and survival curves."""

from gpuvigil.analysis.forecasts import predictor_of
from gpuvigil.analysis.survival.groups import survival_of
from gpuvigil.dashboard.pages.common import View
from gpuvigil.history.rows import Row

LISTED = 10

_FORECAST = {"node": "TEXT", "gpu": "INT", "health": "INT", "probability": "DOUBLE", "reasons": "TEXT[]"}


def failures_page(view: View) -> Row:
    present, cluster = view.store.present, view.cluster
    forecasts = [
        {"node": each.summary.node, "gpu": each.gpu.index, "health": each.health}
        | {"probability": each.forecast.probability, "reasons": each.forecast.reasons}
        for each in present.gpus_of(cluster)
        if each.forecast and not each.is_stale
    ]
    return {
        "forecasts": view.lists.of_rows("forecasts", forecasts, _FORECAST, "probability DESC, node, gpu", LISTED),
        "predictor": predictor_of(cluster, present.rankings.get(cluster)),
        "survival": survival_of(view.store, cluster),
    }
