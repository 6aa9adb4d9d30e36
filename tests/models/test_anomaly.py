import pytest

from gpuvigil.schemas.errors import InputError
from tests.support.scenes import FOREVER, HOUR, LOCKED, MINUTE, alerts_of, between, heated, scene, story

DRAWS_LESS = heated(380)
ONLY_ANOMALY = [{"enabled": False}, {"kinds": ["anomaly"], "enabled": True}]


def test_what_no_named_detector_knows_is_a_ticket_that_names_what_moved():
    alerts = alerts_of(scene(45 * MINUTE, between(5 * MINUTE, 20 * MINUTE, [1], DRAWS_LESS), step=5))

    assert story(alerts) == [("anomaly", "info", [1]), ("anomaly", "recovered", [1])]
    assert alerts[0].evidence["features"][0] == "power"


def test_flat_input_is_not_anomalous():
    assert alerts_of(scene(3 * HOUR, lambda t, gpu: {"frozen": True}, step=10)) == []


@pytest.mark.parametrize("model", ["HalfSpaceTrees", "LODA", "LocalOutlierFactor"])
def test_it_stands_in_for_a_named_detector_that_is_off_with_any_river_model(model):
    records = scene(15 * MINUTE, between(0, FOREVER, [3], LOCKED), step=5)

    (alert,) = alerts_of(records, rules=ONLY_ANOMALY, anomaly={"model": model})

    assert (alert.kind, alert.subjects[0].gpu, alert.evidence["features"][0]) == ("anomaly", 3, "clock")


@pytest.mark.parametrize("anomaly", [{"model": "Oracle"}, {"parameters": {"trees": 3}}])
def test_a_wrong_model_is_refused_at_the_start(anomaly):
    with pytest.raises(InputError, match="anomaly"):
        alerts_of([], anomaly=anomaly)


def test_a_fleet_that_is_often_strange_is_held_to_the_budget():
    def count(budget):
        records = scene(5 * HOUR, lambda t, gpu: heated(420) if gpu == 1 and t % 1800 >= 1260 else {}, step=10)
        return len({alert.id for alert in alerts_of(records, anomaly={"alerts_per_100_gpu_days": budget})})

    assert count(budget=1000) == 10
    assert 0 < count(budget=0.5) <= 4
