"""A worker of this release takes over from one that wrote checkpoints of format 2."""

from pathlib import Path

from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import NodeStage
from gpuvigil.streams.checkpoints import Checkpoint, checkpoint_records
from tests.support import busy_cluster
from tests.support.commands import run
from tests.support.topics import read_json, wait_until_processed, write_topic

STORED = Path(__file__).parents[1] / "stored" / "v2"


def test_it_goes_on_with_the_open_alerts_and_the_baselines(kafka, prefix, pipeline, start):
    before, after = busy_cluster.before_and_after(live=False)
    node, fleet = ((STORED / f"recording.{stage}.snapshot").read_bytes() for stage in ("node", "fleet"))
    # The log before the checkpoint is junk here, so that nothing can be learned from it again.
    offset = len(before) + 2
    expected, _ = busy_cluster.run(after, NodeStage(snapshot=node), FleetStage(fleet), offset)
    env = pipeline | {"GPUVIGIL_PARTITIONS": 1, "GPUVIGIL_BOOT_GRACE_S": 600}
    run("topics", env=env)
    write_topic(kafka.plain, f"{prefix}.telemetry", [b"junk"] * offset + [entry.encode() for entry, _ in after])
    for name, checkpoint in (("node/0", Checkpoint(offset, node, 0)), ("fleet/0", Checkpoint(0, fleet, 0))):
        for key, value in checkpoint_records(name, checkpoint):
            write_topic(kafka.plain, f"{prefix}.checkpoints", [value], key)

    start("process", env=env)
    wait_until_processed(kafka.plain, prefix)

    alerts = read_json(kafka.plain, f"{prefix}.alerts")
    assert {(each["id"], each["revision"]) for each in alerts} == {(each.id, each.revision) for each in expected}
    stories = {(each["subjects"][0]["node"], each["kind"], each["revision"], each["resolution"]) for each in alerts}
    assert {("odd", "anomaly", 1, "recovered"), ("warms-later", "cooling_degraded", 0, None)} < stories
