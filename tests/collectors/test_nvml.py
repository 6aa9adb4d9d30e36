import sys

import pytest

from gpuvigil.schemas.metrics import GIB, METRICS
from tests.support.commands import error_of, eventually, json_lines, run

GPU_LOST, UNKNOWN_ERROR = 15, 999


@pytest.fixture
def collector(start, fake_nvml):
    command = start("collect", "--stdout", "--interval", 0.05, env=fake_nvml.env)
    command.next_record()
    return command


def statuses(record):
    return [gpu.get("status") for gpu in record["gpus"]]


def test_readings_arrive_in_their_documented_units(fake_nvml):
    env = fake_nvml.env | {"GPUVIGIL_LABELS": '{"rack": "r1"}'}

    (record,) = json_lines(run("collect", "--stdout", "--count", 1, "--node", "n1", env=env).stdout)

    assert (record["node"], record["driver_version"]) == ("n1", "580.105.08")
    assert record["labels"] == {"rack": "r1"}
    assert record["booted_at"] < record["time"]
    assert record["gpus"][2] == {
        "index": 2,
        "uuid": "GPU-fake-2",
        "pci": "0000:9c:00",
        "model": "NVIDIA A100-SXM4-40GB",
    }
    assert record["metrics"].keys() <= METRICS.keys()
    assert {name: values[2] for name, values in record["metrics"].items()} == {
        "utilization_pct": 97,
        "memory_utilization_pct": 40,
        "memory_used_bytes": 10 * GIB,
        "memory_total_bytes": 40 * GIB,
        "temperature_c": 62,
        "memory_temperature_c": 70,
        "shutdown_temperature_c": 92,
        "slowdown_temperature_c": 89,
        "max_memory_temperature_c": 95,
        "max_operating_temperature_c": 85,
        "power_w": 250.5,
        "power_limit_w": 400,
        "default_power_limit_w": 400,
        "energy_j": 5_000_000_250,
        "sm_clock_mhz": 1395,
        "max_sm_clock_mhz": 1410,
        "memory_clock_mhz": 1215,
        "clock_event_reasons": 4,
        "ecc_corrected_total": 7,
        "ecc_uncorrected_total": 0,
        "remapped_rows_corrected_total": 2,
        "remapped_rows_uncorrected_total": 1,
        "remap_pending": 0,
        "remap_failed": 0,
        "pcie_link_generation": 4,
        "pcie_link_width": 16,
        "pcie_replays_total": 3,
    }


def test_an_unsupported_metric_is_absent_and_never_zero(collector):
    metrics = collector.next_record()["metrics"]

    assert "fan_pct" not in metrics
    assert metrics["memory_temperature_c"] == [70, None, 70, 70]


@pytest.mark.parametrize("code", [GPU_LOST, UNKNOWN_ERROR])
def test_a_lost_gpu_costs_only_itself_and_keeps_its_name(collector, fake_nvml, code):
    fake_nvml.set("error_2", code)

    record = collector.next_record(lambda record: statuses(record) == [None, None, "lost", None])

    assert record["gpus"][2]["uuid"] == "GPU-fake-2"
    assert record["metrics"]["temperature_c"] == [60, 61, None, 63]


def test_a_gpu_that_is_lost_from_the_start_is_reported(fake_nvml):
    fake_nvml.set("error_0", GPU_LOST)

    (record,) = json_lines(run("collect", "--stdout", "--count", 1, env=fake_nvml.env).stdout)

    assert statuses(record) == ["lost", None, None, None]


def test_each_xid_is_reported_once_with_its_gpu(collector, fake_nvml):
    def events():
        return [event for record in collector.records() for event in record["events"]]

    for count in (1, 2):
        fake_nvml.set("xid_3", 48)
        collector.wait_for(lambda count=count: len(events()) >= count)
    collector.next_record()

    assert events() == [{"type": "xid", "gpu": 3, "code": 48}] * 2


def test_a_call_that_never_returns_stalls_one_gpu_until_a_fresh_child_reads_it(collector, fake_nvml):
    fake_nvml.set("hang_1")
    record = collector.next_record(lambda record: statuses(record) == [None, "stalled", None, None])
    assert record["metrics"]["temperature_c"] == [60, None, 62, 63]

    fake_nvml.clear("hang_1")
    collector.next_record(lambda record: statuses(record) == [None] * 4)

    assert collector.interrupt() == 0
    assert not collector.left_a_process()


def test_a_driver_that_hangs_on_start_is_reported_and_waited_for(start, fake_nvml):
    fake_nvml.set("hang_init")
    collector = start("collect", "--stdout", "--interval", 0.05, env=fake_nvml.env)
    assert collector.next_record()["driver_status"] == "stalled"

    fake_nvml.clear("hang_init")

    assert "driver_status" not in collector.next_record(lambda record: record["gpus"])


def test_a_crash_inside_nvml_is_survived(collector, fake_nvml):
    fake_nvml.set("crash")

    collector.next_record(lambda record: record.get("driver_status") == "unavailable")

    assert statuses(collector.next_record(lambda record: record["gpus"])) == [None] * 4


def test_a_killed_collector_leaves_no_child(collector):
    collector.process.kill()
    collector.process.wait()

    assert eventually(lambda: not collector.left_a_process())


@pytest.mark.parametrize(("code", "cause"), [(12, "Install the NVIDIA driver"), (9, "modprobe"), (18, "Reboot")])
@pytest.mark.parametrize("command", ["collect", "watch"])
def test_no_driver_is_one_line_with_the_remedy(fake_nvml, command, code, cause):
    fake_nvml.set("init_error", code)

    assert cause in error_of(command, env=fake_nvml.env, status=1)


def test_watch_alerts_with_no_broker(start, fake_nvml):
    watch = start("watch", "--json", "--interval", 0.05, env=fake_nvml.env)
    watch.wait_for_log("Watching 4 GPUs")

    fake_nvml.set("xid_1", 48)
    watch.wait_for(watch.records)
    fake_nvml.set("error_2", GPU_LOST)
    watch.wait_for(lambda: watch.records()[1:])

    assert watch.interrupt() == 0
    assert [(alert["kind"], alert["subjects"][0]["uuid"]) for alert in watch.records()] == [
        ("xid", "GPU-fake-1"),
        ("gpu_lost", "GPU-fake-2"),
    ]


def test_collect_loads_none_of_the_heavy_libraries(start):
    code = "import sys, gpuvigil.cli; print(*{'faust', 'river', 'numpy'} & sys.modules.keys())"
    check = start("-c", code, program=sys.executable)

    assert check.process.wait() == 0
    assert check.stdout.strip() == ""
