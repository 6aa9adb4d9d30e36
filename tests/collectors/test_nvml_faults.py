"""What NVML says of a faulty GPU: its events, its call for a reset, and its record of memory errors."""

import pytest

from gpuvigil.collectors.nvml.events import GPU_UNAVAILABLE, RECOVERY_ACTION, XID, Notice, as_xids
from tests.support.commands import json_lines, run
from tests.support.kafka import free_ports
from tests.support.nvml import HOPPER

NOT_SUPPORTED, GPU_LOST, RESET_REQUIRED = 3, 15, 16
NO_DATA = -1


@pytest.fixture
def hopper(collect, fake_nvml):
    fake_nvml.set("generation", HOPPER)
    return collect()


def first_metrics(fake_nvml):
    (record,) = json_lines(run("collect", "--stdout", "--count", 1, env=fake_nvml.env).stdout)
    return record["metrics"]


def test_an_unavailable_gpu_gives_its_xid_though_its_readings_hang(hopper, fake_nvml):
    fake_nvml.set("hang_1")
    hopper.next_record(lambda record: record["gpus"][1].get("status") == "stalled")

    fake_nvml.set("unavailable_1", 119)

    assert hopper.wait_for(hopper.events) == [{"type": "xid", "gpu": 1, "code": 119}]


def test_an_unavailable_gpu_with_no_code_is_lost_and_no_xid_is_invented(hopper, fake_nvml):
    fake_nvml.set("unavailable_2", NO_DATA)

    hopper.next_record(lambda record: [gpu.get("status") for gpu in record["gpus"]] == [None, None, "lost", None])

    assert hopper.events() == []


def test_a_change_of_recovery_action_is_xid_154_with_the_action(hopper, fake_nvml):
    fake_nvml.set("recovery_3", 2)
    fake_nvml.set("action_event_3", NO_DATA)

    (record,) = hopper.wait_for(lambda: [record for record in hopper.records() if record["events"]])

    assert record["events"] == [{"type": "xid", "gpu": 3, "code": 154, "recovery_action": 2}]
    assert record["metrics"]["recovery_action"] == [0, 0, 0, 2]


@pytest.mark.parametrize(
    ("notices", "action", "expected"),
    [
        ([(XID, 79), (GPU_UNAVAILABLE, 79)], None, [{"code": 79}]),
        ([(XID, 31), (XID, 31)], 0, [{"code": 31}] * 2),
        ([(XID, 154), (RECOVERY_ACTION, 0)], 4, [{"code": 154, "recovery_action": 4}]),
        ([(RECOVERY_ACTION, 0)], 0, [{"code": 154, "recovery_action": 0}]),
        ([(RECOVERY_ACTION, 2)], None, [{"code": 154, "recovery_action": 2}]),
        ([(RECOVERY_ACTION, 154)], None, [{"code": 154}]),
    ],
)
def test_events_of_several_types_give_each_xid_once(notices, action, expected):
    assert as_xids([Notice(*each) for each in notices], action) == expected


def test_a_wait_that_fails_for_one_gpu_hides_no_xid_of_another(hopper, fake_nvml):
    fake_nvml.set("wait_error_0", GPU_LOST)
    fake_nvml.set("xid_2", 48)

    assert hopper.wait_for(hopper.events) == [{"type": "xid", "gpu": 2, "code": 48}]


def test_a_gpu_that_refuses_events_under_mig_is_named_once_and_doctor_warns(collect, fake_nvml, host):
    fake_nvml.set("mig_1")
    fake_nvml.set("events_error_1", NOT_SUPPORTED)
    collector = collect()
    host.log("NVRM: Xid (PCI:0000:9b:00 GPU-I:05): 94, a contained error")
    fake_nvml.set("xid_0", 48)

    collector.wait_for(lambda: {(event["gpu"], event["code"]) for event in collector.events()} == {(0, 48), (1, 94)})
    assert collector.stderr.count("no events for GPU 1 (MIG), so only the kernel log") == 1

    no_kafka = {"GPUVIGIL_BROKERS": f"127.0.0.1:{free_ports(1)[0]}", "GPUVIGIL_CONNECT_TIMEOUT_S": 0.2}
    checks = json_lines(run("doctor", "--json", env=fake_nvml.env | no_kafka, status=1).stdout)
    (warning,) = (each["detail"] for each in checks if (each["check"], each["status"]) == ("nvml", "warning"))
    assert "kernel log" in warning


@pytest.mark.parametrize("call", ["", "fan_", "replays_", "sram_", "link_", "field_", "wait_"])
def test_reset_required_from_any_call_asks_for_a_reset_for_as_long_as_it_lasts(collect, fake_nvml, call):
    fake_nvml.set(f"{call}error_1", RESET_REQUIRED)
    collector = collect()
    records = collector.wait_for(lambda: collector.records()[14:] and collector.records()[1:])

    assert {tuple(record["metrics"]["recovery_action"]) for record in records} == {(None, 1, None, None)}
    assert not any("status" in gpu for record in records for gpu in record["gpus"])

    fake_nvml.clear(f"{call}error_1")
    collector.next_record(lambda record: "recovery_action" not in record["metrics"])


def test_the_drivers_own_recovery_action_comes_before_a_reset(fake_nvml):
    for name, value in (("generation", HOPPER), ("recovery_0", 2), ("field_error_0", 16), ("field_error_1", 16)):
        fake_nvml.set(name, value)

    assert first_metrics(fake_nvml)["recovery_action"] == [2, 1, 0, 0]


def test_watch_advises_a_reset_when_every_call_asks_for_one(start, fake_nvml):
    watch = start("watch", "--json", "--interval", 0.05, env=fake_nvml.env)
    watch.wait_for_log("Watching 4 GPUs")

    fake_nvml.set("error_2", RESET_REQUIRED)

    alert = watch.wait_for(watch.records)[0]
    assert (alert["kind"], alert["action"], alert["subjects"][0]["gpu"]) == ("xid", "reset_gpu", 2)


def test_the_first_record_has_retired_pages_and_the_sram_flag(fake_nvml):
    fake_nvml.set("retired_0", 5)
    fake_nvml.set("sram_3")

    metrics = first_metrics(fake_nvml)

    assert (metrics["retired_pages"], metrics["retirement_pending"]) == ([7, None, None, None], [1, None, None, None])
    assert metrics["sram_threshold_exceeded"] == [0, 0, 0, 1]


def test_the_rare_calls_run_once_and_again_after_an_uncorrectable_error(collect, fake_nvml):
    collector = collect()
    collector.wait_for(lambda: collector.records()[25:])
    assert sorted(fake_nvml.written("rare_calls")) == [0, 1, 2, 3]

    fake_nvml.set("sram_2")
    fake_nvml.set("uncorrected_2")

    collector.next_record(lambda record: record["metrics"]["sram_threshold_exceeded"] == [0, 0, 1, 0])
