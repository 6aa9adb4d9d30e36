import time
from contextlib import closing

import duckdb
import pytest

from gpuvigil import GpuvigilError
from gpuvigil.history.database import Database
from gpuvigil.history.present import ReceivedSummary
from gpuvigil.history.settings import DashboardSettings
from gpuvigil.history.store import Store
from gpuvigil.models.engine import Engine
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.health import Heartbeat
from tests.dashboard.history import T0, figures, get, opened, page, window
from tests.support.commands import error_of
from tests.support.scenes import DAY, HOUR, alerts_of, scene


def test_costs_match_a_case_worked_out_on_paper():
    """Two hours. An H100 costs 3 an hour and an A100 costs 1; a T4 has no price.

    GPU 0, H100: job a works for 1 h at 600 W, is starved for 0.5 h at 200 W, and idles for 0.5 h at 100 W.
    GPU 1, A100: jobs a and b share it for 2 h at 300 W.
    GPU 2, A100: no job, idle for 2 h at 50 W.
    GPU 3, T4:   job b works for 2 h at 70 W.

    vision (a): used 1 + 1 = 2 h, starved 0.5 h, idle 0.5 h; 3 + 1 + 1.5 + 1.5 = 7; 0.6 + 0.3 + 0.1 + 0.05 = 1.05 kWh.
    speech (b): used 1 + 2 = 3 h, of which 2 h have no price; 1; 0.3 + 0.14 = 0.44 kWh.
    nobody:     idle 2 h; 2; 0.1 kWh.
    """
    store = opened(gpu_hour_prices={"*H100*": 3, "A100": 1})
    phases = [(100, 600), (100, 600), (30, 200, "input_bound"), (0, 100)]
    others = [("A100", ["a", "b"], 90, 300), ("A100", None, 0, 50), ("T4", ["b"], 80, 70)]
    store.add(
        [window(T0 + 1800 * place, [("NVIDIA H100", ["a"], *phase), *others]) for place, phase in enumerate(phases)]
    )

    found = figures(store, T0, T0 + 2 * HOUR)

    measures = (
        "gpu_hours",
        "gpu_hours_used",
        "gpu_hours_starved",
        "gpu_hours_idle",
        "money",
        "money_idle",
        "energy_kwh",
    )
    assert [found["user", "vision", each] for each in measures] == [3, 2, 0.5, 0.5, 7, 1.5, 1.05]
    assert [found["job", "b", each] for each in measures] == [3, 3, 0, 0, 1, 0, 0.44]
    assert [found["cost", "", each] for each in measures] == [8, 5, 0.5, 2.5, 10, 3.5, 1.59]
    assert (found["model", "T4", "money"], found["cost", "", "gpu_hours_unpriced"]) == (None, 2)
    of_a = page(store, "job", job="a")["page"]["cost"]
    assert [of_a[f"money{use}"] for use in ("", "_used", "_starved", "_idle")] == [7, 4, 1.5, 1.5]
    assert page(store, "capacity")["page"]["total"]["money"] == 10
    assert figures(store, T0 + 2 * HOUR, T0 + 4 * HOUR, "previous") == found


def test_a_record_that_comes_again_counts_once_whenever_it_comes(tmp_path):
    windows = [window(T0 + 1800 * place, [("A100", ["a"], 90, 300)]) for place in range(4)]
    (firing,) = alerts_of(scene(2, xids={1: [(0, 48)]}))
    closed = firing.model_copy(update={"revision": 1, "state": "resolved", "resolution": "false_alarm"})
    first = opened(tmp_path / "history")
    first.add([windows[2], windows[0], windows[2]], [firing, closed])
    first.roll_up()
    first.db.close()

    second = opened(tmp_path / "history")
    second.add(windows, [firing])
    second.add(windows, [closed, firing])

    found = figures(second, T0, T0 + DAY)
    assert [
        found["cost", "", "gpu_hours"],
        found["alerts", "xid", "fired"],
        found["alerts", "xid", "marked_false"],
    ] == [2, 1, 1]
    assert second.present.open_alerts == {}


@pytest.mark.system
def test_windows_expire_into_hours_and_those_expire_too_and_a_trend_is_projected():
    store = opened(keep_windows_days=2, keep_hours_days=10)
    windows = [window(T0 + HOUR * hour, [("A100", None, 30 + hour / 24, 100)], seconds=HOUR) for hour in range(12 * 24)]
    store.add(windows)

    store.expire()
    store.add(windows)

    assert store.db.row("SELECT count() AS count FROM windows")["count"] == 2 * 24
    assert figures(store, T0, T0 + 12 * DAY)["cost", "", "gpu_hours"] == 10 * 24
    assert (
        len(
            [
                *filter(
                    None,
                    page(store, "gpu", node="n1", gpu="0", span=str(9 * DAY))["page"]["charts"][0]["lines"][0][
                        "values"
                    ],
                )
            ]
        )
        == 9 * 24
    )
    projection = page(store, "capacity")["page"]["projection"]
    assert (projection["points_per_week"], projection["full_in_days"]) == pytest.approx((7, 48), abs=0.1)


def test_a_node_that_stopped_reporting_is_stale_and_not_free():
    store, now, gpus = opened(), time.time(), [("A100", None, 0, 50)]
    store.add([window(now - 40, gpus, "fresh", 30), window(now - 900, gpus, "silent", 30)])

    fleet = page(store, "fleet")

    assert {node["name"]: node["is_stale"] for node in fleet["page"]["racks"][0]["nodes"]} == {
        "fresh": False,
        "silent": True,
    }
    assert fleet["blind"]["cause"] == "no heartbeat has come from the workers"
    assert [each["node"] for each in get(store, "/api/v1/gpus/free")["gpus"]] == ["fresh"]


def test_an_empty_history_answers_every_page():
    assert [page(opened(), name)["page"] is not None for name in ("fleet", "capacity")] == [True, True]


def test_a_file_of_a_later_release_or_of_something_else_is_refused_and_left_alone(tmp_path):
    opened(tmp_path / "later").db.close()
    for name, change in (
        ("later", "UPDATE gpuvigil SET version = version + 1"),
        ("other", "CREATE TABLE theirs (x INT)"),
    ):
        with closing(duckdb.connect(tmp_path / name)) as connection:
            connection.execute(change)
    (tmp_path / "damaged").write_bytes(b"x" * 20_000)

    for name, cause in (("later", "Upgrade"), ("other", "not a history"), ("damaged", "Cannot open")):
        with pytest.raises(GpuvigilError, match=cause):
            Database.open(tmp_path / name)
    assert (tmp_path / "damaged").read_bytes() == b"x" * 20_000


def test_a_jobs_own_numbers_and_names_cannot_stop_the_history():
    store, name = opened(), "nul\0 \\ \U0001f600"
    steps = [
        {"job": name, "count": 1, "step_s": 1e-300, "loss": loss, "tokens_per_s": 9e17} for loss in (1e308, 1.7e308)
    ]
    store.add([window(T0, [("A100", [name], 90, 300)], node=name, steps=steps)])
    store.roll_up()

    job = page(store, "job", job=name)["page"]

    assert (job["job"], job["gpus"]["rows"][0]["node"]) == (name, name)


def test_an_alert_is_shown_on_its_own_gpu_after_the_indices_have_shifted():
    (alert,) = alerts_of(scene(60, xids={5: [(1, 48)]}))
    engine = Engine()
    alerts_of(scene(100, lambda t, gpu: {"uuid": f"GPU-n1-{gpu + 1}"}, gpus=3, start=100), engine=engine)
    with closing(Database.open(None)) as database:
        store = Store(database, DashboardSettings())
        store.add([ReceivedSummary(each, 0) for each in engine.summaries], [alert])

        assert [each.gpu.uuid for each in store.present.gpus_of("default") if each.alerts] == ["GPU-n1-1"]


def with_readings(seen, **readings):
    features = seen.summary.features | {f"{name}.mean": values for name, values in readings.items()}
    return seen._replace(summary=seen.summary.model_copy(update={"features": features}))


def test_free_means_free():
    store, now = opened(), time.time()
    gpus = [("A100", jobs, pct, watts) for jobs, pct, watts in [(None, 0, 50), (["a"], 0, 50), (None, 0, 50)]]
    gpus += [("A100", None, None, watts) for watts in (350, 50, None)]
    used = [0, 0, 78e9, 0, 0, 0]
    store.add([with_readings(window(now - 40, gpus, "live", 30), memory_used_bytes=used)])
    store.add([window(now - DAY, gpus[:1], "recorded", 30, recording="r", cluster="other")])

    def free(**query):
        return sorted((each["node"], each["gpu"]) for each in get(store, "/api/v1/gpus/free", **query)["gpus"])

    assert free() == [("live", 0), ("live", 4)]
    assert free(unallocated="false") == [*(("live", gpu) for gpu in range(6)), ("recorded", 0)]


@pytest.mark.parametrize("ahead_s", [-90 * DAY, 2 * HOUR])
def test_an_import_decides_nothing_about_a_live_node(ahead_s):
    store, now, gpus = opened(), time.time(), [("A100", None, 0, 50)]
    (imported,) = alerts_of(scene(2, gpus=1, xids={1: [(0, 48)]}))
    store.add([window(now - 40, gpus, seconds=30)], health=[Heartbeat(time=utc(now), partition=0, partitions=1)])

    store.add([window(now + ahead_s, [("A100", ["a"], 99, 400)], seconds=30, recording="r")], [imported])

    assert [each["recorded"] for each in get(store, "/api/v1/alerts")["alerts"]] == [True]
    assert [each["fitness"] for each in get(store, "/api/v1/nodes")["nodes"]] == ["fit"]
    assert [each["verdict"] for each in get(store, "/api/v1/status")["clusters"]] == ["ok"]
    assert [each["health"] for each in get(store, "/api/v1/gpus/free")["gpus"]] == ["ok"]


def test_a_node_that_returns_with_a_retired_fault_is_unfit_from_its_first_window():
    store, now = opened(), time.time()
    (alert,) = alerts_of(scene(2, gpus=1, xids={1: [(0, 64)]}))
    ended = {"recorded": False, "state": "resolved", "resolution": "retired", "evidence": {"unrepaired": True}}
    store.add(alerts=[alert.model_copy(update=ended)])
    assert get(store, "/api/v1/nodes", cluster="default")["nodes"] == []

    store.add([window(now - 40, [("A100", None, 0, 50)], seconds=30)])

    assert [each["fitness"] for each in get(store, "/api/v1/nodes")["nodes"]] == ["unfit"]


@pytest.mark.parametrize("damage", ["overwritten", "cut short", "not a database"])
def test_a_damaged_file_is_one_line_that_says_what_to_do(tmp_path, damage):
    store = opened(path := tmp_path / "history")
    store.add([window(T0 + 1800 * n, [("A100", ["a"], 90, 300)] * 8) for n in range(200)])
    store.roll_up()
    store.db.close()
    whole = path.read_bytes()
    half = len(whole) // 2
    damaged = {
        "overwritten": whole[:half] + b"\xa5" * half,
        "cut short": whole[:half],
        "not a database": b"\xff" * half,
    }
    path.write_bytes(damaged[damage])

    line = error_of("report", "--history", path, "--since", "2026-01-01", status=1)

    assert "move it away" in line.lower()
    assert path.read_bytes() == damaged[damage]


def test_a_job_is_told_of_a_fault_though_a_later_revision_of_its_alert_no_longer_lists_its_node():
    (alert,) = alerts_of(scene(60, xids={30: [(0, 48)]}))
    elsewhere = [each.model_copy(update={"node": "n2"}) for each in alert.subjects]
    both = alert.model_copy(update={"subjects": alert.subjects + elsewhere})
    later = alert.model_copy(update={"subjects": elsewhere, "revision": 1, "time": utc(T0 + HOUR)})
    store = opened()
    store.add([window(T0, [("H100", ["a"], 90, 500)])], [both])
    store.add(alerts=[later])

    (record,) = get(store, "/api/v1/explain/job", job="a")["jobs"]

    assert (record["cause"], record["diagnosis"]["verdict"]) == ("hardware", "hardware")
    assert [(each["node"], each["gpu"]) for each in record["diagnosis"]["suspects"]] == [("n1", 0)]


def test_a_roll_up_that_runs_out_of_time_is_done_if_that_was_its_last_hour():
    store = opened()
    store.add([window(start, [("A100", ["a"], 90, 300)]) for start in (T0, T0 + 2 * HOUR)])

    assert [store.roll_up(limit_s=0) for _ in range(3)] == [False, True, True]
