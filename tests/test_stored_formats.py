"""What a release stored must open in every later one. The files in `stored/` are never regenerated."""

import base64
import json
from pathlib import Path

import pytest

from gpuvigil import Alert
from gpuvigil.models.fleet_stage import FleetStage
from gpuvigil.models.node_stage import Logged, NodeStage
from gpuvigil.schemas.summaries import SUMMARY_ENTRY
from gpuvigil.schemas.telemetry import decode_telemetry
from gpuvigil.schemas.timeline import as_recording
from gpuvigil.streams.checkpoints import restore_latest
from tests.support.scenes import HOUR, between, heated, scene, story

V1 = Path(__file__).with_name("stored") / "v1"


@pytest.mark.parametrize(
    ("topic", "decode"),
    [
        ("telemetry", decode_telemetry),
        ("summaries", SUMMARY_ENTRY.validate_json),
        ("alerts", Alert.model_validate_json),
    ],
)
def test_records_of_version_1_lose_nothing(topic, decode):
    lines = (V1 / f"{topic}.jsonl").read_bytes().splitlines()

    assert lines
    for line in lines:
        assert json.loads(decode(line).encode()).items() >= json.loads(line).items()


def test_a_checkpoint_of_version_1_keeps_its_open_alerts_and_its_baselines():
    """It holds ten minutes of two GPUs: GPU 0 logged an Xid, and GPU 1 was slow."""
    stored = json.loads((V1 / "checkpoints.json").read_text())
    records = {key.encode(): base64.b64decode(value) for key, value in stored.items()}
    node, fleet = (restore_latest(name, records, lambda checkpoint: checkpoint) for name in ("node/0", "fleet/0"))
    # GPU 0 is warm from the first new sample, which only its stored past can show.
    later = scene(1.1 * HOUR, between(0, 1200, [0], heated(600, 1.3)), gpus=2, step=10, start=610)
    log = (Logged(*each) for each in enumerate(as_recording(later, "stored"), node.next_offset))

    alerts = FleetStage(fleet.snapshot).process(NodeStage(snapshot=node.snapshot).process(log))

    opened_before = {json.loads(line)["id"] for line in (V1 / "alerts.jsonl").read_text("utf-8").splitlines()}
    assert opened_before == {alert.id for alert in alerts if alert.kind != "cooling_degraded" and alert.resolution}
    assert ("cooling_degraded", "warning", [0]) in story(alerts)
