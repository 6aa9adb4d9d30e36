"""River's half-space trees, or whichever of its detectors the config names."""

from inspect import signature
from typing import Any

import numpy as np

from gpuvigil.models.core.arrays import Floats
from gpuvigil.models.features.signals import SIGNALS
from gpuvigil.models.settings import AnomalySettings
from gpuvigil.schemas.errors import InputError

WINDOW = 250
# The trees split this range of each signal.
REACH = 6.0
RARE_QUANTILE = 0.9


def build_model(settings: AnomalySettings) -> Any:
    # River takes a second to load, and many runs never need it.
    from river import anomaly, base

    models = {name: getattr(anomaly, name) for name in anomaly.__all__}
    models = {name: model for name, model in models.items() if issubclass(model, base.AnomalyDetector)}
    if settings.model not in models:
        raise InputError(f"Bad setting: anomaly.model must be one of {', '.join(sorted(models))}.")
    model = models[settings.model]
    defaults: dict[str, Any] = {"seed": 0} if "seed" in signature(model).parameters else {}
    if model is anomaly.HalfSpaceTrees:
        defaults |= {"n_trees": 15, "window_size": WINDOW, "limits": dict.fromkeys(SIGNALS, (-REACH, REACH))}
    return model(**defaults | settings.parameters)


def check_model(settings: AnomalySettings) -> None:
    """So that a wrong setting is refused at the start, not at the first anomalous GPU."""
    try:
        RiverModel(settings, np.zeros((3, len(SIGNALS))))
    except (TypeError, ValueError, ArithmeticError, AttributeError) as error:
        raise InputError(f"Bad setting: anomaly.parameters do not suit {settings.model}: {error}.") from None


class RiverModel:
    """Half-space trees score by their last full window, so the model is rebuilt from it and never stored."""

    def __init__(self, settings: AnomalySettings, reference: Floats) -> None:
        self._model = build_model(settings)
        for point in reference:
            self._model.learn_one(_named(point))
        self._rare_above = float(np.quantile([self._score(point) for point in reference], RARE_QUANTILE))

    def finds_rare(self, point: Floats) -> bool:
        return self._score(point) > self._rare_above

    def _score(self, point: Floats) -> float:
        return float(self._model.score_one(_named(point)))


def _named(point: Floats) -> dict[str, float]:
    return dict(zip(SIGNALS, point.tolist(), strict=True))
