"""A collector through a long outage of the broker, and through its own death."""

import pytest

from tests.support.commands import eventually
from tests.support.metrics import Metrics
from tests.support.topics import read_json


@pytest.mark.stops_kafka
def test_the_spool_outlives_the_broker_and_the_collector_and_keeps_every_event(
    kafka, prefix, pipeline, start, fake_nvml
):
    def collect():
        collector = start("collect", "--interval", 0.01, env=pipeline | fake_nvml.env | {"GPUVIGIL_SPOOL_MB": 0.2})
        collector.wait_for_log("Publishing")
        return collector

    def log_xid(collector, gpu):
        before = Metrics(collector).sum("records_collected_total")
        fake_nvml.set(f"xid_{gpu}", 48)
        collector.wait_for(lambda: Metrics(collector).sum("records_collected_total") > before + 30)

    fake_nvml.set("gpus", 8)
    start("process", env=pipeline).wait_for_log("Processing")
    first = collect()
    first.wait_for(lambda: Metrics(first).sum("records_sent_total"))

    kafka.kill()
    log_xid(first, 1)
    first.kill()
    second = collect()
    log_xid(second, 2)
    waited = Metrics(second)
    assert waited.sum("spool_records") > waited.sum("records_collected_total") + 20
    second.wait_for(lambda: Metrics(second).sum("spool_dropped_total") > waited.sum("spool_records"))
    assert Metrics(second).sum("spool_bytes") <= 202_000
    kafka.start()
    second.wait_for(lambda: Metrics(second).sum("spool_records") < 10)
    assert second.interrupt() == 0

    records = [each for each in read_json(kafka.plain, f"{prefix}.telemetry") if each["type"] == "telemetry"]
    # What was on its way at the kill may come twice.
    times = list(dict.fromkeys(each["time"].rstrip("Z") for each in records))
    assert times == sorted(times)
    assert [(event["gpu"], each["gpus"]) for each in records for event in each["events"]] == [(1, []), (2, [])]
    assert "dropped the readings" in second.stderr

    def gpus_with_an_xid():
        alerts = read_json(kafka.plain, f"{prefix}.alerts")
        return {subject["gpu"] for alert in alerts if alert["kind"] == "xid" for subject in alert["subjects"]}

    eventually(lambda: gpus_with_an_xid() == {1, 2}, "both Xids")
    assert {alert["kind"] for alert in read_json(kafka.plain, f"{prefix}.alerts")} == {"xid"}
