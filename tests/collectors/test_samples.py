"""Public captures of real hardware give the values that their notes state."""

from collections import Counter
from datetime import timedelta

import pytest

from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.recording import Recording
from gpuvigil.schemas.units import MIB
from tests.support.scenes import alerts_of


def records_of(path):
    return list(Recording([path], ReadOptions()).records())


def first_gpu(record):
    return {name: values[0] for name, values in record.metrics.items()}


def memory(total, reserved):
    return {"memory_total_bytes": pytest.approx((total - reserved) * MIB, abs=2 * MIB)}


def limits(operating, slowdown, shutdown):
    names = ("max_operating_temperature_c", "slowdown_temperature_c", "shutdown_temperature_c")
    return dict(zip(names, (operating, slowdown, shutdown), strict=True))


def board(watts, sm_mhz, memory_mhz, generation):
    names = ("power_limit_w", "max_sm_clock_mhz", "memory_clock_mhz", "pcie_link_generation")
    return {name: value for name, value in zip(names, (watts, sm_mhz, memory_mhz, generation), strict=True) if value}


NARROW = {"pcie_link_width": 8, "memory_temperature_c": None}
FABRIC = {"slowdown_margin_c": -2, "fabric_ready": 1, "recovery_action": 0}

# GPUs, driver branch, and readings of the first GPU; None is absent.
SNAPSHOTS = {
    "l4-580.prom": (1, 580, {"memory_temperature_c": None, "sm_clock_mhz": 210, "memory_total_bytes": 22563 * MIB}),
    "l40s-595.prom": (1, 595, {"memory_temperature_c": None, "pcie_rx_bytes_per_s": 19831}),
    "vgpu-a100-10c-580.prom": (1, 580, {"temperature_c": None, "power_w": None, "sm_clock_mhz": 1410}),
    "t4-590-no-comments.prom": (1, 590, {"memory_temperature_c": None, "memory_clock_mhz": 5000}),
    "h100x8-580-pods-partial.prom": (8, 580, {"temperature_c": 30}),
    "a100.xml": (1, 570, board(400, 1410, 1215, 4) | memory(40960, 518) | limits(85, 89, 92) | {"fabric_ready": None}),
    "h100.xml": (8, 580, board(700, 1980, 2619, 5) | memory(81559, 480) | FABRIC | {"temperature_margin_c": 58}),
    "b200.xml": (8, 580, board(1000, 1965, 3996, 5) | memory(183359, 728) | FABRIC | {"slowdown_margin_c": -3}),
    "gb200.xml": (4, 580, board(1200, 2062, 3996, 5) | memory(189471, 742) | FABRIC),
    "gb300.xml": (4, 580, board(1400, 2070, 3996, 6) | memory(284208, 947) | FABRIC),
    "l40s.xml": (1, 595, board(350, 2520, None, None) | memory(46068, 609) | NARROW),
    "t4.xml": (1, 595, board(70, 1590, None, None) | memory(15360, 448) | limits(85, 93, 96) | NARROW),
    "a100-80gb-mig-535.xml": (
        1,
        535,
        board(500, 1410, 1593, 4) | memory(81920, 869) | {"utilization_pct": None, "remap_failed": None},
    ),
    "a10g-515.xml": (1, 515, NARROW | {"pcie_link_generation": 1}),
    "t4-515.xml": (1, 515, NARROW | {"power_w": 26.78, "power_limit_w": 70, "clock_event_reasons": 0}),
}


@pytest.fixture
def sample(samples):
    return lambda name: records_of(next(samples.glob(f"*/{name}")))


@pytest.mark.parametrize("name", SNAPSHOTS)
def test_a_snapshot_gives_its_values(sample, caplog, name):
    gpus, branch, expected = SNAPSHOTS[name]

    (record,) = sample(name)

    assert (len(record.gpus), record.driver_version[:3], record.events) == (gpus, str(branch), [])
    assert len({gpu.pci for gpu in record.gpus}) == gpus
    assert {metric: first_gpu(record).get(metric) for metric in expected} == expected
    assert "skipped" not in caplog.text


def test_who_uses_the_gpus(sample):
    (with_pods,), (guest,) = sample("h100x8-580-pods-partial.prom"), sample("vgpu-a100-10c-580.prom")
    (with_mig,), (with_processes,) = sample("a100-80gb-mig-535.xml"), sample("t4-515.xml")

    assert [gpu.jobs for gpu in with_pods.gpus[:2]] == [["dynamo-workload/vllm-agg-0-vllmdecodeworker-s65j5"], None]
    assert guest.gpus[0].vgpu
    assert [(each.instance, each.memory_used_bytes) for each in with_mig.instances] == [
        (instance, 12 * MIB) for instance in (3, 4, 5, 6)
    ]
    assert [(each.pid, each.memory_used_bytes / MIB) for each in with_processes.processes] == [(675, 22), (5762, 1005)]


def test_a_terminal_session_gives_the_table_the_report_the_csv_and_dmon(sample):
    records = sample("h200-590-idle-and-load.txt")

    report, csv, *dmon = map(first_gpu, records[-7:])
    assert len(records) == 14
    assert (report | board(700, 1980, 3201, 5) | memory(143771, 614) | FABRIC) == report
    assert (report["temperature_c"], report["temperature_margin_c"]) == (52, 35)
    assert [report["power_w"], csv["power_w"], *(each["power_w"] for each in dmon)] == [
        627.32, 627.4, 630, 628, 629, 632, 630,
    ]  # fmt: skip
    assert [(each.pid, each.name) for each in records[-7].processes][2] == (10309, "./gpu_burn")


def test_a_session_under_mig_has_instances_and_no_utilisation(sample):
    records = sample("h100-mig-590-idle-and-load.txt")

    assert not any("utilization_pct" in record.metrics for record in records)
    assert [each.instance for each in records[-7].instances] == [2, 3, 9, 10]
    assert first_gpu(records[-7])["memory_used_bytes"] == pytest.approx(11125 * MIB, rel=0.01)


def held(record):
    """Only its energy moves, as a live GPU's does."""
    for minute in range(60):
        metrics = record.metrics | {"energy_j": [1000.0 * minute] * len(record.gpus)}
        yield record.model_copy(update={"time": record.time + timedelta(minutes=minute), "metrics": metrics})


def test_healthy_hardware_raises_nothing_even_when_it_stays_so_for_an_hour(samples):
    paths = [*samples.glob("dcgm-exporter/*"), *samples.glob("nvidia-smi-q/*")]
    assert len(paths) == len(SNAPSHOTS) + 3

    for path in paths:
        records = records_of(path)
        assert alerts_of(records) == []
        assert [alert for alert in alerts_of(held(records[0])) if alert.category == "hardware"] == [], path


@pytest.mark.parametrize(
    ("name", "events", "alerts"),
    [
        ("no-xid-peermem-kmsg.log", {}, []),
        (
            "xid13-storm-dmesg-decode-iso.log",
            {("xid", "0000:38:00", 13): 629, ("xid", "0000:38:00", 43): 7},
            [("app_fault", "0000:38:00", 13)],
        ),
        (
            "xid48-63-94-dmesg-iso.log",
            {("xid", "0000:19:00", 48): 1, ("xid", "0000:19:00", 63): 1, ("xid", "0000:19:00", 94): 9},
            [("xid", "0000:19:00", 48)],
        ),
        (
            "xid79-sxid20034-quoted.log",
            # The other four SXid lines are details of these reports.
            {("xid", "0000:91:00", 79): 1}
            | {("sxid", f"0000:0{bus}:00", 20034): reports for bus, reports in ((5, 2), (6, 1), (7, 1))},
            [("gpu_lost", "0000:91:00", 79)],
        ),
    ],
)
def test_a_kernel_log_gives_its_events_and_one_alert_for_each_fault(sample, caplog, name, events, alerts):
    records = sample(name)

    assert Counter((each.type, each.pci, each.code) for record in records for each in record.events) == events
    latest = {alert.id: alert for alert in alerts_of(records)}.values()
    assert [(each.kind, each.subjects[0].pci, each.evidence["xids"][0]) for each in latest] == alerts
    assert "skipped" not in caplog.text


@pytest.mark.parametrize(
    ("name", "gpus", "step_s", "expected"),
    [
        ("own-headers-8gpu.csv.gz", 8, 0.3, {"temperature_c": 48, "utilization_pct": 100, "power_w": 397.3}),
        ("smi-table-a40.log.gz", 1, 60, {"temperature_c": 27, "power_w": 24, "memory_total_bytes": 46068 * MIB}),
        ("unknown-error-55ms.csv.gz", 1, 0.055, {"power_w": 46.19, "sm_clock_mhz": None}),
        ("nounits-4090.csv", 1, 0.007, {"power_w": 50.81, "sm_clock_mhz": 2520}),
    ],
)
def test_logs_as_people_saved_them(traces, caplog, name, gpus, step_s, expected):
    first, second, *_ = records = records_of(traces / "other" / name)

    assert {len(record.gpus) for record in records} == {gpus}
    assert (second.time - first.time).total_seconds() == pytest.approx(step_s, rel=0.05)
    assert {metric: first_gpu(first).get(metric) for metric in expected} == expected
    assert "skipped" not in caplog.text
    # In the first, GPU 1 runs far above its peers for a cause that is unknown.
    assert {subject.gpu for alert in alerts_of(records) for subject in alert.subjects} <= ({1} if gpus == 8 else set())
