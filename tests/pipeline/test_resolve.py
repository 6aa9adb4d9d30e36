from tests.support.commands import error_of, eventually, json_lines, run
from tests.support.scenes import FOREVER, between, scene
from tests.support.topics import read_json, write_topic


def test_a_config_is_obeyed_and_an_alert_is_closed_by_hand(kafka, prefix, pipeline, start, tmp_path):
    config = tmp_path / "gpuvigil.toml"
    config.write_text("""
        [[rules]]
        kinds = ["gpu_lost"]
        labels = { rack = "r1" }
        severity = "warning"
    """)
    worker = start("process", "--config", config, env=pipeline)
    worker.wait_for_log("Processing")
    records = scene(3, between(1, FOREVER, [2], {"status": "lost"}), labels={"rack": "r1"})
    write_topic(kafka.plain, f"{prefix}.telemetry", (record.encode() for record in records), key="n1")
    (alert,) = eventually(lambda: read_json(kafka.plain, f"{prefix}.alerts"))
    assert alert["severity"] == "warning"
    assert "No alert has the id" in error_of("resolve", "zzzz", env=pipeline)

    (closed,) = json_lines(run("resolve", alert["id"][:6], "--false-alarm", "--json", env=pipeline).stdout)

    assert (closed["id"], closed["revision"], closed["resolution"]) == (alert["id"], 1, "false_alarm")
    assert "resolved already" in run("resolve", alert["id"], env=pipeline).stderr
    assert worker.interrupt() == 0
    assert "queued" in error_of("resolve", alert["id"], "--relearn", "--wait", 0.1, env=pipeline, status=1)
