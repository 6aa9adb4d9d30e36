"""Follows docs/start/tutorial.md, with real Prometheus, Kafka, Alertmanager and Slurm at its addresses."""

import re
import shlex
import time
from pathlib import Path

import pytest

from tests.support import servers
from tests.support.alertmanager import Alertmanager
from tests.support.commands import eventually, run
from tests.support.topics import read_json

TUTORIAL = (Path(__file__).parents[2] / "docs/start/tutorial.md").read_text("utf-8")
STEPS = [re.findall(r"```(\w+)\n(.*?)```", step, re.DOTALL) for step in re.split(r"\n## \d\. ", TUTORIAL)[1:]]


def series(xid=0, at=""):
    readings = {"GPU_UTIL": 90, "GPU_TEMP": 60, "POWER_USAGE": 300 + hash(at) % 9, "XID_ERRORS": xid}
    labels = 'gpu="0",UUID="GPU-0",Hostname="gpu01"'
    return [f"DCGM_FI_DEV_{name}{{{labels}}} {value} {at}".strip() for name, value in readings.items()]


class Reader:
    """Does what each block says: saves a file, adds to the config, or runs commands."""

    def __init__(self, start, env, addresses):
        self._start, self._env, self._addresses = start, env, addresses
        self.services = {}

    def follow(self, language, text):
        for written, real in self._addresses.items():
            text = text.replace(written, real)
        if language == "sh":
            return "".join(self._run(*shlex.split(line)) for line in text.splitlines())
        with Path({"toml": "gpuvigil.toml", "json": "targets.json"}[language]).open("a") as file:
            file.write(text)
        return ""

    def _run(self, program, *arguments):
        if program == "export":
            self._env |= dict([arguments[0].split("=")])
            return ""
        assert program == "gpuvigil"
        if arguments[-1] == "&":
            # Another test may have the dashboard's usual port.
            port = ["--port", 0] * (arguments[0] == "serve")
            self.services[arguments[0]] = self._start(*arguments[:-1], *port, env=self._env, cwd=Path.cwd())
            return ""
        result = run(*arguments, env=self._env)
        return result.stdout + result.stderr


@pytest.fixture
def slurm(tmp_path_factory):
    with servers.slurm(folder := tmp_path_factory.mktemp("slurm")) as (run_slurm, env):
        yield servers.Slurm(folder, run_slurm, env)


@pytest.fixture
def alertmanager(tmp_path_factory):
    (server := Alertmanager(tmp_path_factory.mktemp("alertmanager"))).start()
    yield server
    server.kill()


@pytest.fixture
def prometheus(tmp_path_factory):
    """It holds an hour of yesterday, in the middle of which the GPU logged Xid 48."""
    start = int(time.time()) - 86_400
    samples = [series(48 * (second >= 1800), start + second) for second in range(0, 3600, 30)]
    by_series = "\n".join(line for lines in zip(*samples, strict=True) for line in lines)
    with servers.prometheus(tmp_path_factory.mktemp("prometheus"), by_series) as url:
        yield url


@pytest.mark.timeout(600)
def test_from_a_back_test_to_a_drained_node(
    kafka, prefix, pipeline, start, prometheus, alertmanager, slurm, tmp_path, monkeypatch
):
    back_test, shadow, page, act = STEPS
    monkeypatch.chdir(tmp_path)
    with servers.Exporter("\n".join(series())) as exporter:
        addresses = {
            "http://prometheus:9090": prometheus,
            "kafka:9092": kafka.plain,
            "gpu01:9400": exporter.url.split("/")[2],
            "http://alertmanager:9093": alertmanager.url,
        }
        env = {name: value for name, value in pipeline.items() if name != "GPUVIGIL_BROKERS"}
        reader = Reader(start, env | slurm.env | {"GPUVIGIL_INTERVAL_S": 0.2}, addresses)

        output = reader.follow(*back_test[0])
        assert "GPU 0 on gpu01 logged Xid 48" in output
        assert "add these lines to dcgm-exporter's counters file" in output
        assert "Xid 48" in Path("last-week.html").read_text("utf-8")

        for block in shadow[:-1]:
            reader.follow(*block)
        reader.services["serve"].wait_for_log("The dashboard is at")
        healthy = r"Pipeline: keeps up.*training: OK\. 1 GPU on 1 node"
        eventually(lambda: re.search(healthy, reader.follow(*shadow[-1]), re.DOTALL), "the node in `status`")

        assert "on-call: delivered" in "".join(reader.follow(*block) for block in page)
        exporter.text = "\n".join(series(xid=48))
        eventually(lambda: alertmanager.labels("alertname") == ["test", "xid"])

        dry_run, for_real, listing = act
        reader.follow(*dry_run)
        reader.services["notify"].wait_for_log("Dry run: drain")
        assert slurm.state() == "idle none"
        reader.follow(*for_real)
        eventually(lambda: slurm.state().startswith("drained gpuvigil: xid"), slurm.state)
        assert "critical" in reader.follow(*listing)
        assert {record["cluster"] for record in read_json(kafka.plain, f"{prefix}.actions")} == {"training"}
