"""Forecasts and their track record, in the API, the metrics and the pages."""

import time

import pytest
import requests
from playwright.sync_api import expect
from prometheus_client.parser import text_string_to_metric_families

from gpuvigil.schemas.base import utc
from gpuvigil.schemas.health import Ranking
from tests.dashboard.conftest import HOSTILE, serving
from tests.dashboard.test_history import get, opened, window
from tests.support.scenes import HOUR

RECORD = {
    "forecasts": 9000,
    "faults": 40,
    "warns_from": 0.5,
    "warnings": 25,
    "precision": 0.8,
    "precision_low": 0.61,
    "recall": 0.5,
    "base_rate": 0.004,
    "lift": 200,
    "calibration": [{"low": 0.5, "high": 1, "forecasts": 25, "predicted": 0.7, "observed": 0.8}],
    "needs_precision": 0.5,
    "alerting": True,
}


def ranking(age_s, page=None, risks=(), record=RECORD, **gpus):
    """With a page, each keyword is a node and the probability of its one GPU."""
    forecasts = [{"subject": {"node": node, "gpu": 0}, "probability": share} for node, share in gpus.items()]
    return Ranking(
        cluster="default",
        time=utc(time.time() // 60 * 60 - age_s),
        gpus=risks,
        track_record=record,
        forecasts=None if page is None else {"page": page, "pages": 2, "gpus": forecasts},
    )


def risk(node, probability, uuid=None):
    subject = {"node": node, "gpu": 0, "uuid": uuid}
    return {"subject": subject, "score": 9, "reasons": [HOSTILE], "probability": probability}


def filled(health, path=None):
    store = opened(path)
    store.add([window(time.time() - 30, [("A100", None, 0, 50)], node, 30) for node in ("a", "b", "c")])
    for entry in health:
        store.add(health=[entry])
    return store


def probabilities(store):
    return {each["node"]: each["failure_probability"] for each in get(store, "/api/v1/gpus")["gpus"]}


def test_each_gpu_has_its_latest_forecast_even_after_a_restart(tmp_path):
    first, latest = ranking(600, 0, a=0.1), ranking(0, risks=[risk("a", 0.6), risk("c", 0.9, uuid="its predecessor")])
    second = ranking(600, 1, b=0.002).model_copy(update={"time": first.time})
    store = filled([ranking(4 * HOUR, 0, c=0.3), first, second, ranking(300), latest], tmp_path / "history")

    assert probabilities(store) == {"a": 0.6, "b": 0.002, "c": None}
    store.db.close()
    assert probabilities(opened(tmp_path / "history")) == {"a": 0.6, "b": 0.002, "c": None}


def test_the_track_record_is_in_the_api_the_metrics_and_the_pages(page):
    with serving(filled([ranking(600, 0, b=0.002), ranking(0, risks=[risk("a", 0.6)])])) as url:
        (predictor,) = requests.get(f"{url}/api/v1/predictors", timeout=60).json()["predictors"]
        families = text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=60).text)
        metrics = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
        page.goto(f"{url}/#failures")

        assert (predictor["track_record"], predictor["too_short"]) == (RECORD, False)
        assert metrics["gpuvigil_gpu_failure_probability", "default", "0", "A100", "b"] == 0.002
        assert [metrics[f"gpuvigil_predictor_{each}", "default"] for each in ("recall_ratio", "lift")] == [0.5, 200]
        assert metrics["gpuvigil_predictor_calibration_observed_ratio", "default", "1", "0.5"] == 0.8
        likeliest = page.locator("section", has_text="Likeliest to fail")
        expect(likeliest.locator("tbody tr")).to_contain_text([f"60 %{HOSTILE}", "0.2 %"])
        expect(likeliest).to_contain_text("followed 80 % of 25 warnings, and 50 % of 40 hard faults had one")
        expect(page.locator("section", has_text="turned out")).to_contain_text("200times the base rate of 0.4 %")
        page.get_by_role("link", name="GPU 0 on a").click()
        expect(page.locator(".facts").first).to_contain_text(f"Hard fault in 72 h60 %Risk{HOSTILE}")


@pytest.mark.parametrize("record", [None, RECORD | {"warnings": 2, "precision": 1, "alerting": False}])
def test_a_short_record_is_called_unproven(record):
    (predictor,) = get(filled([ranking(0, record=record)]), "/api/v1/predictors")["predictors"]

    assert (predictor["too_short"], "unproven" in predictor["verdict"]) == (True, True)
