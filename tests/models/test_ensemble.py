import numpy as np
import pytest

from gpuvigil.models.anomaly.cohort import FIRST_THRESHOLD
from gpuvigil.models.anomaly.ensemble import Ensemble
from gpuvigil.models.anomaly.river_model import WINDOW, build_model, river_scorer
from gpuvigil.models.settings import AnomalySettings

SETTINGS = AnomalySettings()


def ensemble_of(reference):
    signals = reference.shape[1]
    groups = [range(start, start + 2) for start in range(0, signals, 2)]
    return Ensemble(SETTINGS, reference, [f"s{n}" for n in range(signals)], groups)


@pytest.mark.parametrize("parameters", [{}, {"n_trees": 4, "height": 5, "seed": 9}])
def test_the_trees_on_arrays_give_rivers_own_scores(parameters):
    settings, rng = AnomalySettings(parameters=parameters), np.random.default_rng(0)
    reference, points = rng.normal(0, [1, 2, 0.3, 1, 4], (WINDOW, 5)), rng.normal(0, 3, (60, 5))
    groups = [[4, 0, 2], [1, 3]]

    ours = 1 - np.exp(-river_scorer(settings, reference, groups)(points))

    for scores, group in zip(ours.T, groups, strict=True):
        model = build_model(settings, len(group))
        for point in reference[:, group]:
            model.learn_one(dict(enumerate(point)))
        assert scores == pytest.approx([model.score_one(dict(enumerate(point))) for point in points[:, group]])


def test_a_shift_in_one_signal_of_many_is_found_and_sound_points_are_not():
    rng = np.random.default_rng(0)
    ensemble = ensemble_of(rng.normal(0, 0.7, (WINDOW, 24)))

    assert (ensemble.score(8 * np.eye(24)) > FIRST_THRESHOLD).all()
    assert (ensemble.score(rng.normal(0, 1, (2000, 24))) < FIRST_THRESHOLD).mean() > 0.99


def test_ordinary_values_that_never_go_together_are_found():
    together = np.random.default_rng(0).normal(0, 4, (WINDOW, 1)) * [1, 1]

    alike, opposed = ensemble_of(together).score(np.array([[7.0, 7.0], [7.0, -7.0]]))

    assert alike < FIRST_THRESHOLD / 2
    assert opposed > FIRST_THRESHOLD


def test_only_the_trees_see_that_no_gpu_has_been_between_two_usual_states():
    """Each of two signals is either high or low. To the other models, the middle is the most ordinary place."""
    corners = np.random.default_rng(0).choice([-4.0, 4.0], (WINDOW, 2))
    usual, between = ensemble_of(corners).score(np.array([[4.0, 4.0], [0.0, 4.0]]))

    assert between > usual


def test_a_model_that_has_learned_nothing_scores_all_the_same():
    calm, strange = ensemble_of(np.zeros((WINDOW, 6))).score(np.array([[0.5] * 6, [0, 0, 5, 0, 0, 0]]))

    assert calm < 1 < FIRST_THRESHOLD < strange
