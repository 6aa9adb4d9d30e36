"""What the catalogue says to store reaches the history and its charts, and so do a site's own metrics."""

import pytest

from gpuvigil.history.present import ReceivedSummary
from gpuvigil.history.readings import BUILT_IN, MAX_SITE_COLUMNS
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.engine import Engine
from gpuvigil.models.settings import DetectionSettings
from gpuvigil.schemas.metrics import METRICS
from gpuvigil.schemas.timeline import as_recording
from tests.dashboard.history import T0, opened, page, window
from tests.support.scenes import HOUR, scene


def stored(store, records, **settings):
    engine = Engine(Registry(DetectionSettings(**settings)))
    alerts = engine.process(as_recording(records, "test"))
    store.add([ReceivedSummary(summary, 0) for summary in engine.summaries], alerts)
    store.roll_up()
    return alerts


def first_lines(found):
    return {chart["title"]: set(chart["lines"][0]["values"]) - {None} for chart in found["page"]["charts"]}


def test_each_metric_that_the_catalogue_gives_a_history_is_stored():
    readings = {name: min(metric.high, 90) / 2 for name, metric in METRICS.items() if metric.history}
    stored(store := opened(), scene(300, lambda t, gpu: readings | {"utilization_pct": 99}, step=10, gpus=1))

    counts = store.db.row(f"SELECT {', '.join(f'count({column}) AS {column}' for column in BUILT_IN)} FROM hours")

    assert {BUILT_IN[column].metric for column, count in counts.items() if count} == readings.keys()


def test_a_sites_metric_has_a_history_and_a_chart_for_its_gpu_and_its_alert(tmp_path):
    config = {
        "metrics": {"flow_lpm": {}},
        "thresholds": [{"kind": "low_flow", "metric": "flow_lpm", "below": 2, "severity": "warning"}],
    }
    records = scene(900, lambda t, gpu: {"flow_lpm": 1.5 if t >= 300 else 4}, step=10, gpus=1)
    (alert,) = stored(store := opened(tmp_path / "history"), records, **config)
    store.db.close()
    store = opened(tmp_path / "history")

    assert first_lines(page(store, "gpu", node="n1", gpu=0))["flow_lpm"] == {4, 1.5}
    assert next(iter(first_lines(page(store, "alert", id=alert.id)).items())) == ("flow_lpm", {4, 1.5})
    assert store.db.row("SELECT site_flow_lpm FROM hours")["site_flow_lpm"] == pytest.approx(2.33, abs=0.05)


def test_a_summary_can_add_only_so_many_columns_and_only_with_plain_names():
    received, store = window(T0, [("H100", None, 50, 300)], seconds=HOUR), opened()
    names = ["x FLOAT; DROP TABLE alerts; --", "Upper", *(f"m{number}" for number in range(2 * MAX_SITE_COLUMNS))]
    features = received.summary.features | {f"{name}.mean": [1.0] for name in names}

    store.add([received._replace(summary=received.summary.model_copy(update={"features": features}))])
    store.roll_up()

    added = store.readings.keys() - BUILT_IN.keys()
    assert (len(added), {column[:6] for column in added}) == (MAX_SITE_COLUMNS, {"site_m"})
    assert store.db.row("SELECT power_w FROM hours") == {"power_w": 300}
