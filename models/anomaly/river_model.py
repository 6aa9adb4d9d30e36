"""River's half-space trees, or whichever of its detectors the config names."""

from collections.abc import Callable, Sequence
from functools import cache
from inspect import signature
from typing import Any

import numpy as np

from gpuvigil.models.anomaly.trees import Forests, Splits
from gpuvigil.models.core.arrays import Floats
from gpuvigil.models.settings import AnomalySettings
from gpuvigil.schemas.errors import InputError

WINDOW = 250
# The trees split this range of each signal.
REACH = 6.0

# From points to their scores, with a column for each group of signals that is scored apart.
Scorer = Callable[[Floats], Floats]


def build_model(settings: AnomalySettings, signals: int) -> Any:
    # River takes a second to load, and a run with no loaded GPU never needs it.
    from river import anomaly, base

    models = {name: getattr(anomaly, name) for name in anomaly.__all__}
    models = {name: model for name, model in models.items() if issubclass(model, base.AnomalyDetector)}
    if settings.model not in models:
        raise InputError(f"Bad setting: anomaly.model must be one of {', '.join(sorted(models))}.")
    model = models[settings.model]
    defaults: dict[str, Any] = {"seed": 0} if "seed" in signature(model).parameters else {}
    if model is anomaly.HalfSpaceTrees:
        defaults |= {"n_trees": 15, "window_size": WINDOW, "limits": dict.fromkeys(range(signals), (-REACH, REACH))}
    return model(**defaults | settings.parameters)


def check_model(settings: AnomalySettings) -> None:
    """Builds the model once, so that a wrong setting is refused at the start and not at the first loaded GPU."""
    points = np.eye(3)
    try:
        river_scorer(settings, points, [range(3)])(points)
    except (TypeError, ValueError, ArithmeticError, AttributeError, IndexError) as error:
        raise InputError(f"Bad setting: anomaly.parameters do not suit {settings.model}: {error}.") from None


def river_scorer(settings: AnomalySettings, reference: Floats, groups: Sequence[Sequence[int]]) -> Scorer:
    """Half-space trees score by their last full window, so a model is rebuilt from the reference and never stored."""
    if settings.model == "HalfSpaceTrees":
        forests = Forests([(group, _splits(settings.model_dump_json(), len(group))) for group in groups], reference)
        # Scores crowd toward 1. The logarithm of the mass tells the rare from the unseen.
        return lambda points: -np.log(1 - forests.score(points))
    model = build_model(settings, reference.shape[1])
    for point in reference.tolist():
        model.learn_one(dict(enumerate(point)))
    return lambda points: np.array([[model.score_one(dict(enumerate(point)))] for point in points.tolist()], float)


@cache
def _splits(settings: str, signals: int) -> Splits:
    """They are drawn without looking at the data, so all groups of one size can share them."""
    model = build_model(AnomalySettings.model_validate_json(settings), signals)
    model.learn_one(dict.fromkeys(range(signals), 0.0))
    return Splits.of(model)
