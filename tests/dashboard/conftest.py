import re
import secrets
import shutil
import time
from contextlib import contextmanager
from datetime import datetime, timedelta

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.collectors.feed import RecordingPublisher
from gpuvigil.dashboard.server import start_dashboard
from gpuvigil.net.listening import LOOPBACK, Address
from gpuvigil.net.monitor import Monitor
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.timeline import WINDOW_S
from gpuvigil.simulator.demo_faults import DEMO_FAULTS
from gpuvigil.simulator.faults import Fault
from gpuvigil.simulator.fleet import Fleet
from tests.support.commands import PATIENCE_S, Background, run
from tests.support.inbox import Inbox
from tests.support.servers import require
from tests.support.topics import wait_until_processed

HOSTILE = "<img src=x onerror=window.hit=1>'\";-- {x} </script>&ü"
SECONDS = 1500
# Of 24 GPUs that have since left, the first four failed.
REPAIR_LOG = "serial,node,installed,removed,failure,=batch\n" + "".join(
    f"S{n},old,2023-01-01,{f'2024-0{n + 1}-01,DBE' if n < 4 else '2024-07-01,'},={HOSTILE if n % 2 else 'b'}\n"
    for n in range(24)
)
expect.set_options(timeout=1000 * PATIENCE_S)


def renamed(record):
    """The node that runs hot has a hostile name, and so have its job and that job's owner."""
    if record.node != "sim-002":
        return record
    gpus = [gpu.model_copy(update={"jobs": [HOSTILE]}) for gpu in record.gpus]
    about = {"jobs": [{"id": HOSTILE, "user": f"={HOSTILE}"}], "processes": [{"gpu": 5, "pid": 7, "name": HOSTILE}]}
    return record.model_validate(record.model_dump() | {"node": HOSTILE, "gpus": gpus} | about)


def fits(page):
    return page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@contextmanager
def serving(store, token=None):
    """Yields the address of a server in this process, with no Kafka behind it."""
    monitor = Monitor("test", None, stale_after_s=3600)
    monitor.note_progress()
    server = start_dashboard(store, monitor, Address(LOOPBACK, 0), token, or_any_port=False)
    try:
        yield server.url
    finally:
        server.shutdown()


class Served:
    def __init__(self, command, env, collector, worker, repair_log):
        self.command, self.env, self.collector, self.worker, self.repair_log = (
            command,
            env,
            collector,
            worker,
            repair_log,
        )
        self.prefix = env["GPUVIGIL_TOPIC_PREFIX"]
        self.url = command.wait_for(lambda: re.search(r"dashboard is at (\S+)\.", command.stderr))[1]

    def get(self, path, **query):
        return requests.get(self.url + path, query, timeout=PATIENCE_S)

    def ranked_at(self):
        times = [each["time"] for each in self.get("/api/v1/predictors").json()["predictors"] if each["time"]]
        return max(map(datetime.fromisoformat, times), default=None)


@pytest.fixture(scope="module")
def served(shared_kafka, tmp_path_factory):
    """`serve`, on a simulated fleet that has been through a worker. Its last four nodes train together."""
    kafka, prefix = shared_kafka, f"served-{secrets.token_hex(4)}"
    env = {
        "GPUVIGIL_BROKERS": kafka.plain,
        "GPUVIGIL_TOPIC_PREFIX": prefix,
        "GPUVIGIL_PARTITIONS": 3,
        "GPUVIGIL_CHECKPOINT_INTERVAL_S": 0.5,
        "GPUVIGIL_STATE_DIR": tmp_path_factory.mktemp("state"),
        "GPUVIGIL_GPU_HOUR_PRICES": '{"*": 2}',
        "GPUVIGIL_OTLP_INTERVAL_S": 2,
    }
    faults = [*DEMO_FAULTS, Fault("clock_lock", node=8, gpus=[1], start_s=600, seconds=3600, size=0.3)]
    # On the grid of windows, so that every run has the same ones.
    start = utc(time.time() // WINDOW_S * WINDOW_S - SECONDS)
    fleet = Fleet(80, 3, faults, start=start, gangs=[[6, 7, 8, 9]])
    (repair_log := tmp_path_factory.mktemp("log") / "repairs.csv").write_text(REPAIR_LOG, "utf-8")
    run("topics", env=env)
    with Inbox() as collector:
        worker = Background(tmp_path_factory.mktemp("command"), ["process"], env | {"PYTHONPROFILEIMPORTTIME": 1})
        # No more data comes, and it must stay fresh however long the tests take.
        fresh = {"gpuvigil.history.present": {"FRESH_S": 3600, "HEARTBEAT_LATE_S": 3600}}
        serve = ["serve", "--port", 0, "--otlp", collector.url]
        server = Background(tmp_path_factory.mktemp("command"), serve, env, constants=fresh)
        try:
            run("import-repairs", repair_log, "--cluster", "simulated", "--as-of", "2025-01-01", env=env)
            feed = RecordingPublisher(KafkaSettings(brokers=kafka.plain, topic_prefix=prefix))
            feed.publish_recording(map(renamed, fleet.records(SECONDS)), 3)
            feed.finish()
            wait_until_processed(kafka.plain, prefix)
            worker.kill()
            site = Served(server, env, collector, worker, repair_log)
            whole = pytest.approx(80 * SECONDS / 3600, rel=0.01)
            server.wait_for(lambda: site.ranked_at() == start + timedelta(seconds=SECONDS - 1))
            server.wait_for(lambda: site.get("/page/capacity").json()["page"]["total"]["gpu_hours"] == whole)
            yield site
        finally:
            worker.kill()
            server.kill()


@pytest.fixture(scope="module")
def browser():
    require("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, request):
    """It fails its test on an error that `browser_errors` does not name, injected markup, or a request elsewhere."""
    page, troubles = browser.new_page(), []
    page.set_default_timeout(1000 * PATIENCE_S)
    page.on("pageerror", troubles.append)
    page.on(
        "console",
        lambda message: (
            message.type in ("error", "warning") and "ERR_" not in message.text and troubles.append(message.text)
        ),
    )
    page.on(
        "request",
        lambda request: request.url.startswith(("http://127.0.0.1:", "file:")) or troubles.append(request.url),
    )
    yield page
    assert (page.evaluate("window.hit"), page.locator("img").count()) == (None, 0)
    expected = [pattern for mark in request.node.iter_markers("browser_errors") for pattern in mark.args]
    found = [str(trouble) for trouble in troubles if "Failed to fetch" not in str(trouble)]
    assert len(found) == len(expected), found
    assert all(map(re.search, expected, found)), found
    page.close()
