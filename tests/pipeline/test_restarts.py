"""Whatever happens to a worker, the alerts are those of an undisturbed run."""

import pytest
from confluent_kafka import Producer

from gpuvigil.models.engine import Engine
from gpuvigil.schemas.timeline import as_recording
from gpuvigil.simulator.fleet import Fleet
from gpuvigil.simulator.story import DEMO_FAULTS
from tests.support.commands import error_of, eventually, run
from tests.support.topics import read_json, read_topic, wait_until_processed


@pytest.fixture(scope="module")
def fleet():
    """Telemetry in four parts, as one recording with its ticks, and the alerts that it should give."""
    entries = list(as_recording(Fleet(48, 3, DEMO_FAULTS).records(1600), "restarts"))
    quarter = len(entries) // 4 + 1
    parts = [entries[start : start + quarter] for start in range(0, len(entries), quarter)]
    return parts, {alert.encode() for alert in Engine().process(entries)}


def publish(kafka, prefix, entries):
    producer = Producer({"bootstrap.servers": kafka.plain, "enable.idempotence": True, "compression.type": "lz4"})
    for entry in entries:
        if entry.type == "tick":
            for partition in range(3):
                producer.produce(f"{prefix}.telemetry", entry.encode(), partition=partition)
        else:
            producer.produce(f"{prefix}.telemetry", entry.encode(), entry.node)
    assert producer.flush(60) == 0


def publish_and_see_progress(kafka, prefix, entries):
    publish(kafka, prefix, entries)
    newest = entries[-200].time.isoformat().replace("+00:00", "Z")

    def has_caught_up():
        return any(
            each.get("recording") and each["time"] >= newest for each in read_json(kafka.plain, f"{prefix}.summaries")
        )

    eventually(has_caught_up, "a worker to catch up")


def alerts_on(kafka, prefix):
    return {message.value() for message in read_topic(kafka.plain, f"{prefix}.alerts")}


def test_workers_that_are_killed_join_and_leave_lose_and_invent_nothing(kafka, prefix, pipeline, start, fleet):
    parts, expected = fleet
    first = start("process", env=pipeline)
    first.wait_for_log("Processing 3 of 3")
    publish_and_see_progress(kafka, prefix, parts[0])
    eventually(lambda: read_topic(kafka.plain, f"{prefix}.checkpoints"))
    first.kill()

    # This one never checkpoints, so all that it does is done again by its successor.
    second = start("process", env=pipeline | {"GPUVIGIL_CHECKPOINT_INTERVAL_S": 3600})
    publish_and_see_progress(kafka, prefix, parts[1])
    third = start("process", env=pipeline)
    third.wait_for_log("Processing")
    publish_and_see_progress(kafka, prefix, parts[2])
    assert second.interrupt() == 0
    publish(kafka, prefix, parts[3])
    third.wait_for_log("Processing 3 of 3")
    wait_until_processed(kafka.plain, prefix)

    assert len(expected) >= 6
    assert alerts_on(kafka, prefix) == expected


def test_a_worker_rides_out_a_broker_restart_quietly(kafka, prefix, pipeline, start, fleet):
    parts, expected = fleet
    worker = start("process", env=pipeline)
    worker.wait_for_log("Processing")
    publish_and_see_progress(kafka, prefix, parts[0] + parts[1])

    kafka.kill()
    kafka.start()
    publish(kafka, prefix, parts[2] + parts[3])
    wait_until_processed(kafka.plain, prefix)

    assert alerts_on(kafka, prefix) == expected
    assert len(worker.stderr.splitlines()) < 15


def test_a_checkpoint_beyond_the_end_of_a_recreated_topic_is_refused(kafka, prefix, pipeline, start, fleet):
    worker = start("process", env=pipeline)
    worker.wait_for_log("Processing")
    publish_and_see_progress(kafka, prefix, fleet[0][0])
    assert worker.interrupt() == 0
    admin = kafka.admin()
    admin.delete_topics([f"{prefix}.telemetry"])[f"{prefix}.telemetry"].result()
    eventually(lambda: f"{prefix}.telemetry" not in admin.list_topics(timeout=30).topics)
    run("topics", env=pipeline)

    assert "ends before its checkpoint" in error_of("process", env=pipeline, status=1)
