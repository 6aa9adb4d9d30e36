"""The compose file in real containers. `make compose-test` runs it; the ordinary tests do not collect it."""

import json
import os
import re
import subprocess
import time
from pathlib import Path

import pytest
import requests

from gpuvigil import subscribe

ROOT = Path(__file__).parents[2]
PROJECT = "gpuvigiltest"
COMPOSE, ENGINE = os.environ.get("COMPOSE", "docker compose").split(), os.environ.get("ENGINE", "docker")
SERVICES = ("kafka", "worker", "simulator", "alerts", "dashboard")
PATIENCE_S = 600


def output(*command):
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def compose(*arguments):
    return output(*COMPOSE, "--project-name", PROJECT, *arguments)


def wait_for(probe):
    deadline = time.monotonic() + PATIENCE_S
    while not (result := probe()):
        assert time.monotonic() < deadline, compose("logs", "--tail", "20")
        time.sleep(2)
    return result


def containers():
    return json.loads(output(ENGINE, "inspect", *compose("ps", "--all", "--quiet").split()))


def await_health():
    wait_for(lambda: [each["State"]["Health"]["Status"] for each in containers()] == ["healthy"] * len(SERVICES))


def dashboard(route, **query):
    """By the address that it printed last, as a user finds it."""
    *_, address = re.findall(r"dashboard is at (\S+)\.", compose("logs", "dashboard"))
    with requests.Session() as browser:
        assert "<title>gpuvigil" in browser.get(address, timeout=30).text
        return browser.get(f"{address.partition('/?')[0]}/{route}", params=query, timeout=60).json()


def alerts_on_the_topic():
    """From the host, at the default address."""
    return {(each.id, each.revision) for each in subscribe(from_beginning=True, idle_timeout_s=3)}


def gpu_hours():
    """The usual range would end with the latest play, and each play starts again from the clock's time."""
    return dashboard("page/capacity", until=time.time() + 86_400)["page"]["total"]["gpu_hours"]


@pytest.fixture
def up():
    try:
        compose("up", "--detach", *["--build"] * (ENGINE == "docker"))
        yield
    finally:
        print(compose("logs", "--no-color"))
        compose("down", "--volumes")
    assert PROJECT not in output(ENGINE, "ps", "--all") + output(ENGINE, "volume", "ls")


@pytest.mark.timeout(3600)
def test_it_comes_up_raises_alerts_and_loses_nothing_when_all_of_it_restarts(up):
    await_health()
    alerts = wait_for(alerts_on_the_topic)
    for alert_id, _ in alerts:
        wait_for(lambda alert_id=alert_id: "page" in dashboard("page/alert", id=alert_id))
        assert alert_id in compose("logs", "alerts")
    hours = gpu_hours()
    assert hours > 0

    for restart in (["restart"], ["down"]):
        compose(*restart)
        compose("up", "--detach")
        await_health()

        assert alerts <= alerts_on_the_topic()
        assert all("page" in dashboard("page/alert", id=alert_id) for alert_id, _ in alerts)
        kept = gpu_hours()
        assert kept >= hours
        hours = wait_for(lambda kept=kept: gpu_hours() > kept and gpu_hours())
        wait_for(lambda: not dashboard("page/fleet")["blind"])
        assert "Traceback" not in compose("logs")
