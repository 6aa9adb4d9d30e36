"""What a worker makes of records that no healthy collector would send."""

import gc
import json
from functools import partial
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from gpuvigil.broker.topics import Topics
from gpuvigil.models.core.window_buffer import WindowBuffer
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.schemas.base import MAX_RECORD_BYTES
from gpuvigil.schemas.decoder import TelemetryDecoder
from gpuvigil.schemas.metrics import METRICS
from gpuvigil.schemas.telemetry import decode_telemetry
from gpuvigil.streams.stages import LOG_APPEND_TIME, Place, SummariesToAlerts, TelemetryToSummaries, process_together
from tests.support.scenes import at, scene

PLACE = Place(Topics("gpu"), 0, 1, Registry(), max_nodes=4)
SITE = ("coolant_flow_lpm", "class")
SOUND = [json.loads(record.encode()) for record in scene(400, step=10, gpus=2)]

numbers = st.sampled_from([None, 0, 1, -1, 0.5, 100, 1e-320, 1e308, 2**64, float("nan"), float("inf")])
times = st.sampled_from(["1970-01-01T00:00:00Z", "2499-12-31T23:59:59Z", "2026-01-01T00:00:00+14:00", "soon", 5])
gpus = st.fixed_dictionaries(
    {"index": st.integers(0, 2)},
    optional={"uuid": st.sampled_from(["", "a"]), "status": st.sampled_from(["lost", "x"]), "jobs": st.just(["j"])},
)
events = st.fixed_dictionaries(
    {"type": st.sampled_from(["xid", "sxid"]), "code": st.sampled_from([0, 48, 79, 154, 12020])},
    optional={"gpu": st.integers(-1, 3), "pci": st.just("0000:01:00")},
)
readings = st.dictionaries(
    st.sampled_from([*METRICS, *SITE, "new"]), st.lists(numbers, min_size=2, max_size=2) | st.just("x")
)
changes = st.fixed_dictionaries(
    {},
    optional={
        "node": st.sampled_from(["a", "b", "c", "d", "e", "é\0"]),
        "time": times,
        "sent_at": times,
        "booted_at": times,
        "gpus": st.lists(gpus, min_size=2, max_size=2) | st.just([]),
        "metrics": readings,
        "events": st.lists(events, max_size=3),
        "driver_status": st.sampled_from(["stalled", "released", ""]),
        "new": st.just({"deep": [[1]]}),
    },
)
logs = st.dictionaries(st.integers(0, len(SOUND) - 1), changes, max_size=20).map(
    lambda changed: [json.dumps(record | changed.get(place, {})).encode() for place, record in enumerate(SOUND)]
)


def incoming(values, step_s=10):
    stamped = {"topic": "t", "partition": 0, "timestamp_type": LOG_APPEND_TIME}
    return [
        SimpleNamespace(offset=place, value=value, timestamp=at(step_s * place).timestamp() * 1000, **stamped)
        for place, value in enumerate(values)
    ]


def sent_to(topic, outgoing):
    return [each.value for each in outgoing if each.topic == f"gpu.{topic}"]


def through_both_stages(values, place=PLACE, step_s=10):
    first = TelemetryToSummaries(place, None).process(incoming(values, step_s))
    return first + SummariesToAlerts(place, None).process(incoming(sent_to("summaries", first)))


def outcome(decode, raw):
    try:
        record = decode(raw)
    except ValidationError as error:
        return str(error)
    known = {name: values for name, values in record.metrics.items() if name in (*METRICS, *SITE)}
    return json.loads(record.model_copy(update={"metrics": known}).encode())


@given(logs)
def test_the_quick_decoder_agrees_with_pydantic(log):
    decoder = TelemetryDecoder(SITE)
    plain = partial(decode_telemetry, site_metrics=SITE)

    assert [outcome(decoder.decode, raw) for raw in log] == [outcome(plain, raw) for raw in log]


def test_the_decoder_keeps_the_sites_metrics_as_they_change_and_vanish():
    given = [{"coolant_flow_lpm": [1, 2]}, {"coolant_flow_lpm": [1, None]}, {}, {"class": [3, 4]}]
    log = [json.dumps(SOUND[0] | {"metrics": metrics | {"new": [0, 0]}}).encode() for metrics in given]
    misshapen = json.dumps(SOUND[0] | {"metrics": given[0] | {"new": "x"}})

    assert [record.metrics for record in map(TelemetryDecoder(SITE).decode, log)] == given
    assert [record.metrics for record in map(TelemetryDecoder().decode, log)] == [{}] * 4
    assert decode_telemetry(misshapen, SITE).metrics == given[0]


@given(logs, st.integers(0, len(SOUND)))
def test_no_log_stops_a_worker_or_comes_out_otherwise_after_a_restart(log, cut):
    records = incoming(log)
    whole = TelemetryToSummaries(PLACE, None).process(records)
    before = TelemetryToSummaries(PLACE, None)
    resumed = before.process(records[:cut]) + TelemetryToSummaries(PLACE, before.snapshot()).process(records[cut:])
    fleet = SummariesToAlerts(PLACE, None)

    assert sorted(resumed) == sorted(whole)
    assert sent_to("dead-letters", fleet.process(incoming(sent_to("summaries", whole)))) == []
    SummariesToAlerts(PLACE, fleet.snapshot())


@pytest.mark.system
@given(logs, st.integers(0, len(SOUND)))
def test_partitions_come_out_together_as_they_do_alone(log, cut):
    def fetched():
        first, second = (TelemetryToSummaries(PLACE._replace(partition=each, partitions=2), None) for each in (0, 1))
        return {first: incoming(log), second: incoming(log[cut:])}

    assert [*process_together(fetched()).values()] == [stage.process(records) for stage, records in fetched().items()]


def test_closed_windows_do_not_wait_for_the_garbage_collector():
    gc.collect()
    gc.disable()
    try:
        before = sum(isinstance(each, WindowBuffer) for each in gc.get_objects())
        stage = TelemetryToSummaries(PLACE, None)
        summaries = sent_to("summaries", stage.process(incoming([json.dumps(each).encode() for each in SOUND])))
        kept = sum(isinstance(each, WindowBuffer) for each in gc.get_objects()) - before
    finally:
        gc.enable()

    assert len(summaries) > 10
    assert kept <= 2


def test_one_reading_from_the_future_does_not_blind_its_node():
    slow = list(scene(400, lambda t, gpu: {"sm_clock_mhz": 1400} if gpu == 1 else {}, step=10))
    slow[2] = slow[2].model_copy(update={"time": at(10 * 365 * 86_400)})

    alerts = sent_to("alerts", through_both_stages([record.encode() for record in slow]))

    assert [json.loads(alert)["kind"] for alert in alerts] == ["slow_gpu"]


def test_a_summary_too_large_for_kafka_is_dead_lettered():
    def steps(second):
        return [{"job": f"{second}-{rank}".ljust(255, "x"), "count": 1, "step_s": 1} for rank in range(1000)]

    jobs = [str(number).ljust(255, "x") for number in range(48)]
    crowded = {"gpus": [{"index": index, "jobs": jobs} for index in range(64)], "metrics": {}}
    log = [
        record
        | (
            crowded
            if place % 2
            else {"gpus": [{"index": index} for index in range(64)], "metrics": {}, "steps": steps(place)}
        )
        for place, record in enumerate(SOUND[:9])
    ]

    outgoing = through_both_stages([json.dumps(record).encode() for record in log])

    assert max(len(each.value) for each in outgoing) <= MAX_RECORD_BYTES
    assert "it is a summary" in json.loads(sent_to("dead-letters", outgoing)[0])["reason"]


def test_an_alert_too_large_for_kafka_lists_the_subjects_that_fit():
    names = [str(number).ljust(255, "é") for number in range(2000)]
    nodes = [{"node": name, "time": record["time"], "gpus": [{"index": 0}]} for record in SOUND[:3] for name in names]
    records = incoming([json.dumps(node).encode() for node in nodes], step_s=30 / len(nodes))
    ticks = incoming([b'{"type": "tick", "time": "2026-01-01T00:00:00Z"}'] * 30)[3:]
    for place, tick in enumerate(ticks):
        tick.offset = len(records) + place
    roomy = PLACE._replace(max_nodes=len(names))

    summaries = sent_to("summaries", TelemetryToSummaries(roomy, None).process(records + ticks))
    (alert,) = sent_to("alerts", SummariesToAlerts(roomy, None).process(incoming(summaries)))

    assert len(alert) <= MAX_RECORD_BYTES
    assert len(json.loads(alert)["subjects"]) == len(names) // 2
