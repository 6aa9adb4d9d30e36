"""How long each page's data takes, over HTTP, at 10,000 GPUs with a day of history. It prints Markdown."""

import argparse
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

import requests

from benchmarks.speed import fleet
from gpuvigil.dashboard.database import Database
from gpuvigil.dashboard.present import ReceivedSummary
from gpuvigil.dashboard.rows import READINGS
from gpuvigil.dashboard.settings import DashboardSettings
from gpuvigil.dashboard.store import DAY_S, Store
from gpuvigil.listening import LOOPBACK, Address
from gpuvigil.models.engine import Engine
from gpuvigil.monitor import Monitor
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.timeline import WINDOW_S, as_recording
from gpuvigil.web import start_dashboard

SIMULATED_GPUS, COPIES = 1000, 10
SIMULATED_S = 300
WHOLE_FLEET = "job-of-half-the-fleet"
REPEATS = 5
_STEADY = ("memory_total_bytes", "pcie_generation", "pcie_width", "nvlinks_up", "corrected_errors_per_s")


def copies(summary: Summary) -> Iterator[Summary]:
    """Copies of a node's summary under other names. The first five share one job."""
    for copy in range(COPIES):
        job = WHOLE_FLEET if copy < COPIES / 2 else None
        gpus = [
            gpu.model_copy(update={"jobs": [job or f"{copy}{each}" for each in gpu.jobs or [""]]})
            for gpu in summary.gpus
        ]
        steps = [each.model_copy(update={"job": job or f"{copy}{each.job}"}) for each in summary.steps or ()]
        labels = {"rack": f"{copy}{summary.labels['rack']}"}
        yield summary.model_copy(
            update={"node": f"{summary.node}{copy or ''}", "gpus": gpus, "steps": steps, "labels": labels}
        )


def fill(store: Store) -> float:
    """Stores the engine's last window, repeated with noise for a day. Returns the seconds that one window took."""
    start = datetime.fromtimestamp(time.time() // WINDOW_S * WINDOW_S, UTC) - timedelta(seconds=SIMULATED_S)
    engine = Engine()
    alerts = engine.process(as_recording(fleet.records(SIMULATED_GPUS, SIMULATED_S, start), "bench"))
    last = [
        ReceivedSummary(each, time.time() + DAY_S)
        for own in {each.node: each for each in engine.summaries}.values()
        for each in copies(own)
    ]
    # Open since the day began, which makes for the longest chart.
    store.add(alerts=[alert.model_copy(update={"started_at": start - timedelta(seconds=DAY_S)}) for alert in alerts])
    began_at = time.perf_counter()
    store.add(last)
    storing_s = time.perf_counter() - began_at
    noisy = {"windows": READINGS.keys() - set(_STEADY), "steps": ("step_s", "compute_s", "tokens_per_s")}
    for table, columns in noisy.items():
        store.db.rows(f"CREATE TABLE last AS FROM {table}; DELETE FROM {table}")
        noise = ", ".join(f"round({name} * (0.97 + 0.03 * random()), 3) AS {name}" for name in columns)
        for first in range(round(DAY_S / WINDOW_S), 0, -120):
            earlier = f"SELECT last.* REPLACE (time - {WINDOW_S} * range AS time, {noise}) FROM last"
            store.db.rows(f"INSERT INTO {table} {earlier}, range({first - 120}, {first}) ORDER BY time, node")
        store.db.rows("DROP TABLE last")
    store.db.rows("INSERT INTO unrolled SELECT DISTINCT cluster, floor(time / 3600) * 3600 FROM windows")
    store.roll_up()
    store.db.rows("CHECKPOINT")
    return storing_s


def measure(store: Store, url: str) -> Iterator[tuple[str, list[float]]]:
    alert = store.present.alerts_of("bench")[0]
    small = store.db.row("SELECT max(job) AS job FROM steps WHERE job != $large", large=WHOLE_FLEET)["job"]
    for name, path, query in (
        ("Fleet", "/page/fleet", {}),
        ("Alert, open for a day", "/page/alert", {"id": alert.id}),
        ("GPU", "/page/gpu", {"node": alert.subjects[0].node, "gpu": 0}),
        ("Job of 64 GPUs", "/page/job", {"job": small}),
        ("Job of 5,000 GPUs", "/page/job", {"job": WHOLE_FLEET}),
        ("Capacity", "/page/capacity", {}),
        ("`/api/v1/gpus/free`", "/api/v1/gpus/free", {}),
        ("`/metrics`", "/metrics", {}),
    ):
        seconds = []
        for _ in range(REPEATS):
            began_at = time.perf_counter()
            requests.get(url + path, query | {"span": DAY_S}, timeout=60).raise_for_status()
            seconds.append(time.perf_counter() - began_at)
        yield name, seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stay", action="store_true", help="Go on serving afterwards, for a look in a browser.")
    stays = parser.parse_args().stay
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "history.duckdb")
        history = Store(Database.open(path), DashboardSettings(gpu_hour_prices={"*": 2}))
        storing_s = fill(history)
        server = start_dashboard(history, Monitor("bench", None), Address(LOOPBACK, 0), None, or_any_port=False)
        rows = history.db.row("SELECT count() AS count FROM windows")["count"]
        print(f"{rows:,} rows, {path.stat().st_size / 1e9:.2f} GB. Storing 30 s of the fleet: {storing_s:.2f} s.\n")
        print(f"| With a range of one day | Median of {REPEATS}, s | Slowest, s |\n|---|---|---|")
        for page, timings in measure(history, server.url):
            print(f"| {page} | {median(timings):.2f} | {max(timings):.2f} |", flush=True)
        if stays:
            print(server.url, flush=True)
            time.sleep(DAY_S)
