import json
from datetime import UTC, datetime

import pytest

from gpuvigil import Alert
from tests.support.alertmanager import Alertmanager
from tests.support.commands import run
from tests.support.topics import read_json, write_topic


class Alerts:
    """Writes to the alerts topic, in place of a worker."""

    def __init__(self, kafka, prefix):
        self._brokers, self._prefix, self._latest = kafka.plain, prefix, {}

    def fire(self, name, nodes=("gpu01",), written_at=None, **fields):
        now = datetime.now(UTC)
        earlier = self._latest.get(name) or {
            "id": name,
            "revision": -1,
            "kind": "gpu_lost",
            "category": "hardware",
            "severity": "critical",
            "started_at": now,
            "cluster": "default",
            "subjects": [{"node": node, "gpu": 0} for node in nodes],
            "summary": f"{name} is lost",
            "action": "reboot",
            "runbook": "Drain it.",
        }
        self._latest[name] = earlier | {"state": "firing", "revision": earlier["revision"] + 1, "time": now} | fields
        self.repeat(name, written_at)

    def resolve(self, name, resolution="recovered", **fields):
        self.fire(name, state="resolved", resolution=resolution, **fields)

    def repeat(self, name, written_at=None, times=1):
        records = [Alert(**self._latest[name]).encode()] * times
        write_topic(self._brokers, f"{self._prefix}.alerts", records, name, written_at)

    def read(self, topic):
        return read_json(self._brokers, f"{self._prefix}.{topic}")


@pytest.fixture
def alerts(kafka, prefix, pipeline):
    run("topics", env=pipeline)
    return Alerts(kafka, prefix)


@pytest.fixture
def notify(start, pipeline):
    def notify(*flags, env=None, **settings):
        given = {f"GPUVIGIL_{name.upper()}": json.dumps(value) for name, value in settings.items()}
        command = start("notify", *flags, env=pipeline | given | (env or {}))
        command.wait_for_log("Delivering")
        return command

    return notify


@pytest.fixture
def alertmanager(tmp_path_factory):
    server = Alertmanager(tmp_path_factory.mktemp("alertmanager"))
    server.start()
    yield server
    server.kill()
