import math
import random

import numpy as np
import pytest
from river import anomaly

from gpuvigil.models.anomaly.cohort import FIRST_THRESHOLD, Cohort
from gpuvigil.models.anomaly.online_model import LEAST_MASS, build_model, check_model, fit
from gpuvigil.models.anomaly.tail import Tail
from gpuvigil.models.settings import AnomalySettings
from gpuvigil.schemas.errors import InputError

NAMES = "a", "b", "c"


@pytest.mark.parametrize("parameters", [{}, {"n_trees": 4, "height": 5, "seed": 9}])
def test_the_trees_on_arrays_leave_the_mass_where_rivers_own_do(parameters):
    settings, rng = AnomalySettings(parameters=parameters), np.random.default_rng(0)
    reference, points = rng.normal(1, [0.02, 0.1, 0.3], (250, 3)), rng.normal(0.9, 0.2, (40, 3))
    model = build_model(settings, NAMES)
    for point in reference:
        model.learn_one(dict(zip(NAMES, point, strict=True)))

    def levels_left(point):
        paths = (tree.walk(dict(zip(NAMES, point, strict=True))) for tree in model.trees)
        return np.mean([sum(node.r_mass < LEAST_MASS for node in path) for path in paths])

    assert fit(settings, NAMES, reference)(points) == pytest.approx([levels_left(point) for point in points])


def test_to_the_trees_the_gap_between_two_usual_states_is_rare_and_the_rarer_state_is_not():
    rng = np.random.default_rng(0)
    reference = np.vstack([rng.normal(1, 0.01, (220, 3)), rng.normal(0.5, 0.01, (30, 3))])

    usual, rarer, gap = fit(AnomalySettings(), NAMES, reference)(np.array([[1.0] * 3, [0.5] * 3, [0.75] * 3]))

    assert max(usual, rarer) < 1
    assert gap > 5


def test_a_tail_gives_the_probability_of_scores_far_beyond_its_history():
    history = np.random.default_rng(0).exponential(3, 2000)

    assert Tail.of(history).rarity(3 * math.log(10) * np.arange(1, 6)) == pytest.approx(range(1, 6), rel=0.06)


def cohort_after(points):
    cohort = Cohort()
    for point in points:
        cohort.learn(cohort.points_of(NAMES, point[None], NAMES), np.array([True]))
    return cohort


def test_a_cohort_learns_which_of_its_signals_stray_and_which_do_not():
    history = np.random.default_rng(0).normal(0, [0.3, 2.5, 0.3], (100, 3))
    new, experienced = cohort_after(history[:0]), cohort_after(history)
    new.points_of(NAMES, history, NAMES)

    assert new.rarities(np.array([3.6, 5, 0]))[:2].tolist() == [
        pytest.approx(3.1, abs=0.1),
        pytest.approx(5.7, abs=0.1),
    ]
    quiet, noisy, _ = experienced.rarities(np.array([3.6, 5, 0]))
    assert noisy < FIRST_THRESHOLD / 2 < FIRST_THRESHOLD < quiet


class Unseeded:
    def learn_one(self, x):
        pass

    def score_one(self, x):
        return random.random()


REFUSED = {
    "GaussianScorer": "needs a target",
    "StandardAbsoluteDeviation": "needs a target",
    "PredictiveAnomalyDetection": "needs a target",
    "QuantileFilter": "sets a threshold",
    "ThresholdFilter": "sets a threshold",
    "OneClassSVM": "no higher than an ordinary one",
    "Oracle": "no detector of river.anomaly",
    "no.such:Module": "No module named",
    "pathlib:Path": "has no learn_one",
    f"{__name__}:Unseeded": "a restart would change",
}
WORKING = "HalfSpaceTrees", "LODA", "LocalOutlierFactor"


def test_every_detector_of_river_is_known_to_work_or_to_be_refused():
    assert set(anomaly.__all__) <= {*REFUSED, *WORKING}


@pytest.mark.parametrize(("model", "reason"), REFUSED.items())
def test_a_model_that_cannot_work_is_refused_with_the_reason(model, reason):
    with pytest.raises(InputError, match=f"anomaly.model cannot be {model}: .*{reason}"):
        check_model(AnomalySettings(model=model))


@pytest.mark.parametrize("parameters", [{"trees": 3}, {"height": 30}])
def test_parameters_that_do_not_suit_the_model_are_refused(parameters):
    with pytest.raises(InputError, match=r"anomaly\.parameters"):
        check_model(AnomalySettings(parameters=parameters))
