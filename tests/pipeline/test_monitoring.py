import re
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

from gpuvigil.net.monitor import Monitor
from tests.support.commands import error_of
from tests.support.metrics import Metrics, address_of, get
from tests.support.servers import require
from tests.support.topics import read_json

ROOT = Path(__file__).parents[2]
LOOPBACK = "0100007F"


def listening_on(command):
    sockets = set()
    for descriptor in Path(f"/proc/{command.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            sockets.add(descriptor.readlink().name)
    rows = (line.split() for name in ("tcp", "tcp6") for line in Path("/proc/net", name).read_text().splitlines())
    return [row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]


def test_each_command_tells_of_its_health_and_the_heartbeat_comes_through(
    kafka, prefix, pipeline, start, fake_nvml, inbox
):
    require("promtool")
    env = pipeline | fake_nvml.env | {"GPUVIGIL_SOURCES_OFF": '["steps"]'}
    worker = start("process", env=env)
    worker.wait_for_log("Processing")
    quiet = start("alerts", env=env)
    others = [("watch",), ("notify", "--dead-man", inbox.url), ("alerts",), ("simulate", "--gpus", 8, "--speed", 1)]
    commands = [worker, start("collect", env=env), *(start(*each, "--listen", 0, env=env) for each in others)]

    for command in commands:
        command.wait_for(lambda command=command: get(f"{address_of(command)}/healthz") == (200, "ok\n"))
        assert listening_on(command) == [LOOPBACK]
        linted = subprocess.run(
            ["promtool", "check", "metrics"], input=Metrics(command).text.encode(), capture_output=True
        )
        assert (linted.returncode, linted.stderr) == (0, b"")
    assert listening_on(quiet) == []

    worker.wait_for(lambda: min(Metrics(worker).all("heartbeat_timestamp_seconds")) > time.time() - 60)
    beats = worker.wait_for(
        lambda: [each for each in read_json(kafka.plain, f"{prefix}.health") if each["type"] == "heartbeat"][2:]
    )
    assert {beat["partitions"] for beat in beats} == {3}
    assert worker.wait_for(inbox.bodies)[0]["type"] == "heartbeat"
    assert Metrics(worker).sum("nodes_reporting") == 2
    served = set(re.findall(r"^gpuvigil_\w+", "".join(Metrics(each).text for each in commands), re.MULTILINE))
    documented = set(re.findall(r"gpuvigil_\w+", (ROOT / "docs/operate/monitoring.md").read_text("utf-8")))
    assert served <= documented


def test_a_command_that_makes_no_progress_is_unhealthy():
    monitor = Monitor("process", None, stale_after_s=0.2)
    assert monitor.trouble() == "starting"
    monitor.note_progress()
    time.sleep(0.25)

    assert "no progress" in monitor.trouble()


def test_an_address_that_is_taken_or_is_none_is_one_line(pipeline, fake_nvml):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert f"Cannot listen on {address}" in error_of("watch", "--listen", address, env=fake_nvml.env, status=1)
    assert "--listen" in error_of("process", "--listen", "http://x", env=pipeline)
