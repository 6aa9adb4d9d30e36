"""The compose file, as far as it can be tried with no Docker engine."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import requests
import yaml

from tests.support.commands import PATIENCE_S, environment

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def services():
    """As Compose itself reads them."""
    for compose in (["docker-compose"], ["docker", "compose"]):
        if shutil.which(compose[0]) and subprocess.run([*compose, "version"], capture_output=True).returncode == 0:
            config = subprocess.run(
                [*compose, "--profile", "gpu", "config"], cwd=ROOT, env=environment(), capture_output=True, check=True
            )
            return yaml.safe_load(config.stdout)["services"]
    pytest.skip("needs Docker Compose, though no Docker engine")


def test_ports_are_on_loopback_and_every_service_has_a_health_check(services):
    ports = [port for service in services.values() for port in service.get("ports", ())]

    assert ports
    assert all("127.0.0.1" in str(port) for port in ports)
    assert all(service["healthcheck"]["test"] for service in services.values())


def test_each_service_runs_with_its_own_command_and_environment(services, kafka, prefix, start, fake_nvml, tmp_path):
    running = {}
    for name in ("worker", "alerts", "simulator", "collector", "dashboard"):
        service = services[name]
        advertised = services["kafka"]["environment"]["KAFKA_ADVERTISED_LISTENERS"]
        assert f"//{service['environment']['GPUVIGIL_BROKERS']}," in advertised
        # Only what a container would keep apart is changed: the network and /tmp.
        apart = {
            "GPUVIGIL_BROKERS": kafka.plain,
            "GPUVIGIL_TOPIC_PREFIX": prefix,
            "GPUVIGIL_HEALTH_FILE": tmp_path / name,
        }
        env = service["environment"] | apart | fake_nvml.env
        check = service["healthcheck"]["test"][1].replace("$$", "$")

        def is_healthy(check=check, env=env):
            return subprocess.run(["sh", "-c", check], env=environment(env), capture_output=True).returncode == 0

        assert not is_healthy()
        running[name] = start(
            *service["command"], *["--host", "127.0.0.1", "--port", 0] * (name == "dashboard"), env=env
        )
        running[name].wait_for(is_healthy)

    fake_nvml.set("xid_0", 48)

    alerts = running["alerts"]
    alerts.wait_for(lambda: "on gpu-node logged Xid 48" in alerts.stdout and " on sim-" in alerts.stdout)
    entrance = re.search(r"dashboard is at (\S+)\.", running["dashboard"].stderr)[1]
    assert "<title>gpuvigil" in requests.get(entrance, timeout=30).text
    for command in running.values():
        command.process.terminate()
    assert [command.process.wait(PATIENCE_S) for command in running.values()] == [0] * 5
