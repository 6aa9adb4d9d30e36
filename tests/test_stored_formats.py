"""What a release stored must open in every later one. The files in `stored/` are never regenerated."""

import base64
import json
import lzma
from pathlib import Path

import pytest

from gpuvigil import Alert
from gpuvigil.collectors.spool import Spool
from gpuvigil.dashboard.database import Database
from gpuvigil.dashboard.report import report
from gpuvigil.dashboard.settings import DashboardSettings
from gpuvigil.dashboard.store import Store
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.schemas.actions import ActionRecord
from gpuvigil.schemas.summaries import SUMMARY_ENTRY
from gpuvigil.schemas.telemetry import decode_telemetry
from gpuvigil.schemas.timeline import as_recording
from gpuvigil.streams.checkpoints import restore_latest
from tests.support import busy_cluster
from tests.support.scenes import HOUR, at, between, heated, scene, story, with_reboots

STORED = Path(__file__).with_name("stored")
V1 = STORED / "v1"


@pytest.mark.parametrize(
    ("topic", "decode"),
    [
        ("telemetry", decode_telemetry),
        ("summaries", SUMMARY_ENTRY.validate_json),
        ("alerts", Alert.model_validate_json),
        ("actions", ActionRecord.model_validate_json),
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
    later = with_reboots(scene(1.1 * HOUR, between(0, 1200, [0], heated(600, 1.3)), gpus=2, step=10, start=610), HOUR)
    log = (Logged(*each) for each in enumerate(as_recording(later, "stored"), node.next_offset))

    alerts = FleetStage(fleet.snapshot).process(NodeStage(snapshot=node.snapshot).process(log))

    opened_before = {json.loads(line)["id"] for line in (V1 / "alerts.jsonl").read_text("utf-8").splitlines()}
    assert opened_before == {alert.id for alert in alerts if alert.kind != "cooling_degraded" and alert.resolution}
    assert ("cooling_degraded", "warning", [0]) in story(alerts)


def test_a_checkpoint_of_version_2_keeps_its_open_alert_and_its_open_window():
    """It holds 65 s of two GPUs, of which GPU 0 logged an Xid."""
    node, fleet = ((STORED / "v2" / f"{name}.snapshot").read_bytes() for name in ("node", "fleet"))
    later = with_reboots(scene(1.1 * HOUR, gpus=2, step=5, start=65), HOUR)
    summaries = NodeStage(snapshot=node).process(
        Logged(*each) for each in enumerate(as_recording(later, "stored"), 100)
    )

    (alert,) = FleetStage(fleet).process(summaries)

    assert at(60) in [each.start for each in summaries if each.type == "summary"]
    assert (alert.kind, alert.revision, alert.resolution) == ("xid", 1, "recovered")


@pytest.mark.parametrize("name", ["live", pytest.param("recording", marks=pytest.mark.long)])
def test_a_run_that_goes_on_from_a_checkpoint_of_version_2_gives_the_alerts_of_an_unbroken_run(name):
    before, after = busy_cluster.before_and_after(live=name == "live")
    unbroken = NodeStage(), FleetStage()
    _, offset = busy_cluster.run(before, *unbroken)
    node, fleet = ((STORED / "v2" / f"{name}.{stage}.snapshot").read_bytes() for stage in ("node", "fleet"))

    alerts, _ = busy_cluster.run(after, NodeStage(snapshot=node), FleetStage(fleet), offset)

    # Version 2 had other anomaly models, so its alert has another onset. It must still end under its own id.
    assert [(each.revision, each.resolution) for each in alerts if "unlike its cohort" in each.summary] == [
        (1, "recovered")
    ]
    # It also made one alert of all the Xids on a node, and that alert must go on.
    (xids,) = (each for each in FleetStage(fleet).open_alerts() if each.kind == "xid")
    assert {each.id for each in alerts if each.kind == "xid"} == {xids.id}
    alerts = [each for each in alerts if each.kind not in ("anomaly", "xid")]
    expected = {
        (each.id, each.revision): each
        for each in busy_cluster.run(after, *unbroken, offset)[0]
        if each.kind not in ("anomaly", "xid")
    }
    assert {(each.id, each.revision) for each in alerts} == expected.keys()
    for alert in alerts:
        other = expected[alert.id, alert.revision]
        # The baselines that version 2 lacks start afresh, which can move an alert by a window.
        assert abs(alert.time - other.time).total_seconds() <= 30
        # Version 2 told of a leak sooner, and an alert keeps the readings with which it fired.
        differs = {"time", "summary", "evidence"} if alert.kind == "oom_risk" else {"time"}
        assert alert.model_dump(exclude=differs) == other.model_dump(exclude=differs)
    assert len({alert.kind for alert in alerts}) >= 8


def test_a_spool_of_version_1_gives_its_records_and_its_count_of_losses(tmp_path):
    (tmp_path / "spool.gpu.1.db").write_bytes(lzma.decompress((V1 / "spool.db.xz").read_bytes()))

    spool = Spool(tmp_path, "gpu", 10**6)

    first, *rest = (decode_telemetry(value) for _, value in spool.take(100))
    assert (first.events[0].code, spool.dropped + len(rest), rest[-1].time) == (48, 13, at(60))


def test_a_history_of_version_1_keeps_its_windows_and_alerts(tmp_path):
    (tmp_path / "history").write_bytes(lzma.decompress((V1 / "history.duckdb.xz").read_bytes()))

    store = Store(Database.open(tmp_path / "history"), DashboardSettings())

    figures = {
        (each.section, each.name, each.measure): each.value for each in report(store, None, 0, at(HOUR).timestamp())
    }
    assert figures["cost", "", "gpu_hours"] == pytest.approx(2 * 60 / HOUR, abs=1e-4)
    assert [(each.gpu.index, each.health) for each in store.present.gpus_of("default")] == [(0, 3), (1, 0)]
