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
        {"node": gpu.summary.node, "gpu": gpu.gpu.index, "health": gpu.health}
        | {"probability": gpu.forecast.probability, "reasons": gpu.forecast.reasons}
        for gpu in present.gpus_of(cluster)
        if gpu.forecast and not gpu.is_stale
    ]
    return {
        "forecasts": view.lists.of_rows("forecasts", forecasts, _FORECAST, "probability DESC, node, gpu", LISTED),
        "predictor": predictor_of(cluster, present.rankings.get(cluster)),
        "survival": survival_of(view.store, cluster),
    }
