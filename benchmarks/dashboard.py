"""How long each page's data takes, over HTTP, at 10,000 GPUs with a day of history. It prints Markdown."""

import argparse
import tempfile
import time
import zlib
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median

import requests

from benchmarks.results_page import show
from benchmarks.speed import fleet
from gpuvigil.dashboard.server import start_dashboard
from gpuvigil.history.database import Database
from gpuvigil.history.present import ReceivedSummary
from gpuvigil.history.readings import BUILT_IN
from gpuvigil.history.settings import DashboardSettings
from gpuvigil.history.store import Store
from gpuvigil.models.engine import Engine
from gpuvigil.net.listening import LOOPBACK, Address
from gpuvigil.net.monitor import Monitor
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.telemetry import Gpu
from gpuvigil.schemas.timeline import WINDOW_S, as_recording
from gpuvigil.schemas.units import DAY_S

SIMULATED_GPUS, COPIES = 1000, 10
SIMULATED_S = 300
WHOLE_FLEET = "job-of-half-the-fleet"
PAST_JOBS, PAST_ALERTS = 1_000_000, 50_000
REPEATS = 5
_STEADY = ("memory_total_bytes", "pcie_link_generation", "pcie_link_width", "nvlink_links_up", "ecc_corrected_per_s")


def copies(summary: Summary) -> Iterator[Summary]:
    """Copies of a node's summary under other names. The first five share one job."""
    for copy in range(COPIES):
        job = WHOLE_FLEET if copy < COPIES / 2 else None
        gpus = [
            gpu.model_copy(update={"jobs": [job or f"{copy}{each}" for each in gpu.jobs or [""]], **_ids(gpu, copy)})
            for gpu in summary.gpus
        ]
        steps = [each.model_copy(update={"job": job or f"{copy}{each.job}"}) for each in summary.steps or ()]
        jobs = [each.model_copy(update={"id": job or f"{copy}{each.id}"}) for each in summary.jobs or ()]
        labels = {"rack": f"{copy}{summary.labels['rack']}"}
        yield summary.model_copy(
            update={"node": f"{summary.node}{copy or ''}", "gpus": gpus, "steps": steps, "labels": labels, "jobs": jobs}
        )


def _ids(gpu: Gpu, copy: int) -> dict[str, str]:
    return {"uuid": f"{gpu.uuid}{copy}", "serial": f"165{zlib.crc32(f'{gpu.uuid}{copy}'.encode()):010}"}


def add_a_year(store: Store) -> None:
    """What a search looks through: jobs and alerts that have ended."""
    store.db.rows(
        f"""INSERT INTO jobs BY NAME
        SELECT 'bench' AS cluster, (1000000 + range)::TEXT AS name, name AS workload, name AS stem,
            'user' || hash(range) % 500 AS owner, $now - {DAY_S} * (366 - 364 * range / {PAST_JOBS}) AS first_at,
            first_at + 3600 AS last_at, floor(first_at / {DAY_S}) AS day FROM range({PAST_JOBS})""",
        now=time.time(),
    )
    store.db.rows(
        f"""INSERT INTO alerts SELECT one.* REPLACE (md5(range::TEXT)[:16] AS id, 'resolved' AS state,
            started_at - 600 * range AS started_at, time - 600 * range AS time)
        FROM (FROM alerts LIMIT 1) one, range({PAST_ALERTS})"""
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
    noisy = {"windows": BUILT_IN.keys() - set(_STEADY), "steps": ("step_s", "compute_s", "tokens_per_s")}
    for table, columns in noisy.items():
        store.db.rows(f"CREATE TABLE last AS FROM {table}; DELETE FROM {table}")
        noise = ", ".join(f"round({name} * (0.97 + 0.03 * random()), 3) AS {name}" for name in columns)
        shifted = ", ".join(f"{name} - {WINDOW_S} * range AS {name}" for name in ("time", "last_at"))
        for first in range(round(DAY_S / WINDOW_S), 0, -120):
            earlier = f"SELECT last.* REPLACE ({shifted}, {noise}) FROM last"
            store.db.rows(f"INSERT INTO {table} {earlier}, range({first - 120}, {first}) ORDER BY time, node")
        store.db.rows("DROP TABLE last")
    store.db.rows("INSERT INTO unrolled SELECT DISTINCT cluster, floor(time / 3600) * 3600 FROM windows")
    store.db.rows(f"UPDATE jobs SET first_at = first_at - {DAY_S}")
    add_a_year(store)
    store.roll_up()
    store.db.rows("CHECKPOINT")
    return storing_s


def measure(store: Store, url: str) -> Iterator[tuple[str, list[float]]]:
    alert = store.present.alerts_of("bench")[0]
    small = store.db.row("SELECT max(job) AS job FROM steps WHERE job != $large", large=WHOLE_FLEET)["job"]
    for name, path, query in (
        ("Fleet", "/page/fleet", {}),
        ("Alert, open for a day", "/page/alert", {"id": alert.id}),
        ("Search for a node", "/page/search", {"q": alert.subjects[0].node}),
        ("Search for a job of last year", "/page/search", {"q": "1012345"}),
        ("Search for `1`, which nearly all names have", "/page/search", {"q": "1"}),
        ("Node", "/page/node", {"node": alert.subjects[0].node}),
        ("GPU", "/page/gpu", {"node": alert.subjects[0].node, "gpu": 0}),
        ("Job of 64 GPUs", "/page/job", {"job": small}),
        ("Job of 5,000 GPUs", "/page/job", {"job": WHOLE_FLEET}),
        ("User", "/page/user", {"user": "vision"}),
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
        lines = [
            f"{rows:,} rows, {path.stat().st_size / 1e9:.2f} GB. Storing 30 s of the fleet: {storing_s:.2f} s.\n",
            f"| With a range of one day | Median of {REPEATS}, s | Slowest, s |\n|---|---|---|",
            *(f"| {page} | {median(times):.2f} | {max(times):.2f} |" for page, times in measure(history, server.url)),
        ]
        show("dashboard", lines)
        if stays:
            print(server.url, flush=True)
            time.sleep(DAY_S)
