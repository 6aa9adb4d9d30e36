"""The example package, installed as a user would, from telemetry to a subscriber."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuvigil.schemas.timeline import as_recording
from tests.support.commands import environment
from tests.support.scenes import scene
from tests.support.topics import write_topic

EXAMPLE = Path(__file__).parents[2] / "examples" / "hot_memory"
SUBSCRIBER = """
import gpuvigil
for alert in gpuvigil.subscribe(from_beginning=True):
    print(alert.model_dump_json(), flush=True)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Into a folder of its own, so that no other test finds it."""
    source, site = shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("source") / "it"), tmp_path_factory.mktemp("site")
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--target", site, source], check=True)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))}


@pytest.mark.system
def test_the_example_is_short_and_passes_its_own_test(installed, tmp_path):
    test = shutil.copy(EXAMPLE / "test_hot_memory.py", tmp_path)

    subprocess.run([sys.executable, "-m", "pytest", "-q", test], env=environment(installed), cwd=tmp_path, check=True)

    assert sum(len(path.read_text("utf-8").splitlines()) for path in EXAMPLE.iterdir() if path.is_file()) < 60


def test_its_alert_reaches_a_subscriber_and_a_receiver(installed, kafka, prefix, pipeline, start, inbox, tmp_path):
    config = tmp_path / "gpuvigil.toml"
    config.write_text(f"""
        [detectors.hot_memory]
        gap_c = 20

        [[receivers]]
        name = "pads"
        type = "webhook"
        url = "{inbox.url}"
        kinds = ["hot_memory"]
    """)
    env = pipeline | {"GPUVIGIL_PARTITIONS": 1}
    start("process", "--config", config, env=env | installed).wait_for_log("Processing")
    # Only the worker has the package.
    subscriber, notify = (
        start("-c", SUBSCRIBER, env=env, program=sys.executable),
        start("notify", "--config", config, env=env),
    )
    records = scene(300, lambda t, gpu: {"memory_temperature_c": 82 if gpu == 2 else 66}, step=5)

    write_topic(kafka.plain, f"{prefix}.telemetry", (each.encode() for each in as_recording(records, "example")))

    (alert,) = subscriber.wait_for(subscriber.records)
    assert (alert["kind"], alert["category"]) == ("hot_memory", "hardware")
    assert alert["summary"] == "GPU 2 on n1 has memory 22 °C hotter than its core"
    assert "thermal pads" in alert["runbook"]
    assert alert["id"] in str(notify.wait_for(inbox.bodies))
