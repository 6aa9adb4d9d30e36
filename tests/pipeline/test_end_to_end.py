import base64
import json
import sys
from pathlib import Path

import jsonschema
import pytest
from aiokafka.partitioner import murmur2

import gpuvigil
from gpuvigil.broker.subscriber import follow
from tests.support.commands import PATIENCE_S, error_of, eventually, json_lines, run
from tests.support.kafka import free_ports
from tests.support.scenes import alerts_of, scene
from tests.support.topics import read_json, read_topic, wait_until_processed, write_topic

ROOT = Path(__file__).parents[2]


def in_order(alerts):
    return sorted(alerts, key=lambda alert: (alert["id"], alert["revision"]))


def test_real_recordings_give_the_same_alerts_through_kafka_as_in_replay(kafka, prefix, pipeline, start, traces):
    slow, ordinary = traces / "h100-training/020b.csv.gz", traces / "h100-training/019b.csv.gz"
    start("process", env=pipeline)

    for recording in (slow, ordinary):
        run("collect", "--from", recording, env=pipeline)
    wait_until_processed(kafka.plain, prefix)

    (alert,) = read_json(kafka.plain, f"{prefix}.alerts")
    assert (alert["kind"], alert["severity"], alert["cluster"]) == ("slow_gpu", "warning", "020b")
    assert alert["subjects"] == [{"node": "020b", "gpu": 3, "uuid": None, "pci": None}]
    assert json_lines(run("replay", slow, "--json").stdout) == [alert]
    assert run("replay", ordinary, "--json").stdout == ""


@pytest.mark.quick
def test_a_simulated_fleet_published_before_any_worker_matches_replay_and_the_schemas(
    kafka, prefix, pipeline, start, tmp_path
):
    fleet = ("simulate", "--gpus", 48, "--seconds", 700, "--seed", 5)
    run(*fleet, env=pipeline)
    run(*fleet, "--out", tmp_path / "fleet.jsonl")
    start("process", env=pipeline)

    wait_until_processed(kafka.plain, prefix)

    replayed = json_lines(run("replay", tmp_path / "fleet.jsonl", "--json").stdout)
    assert len({alert["kind"] for alert in replayed}) >= 3
    assert in_order(read_json(kafka.plain, f"{prefix}.alerts")) == in_order(replayed)
    *_, ranking = (each for each in read_json(kafka.plain, f"{prefix}.health") if each["type"] == "ranking")
    assert ranking["gpus"][0]["subject"]["node"] in {alert["subjects"][0]["node"] for alert in replayed}
    for topic, name in {
        "telemetry": "telemetry",
        "summaries": "summary",
        "alerts": "alert",
        "health": "health",
    }.items():
        validator = jsonschema.Draft202012Validator(json.loads((ROOT / f"docs/schemas/{name}.v1.json").read_text()))
        for record in read_json(kafka.plain, f"{prefix}.{topic}")[:100]:
            validator.validate(record)
    for message in read_topic(kafka.plain, f"{prefix}.telemetry"):
        assert not message.key() or message.partition() == (murmur2(message.key()) & 0x7FFFFFFF) % 3


def test_a_live_xid_reaches_every_kind_of_subscriber(kafka, prefix, pipeline, start, fake_nvml):
    as_json = start("alerts", "--json", "--count", 1, env=pipeline)
    as_json.wait_for_log("Waiting for topic")
    start("process", env=pipeline).wait_for_log("Processing")
    as_table = start("alerts", "--from-beginning", env=pipeline)
    example = start(ROOT / "examples/page_on_critical.py", env=pipeline, program=sys.executable)
    collector = start("collect", "--node", "n1", "--cluster", "prod", env=pipeline | fake_nvml.env)
    collector.wait_for_log("Publishing 4 GPUs")

    fake_nvml.set("xid_2", 48)

    assert as_json.process.wait(PATIENCE_S) == 0
    (alert,) = as_json.records()
    assert (alert["kind"], alert["cluster"], alert["evidence"]["xids"]) == ("xid", "prod", [48])
    assert alert["subjects"] == [{"node": "n1", "gpu": 2, "uuid": "GPU-fake-2", "pci": "0000:9c:00"}]
    for subscriber in (as_table, example):
        subscriber.wait_for(lambda subscriber=subscriber: "GPU 2 on n1 logged Xid 48" in subscriber.stdout)
    assert (collector.interrupt(), as_table.interrupt()) == (0, 0)


def test_live_records_that_come_late_still_get_the_node_detectors(kafka, prefix, pipeline, start):
    start("process", env=pipeline).wait_for_log("Processing")
    long_ago = scene(300, lambda t, gpu: {"sm_clock_mhz": 1400} if gpu == 1 else {})

    write_topic(kafka.plain, f"{prefix}.telemetry", (record.encode() for record in long_ago), key="n1")

    (alert,) = eventually(lambda: read_json(kafka.plain, f"{prefix}.alerts"))
    assert (alert["kind"], alert["cluster"], alert["subjects"][0]["gpu"]) == ("slow_gpu", "default", 1)


def test_what_does_not_parse_is_dead_lettered_and_the_worker_goes_on(kafka, prefix, pipeline, start):
    worker = start("process", env=pipeline)
    worker.wait_for_log("Processing")
    (good,) = scene(1, xids={0: [(0, 48)]})
    plain = json.loads(good.encode())
    bad = {
        b"\xff not json": "Invalid JSON",
        b"[" * 100_000: "recursion limit",
        json.dumps(plain | {"schema_version": 2}).encode(): "upgrade gpuvigil",
        json.dumps(plain | {"metrics": {"power_w": [1]}}).encode(): "power_w has 1 values for 4 GPUs",
        json.dumps(plain | {"time": "yesterday"}).encode(): "time: ",
    }

    write_topic(kafka.plain, f"{prefix}.telemetry", [*bad, None, good.encode()], key="n1")

    assert eventually(lambda: read_json(kafka.plain, f"{prefix}.alerts"))[0]["kind"] == "xid"
    letters = read_json(kafka.plain, f"{prefix}.dead-letters")
    assert [base64.b64decode(letter["value_base64"]) for letter in letters] == [*bad, b""]
    assert all(cause in letter["reason"] for cause, letter in zip(bad.values(), letters, strict=False))
    assert worker.interrupt() == 0


def test_the_subscriber_drops_repeats_and_resumes_after_what_was_handled(kafka, prefix, pipeline):
    run("topics", env=pipeline)
    first, second, third = (
        gpuvigil.Alert(
            id="a",
            revision=revision,
            state="firing",
            kind="of_a_later_release",
            category="hardware",
            severity="info",
            time="2026-01-01T00:00:00Z",
            started_at="2026-01-01T00:00:00Z",
            cluster="c",
            subjects=[{"node": "n"}],
            summary="",
            action="watch",
            runbook="",
        )
        for revision in range(3)
    )
    values = [alert.encode() for alert in (first, first, second, first)] + [b"junk", third.encode()]
    write_topic(kafka.plain, f"{prefix}.alerts", values, key="a")
    settings = gpuvigil.KafkaSettings(brokers=kafka.plain, topic_prefix=prefix)

    assert list(gpuvigil.subscribe(settings, from_beginning=True, idle_timeout_s=3)) == [first, second, third]

    interrupted = gpuvigil.subscribe(settings, from_beginning=True, group=prefix)
    assert [next(interrupted), next(interrupted)] == [first, second]
    interrupted.close()
    resumed = gpuvigil.subscribe(settings, from_beginning=True, group=prefix)
    assert next(resumed) == second
    resumed.close()


def test_a_group_that_waits_for_the_topic_misses_none_of_its_first_alerts(kafka, prefix, pipeline):
    (alert,) = alerts_of(scene(2, xids={1: [(0, 48)]}))
    waiting = follow(gpuvigil.KafkaSettings(brokers=kafka.plain, topic_prefix=prefix), group=prefix)
    assert next(waiting) is None
    run("topics", env=pipeline)
    write_topic(kafka.plain, f"{prefix}.alerts", [alert.encode()])

    assert eventually(lambda: next(waiting)) == alert
    waiting.close()


def test_missing_topics_are_not_created_when_told_not_to(kafka, prefix, pipeline):
    assert "gpuvigil topics" in error_of("process", "--no-create-topics", env=pipeline, status=1)
    assert not [name for name in kafka.admin().list_topics(timeout=30).topics if name.startswith(prefix)]


def test_no_broker_is_one_line_with_the_remedy():
    nowhere = {"GPUVIGIL_BROKERS": f"127.0.0.1:{free_ports(1)[0]}", "GPUVIGIL_CONNECT_TIMEOUT_S": 0.3}

    for command in ("process", "alerts", "topics", "simulate"):
        line = error_of(command, env=nowhere, status=1)
        assert "Connection refused" in line
        assert "--brokers" in line
