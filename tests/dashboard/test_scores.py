"""Anomaly scores, from the engine to the history, the API, the metrics and the charts."""

import time

import pytest
import requests
from playwright.sync_api import expect
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from gpuvigil.dashboard.metrics import FleetMetrics
from gpuvigil.history.present import ReceivedSummary
from gpuvigil.models.engine import Engine
from gpuvigil.schemas.summaries import SUMMARY_ENTRY
from tests.dashboard.conftest import serving
from tests.dashboard.history import get, opened
from tests.support.commands import run
from tests.support.jobs import working
from tests.support.scenes import IDLE, MINUTE, alerts_of, scene


def records():
    """GPU 0's job slows, GPU 1's does not, and GPU 2 is idle."""

    def script(t, gpu):
        return IDLE if gpu == 2 else {"jobs": [f"j{gpu}"]} | working(0.75 if t > 30 * MINUTE and not gpu else 1, t)

    return list(scene(55 * MINUTE, script, gpus=3, step=20))


@pytest.fixture(scope="module")
def output():
    alerts = alerts_of(records(), engine=(engine := Engine()))
    scores = [SUMMARY_ENTRY.validate_json(page.encode()) for page in engine.scores()]
    return {"windows": [ReceivedSummary(s, time.time()) for s in engine.summaries], "alerts": alerts, "scores": scores}


def test_the_api_and_the_metrics_have_each_gpus_score_with_its_threshold_and_shares(output, tmp_path):
    store = opened(tmp_path / "history")
    store.add(**output)
    store.add(**output)
    assert store.db.row("SELECT count() AS rows FROM scores")["rows"] == 2 * len(output["windows"])
    store.db.close()
    store = opened(tmp_path / "history")

    slowed, steady, idle = get(store, "/api/v1/gpus")["gpus"]
    with serving(store) as url:
        families = text_string_to_metric_families(requests.get(f"{url}/metrics", timeout=60).text)
    metrics = {(s.name, s.labels.get("gpu"), s.labels.get("scorer")): s.value for f in families for s in f.samples}

    assert steady["anomaly_score"] < 2.5 < slowed["anomaly_threshold"] < slowed["anomaly_score"]
    assert slowed["anomaly_shares"] == {"residuals": 0, "own_past": 1}
    assert sum(steady["anomaly_shares"].values()) == pytest.approx(1)
    assert (idle["anomaly_score"], idle["anomaly_shares"]) == (None, {})
    assert metrics["gpuvigil_gpu_anomaly_score", "0", None] == slowed["anomaly_score"]
    assert metrics["gpuvigil_gpu_anomaly_threshold", "0", None] == slowed["anomaly_threshold"]
    assert metrics["gpuvigil_gpu_anomaly_share_ratio", "0", "own_past"] == 1
    assert ("gpuvigil_gpu_anomaly_score", "2", None) not in metrics


def test_the_metrics_text_is_what_the_prometheus_library_would_write(output):
    def families(text):
        return {
            each.name: (each.documentation, sorted(map(str, each.samples)))
            for each in text_string_to_metric_families(text.decode())
        }

    odd = output["windows"][-1].summary.model_copy(update={"node": 'a"b\\n\n{é}'})
    store = opened()
    store.add(**output | {"windows": [*output["windows"], ReceivedSummary(odd, time.time())]})
    metrics = FleetMetrics(store)

    written = families(b"".join(metrics.as_text()))

    assert written == families(generate_latest(metrics))
    assert [len(written[f"gpuvigil_gpu_{name}"][1]) for name in ("power_watts", "anomaly_share_ratio")] == [6, 4]


def test_the_pages_of_the_gpu_the_job_and_the_alert_draw_the_score(output, page):
    store = opened()
    store.add(**output)
    store.roll_up()

    with serving(store) as url:
        for address in ("gpu?node=n1&gpu=0", "job?job=j0", f"alert?id={output['alerts'][0].id}"):
            page.goto("about:blank")
            page.goto(f"{url}/#{address}")
            chart = page.locator("figure", has_text="Anomaly score")
            expect(chart).to_contain_text("ScoreBy its load and ranksBy its job's pastThreshold", use_inner_text=False)
            score, *_, threshold = chart.locator("line-plot").evaluate("plot => plot.spec.lines")
            above = [own > limit for own, limit in zip(score["values"], threshold["values"], strict=True) if limit]
            assert (above[0], above[-1]) == (False, True)


def test_a_replays_page_draws_the_scores_with_the_highest_first(tmp_path, page):
    (tmp_path / "run.jsonl").write_bytes(b"\n".join(record.encode() for record in records()))

    notes = run("replay", tmp_path / "run.jsonl", "--html", tmp_path / "run.html").stderr
    assert "throughput_drop" in next(line for line in notes.splitlines() if line.startswith("Checked"))
    page.goto((tmp_path / "run.html").as_uri())

    captions = page.locator("section", has_text="Anomaly scores, the highest first").locator("figcaption")
    expect(captions).to_have_text([f"Anomaly score of GPU {gpu} on n1" for gpu in (0, 1)])
