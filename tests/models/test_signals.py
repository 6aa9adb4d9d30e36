"""What the kernel log, the driver's own verdicts and the host add to the GPUs' readings."""

import pytest

from gpuvigil.schemas.surroundings import Host
from gpuvigil.schemas.telemetry import Event, Telemetry
from tests.support.scenes import (
    HOUR,
    MINUTE,
    alerts_of,
    at,
    between,
    scene,
    seconds_in,
    story,
    with_events,
    with_reboots,
)


def scene_with_events(seconds, events, *script):
    return with_events(scene(seconds, *script, step=10), events)


def xid(code, **details):
    return Event(type="xid", gpu=1, code=code, **details)


def sxid(code, *, fatal):
    return Event(type="sxid", code=code, pci="0000:05:00", fatal=fatal)


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([xid(149, fatal=True)], [("critical", "reset_gpu", "Xid 149")]),
        ([xid(149, fatal=False)], [("info", "watch", "Xid 149")]),
        ([xid(149)], [("warning", "inspect", "Xid 149")]),
        ([xid(154, recovery_action=2), xid(94)], [("critical", "reboot", "Xid 94")]),
        ([xid(64), xid(154, recovery_action=1)], [("critical", "replace", "Xid 64")]),
        ([xid(154, recovery_action=0)], []),
        ([sxid(20034, fatal=True)], [("critical", "reboot", "SXid 20034")]),
        ([sxid(12028, fatal=False)], [("warning", "restart_job", "SXid 12028")]),
        ([sxid(11012, fatal=False), sxid(22013, fatal=False)], []),
    ],
)
def test_what_the_kernel_log_says_decides_the_severity_and_the_action(events, expected):
    alerts = alerts_of(scene_with_events(60, {20: events}))

    assert [(each.severity, each.action, each.summary.split("logged ")[1].split(":")[0]) for each in alerts] == expected


def test_an_operators_override_stands_above_the_kernel_log():
    assert alerts_of(scene_with_events(60, {20: [xid(149, fatal=True)]}), xids={149: {"kind": "ignore"}}) == []


def test_a_switch_fault_is_the_nodes_and_resolves_and_those_of_a_lost_gpu_are_no_second_alert():
    fault = {30: [sxid(20034, fatal=True)]}

    assert story(alerts_of(with_reboots(scene_with_events(HOUR + MINUTE, fault), HOUR))) == [
        ("xid", "critical", [None]),
        ("xid", "recovered", [None]),
    ]
    assert story(alerts_of(scene_with_events(50, fault | {20: [xid(79)]}))) == [("gpu_lost", "critical", [1])]


def test_a_recovery_that_the_driver_asks_for_is_open_for_as_long_as_it_asks():
    def script(t, gpu):
        return {"recovery_action": int(gpu == 2 and 60 <= t < 2 * HOUR)}

    fired, ended = alerts_of(scene(3 * HOUR, script, step=60))

    assert (fired.kind, fired.action, fired.subjects[0].gpu, seconds_in(fired)) == ("xid", "reset_gpu", 2, 60)
    assert seconds_in(ended) > 2 * HOUR


def test_a_gpu_known_only_by_its_address_is_named_so_and_comes_back_when_it_reports():
    logged = Telemetry(node="n1", time=at(0), gpus=[], events=[Event(type="xid", code=79, pci="0000:91:00")])
    back = (
        record.model_copy(update={"gpus": [record.gpus[0].model_copy(update={"pci": "0000:91:00"})]})
        for record in scene(10, gpus=1, start=600)
    )

    alerts = alerts_of([logged], back)

    assert story(alerts) == [("gpu_lost", "critical", [None]), ("gpu_lost", "recovered", [None])]
    assert alerts[0].summary == "GPU 0000:91:00 on n1 fell off the bus (Xid 79)"


def test_a_fabric_that_a_gpu_does_not_join_is_one_alert_for_its_node():
    alerts = alerts_of(scene(10 * MINUTE, lambda t, gpu: {"fabric_ready": 0}, step=10))

    assert story(alerts) == [("link_degraded", "warning", [0, 1, 2, 3])]
    assert "fabric manager" in alerts[0].summary


def test_a_driver_that_was_released_on_purpose_raises_nothing():
    away = (Telemetry(node="n1", time=at(t), gpus=[], driver_status="released") for t in range(300, 1200, 10))

    assert alerts_of(scene(300, step=10), away, scene(300, step=10, start=1200)) == []


@pytest.mark.parametrize(
    ("host", "cause"),
    [
        (Host(cpu_pct=20, iowait_pct=31), "waits for storage 31 %"),
        (Host(cpu_pct=99, iowait_pct=0), "CPUs are 99 % busy"),
        (Host(cpu_pct=20, network_drops_per_s=4000), "drops 4,000 packets"),
    ],
)
def test_a_starved_job_is_told_what_the_host_is_short_of(host, cause):
    starved = between(15 * MINUTE, HOUR, range(4), {"utilization_pct": 35, "power_w": 250, "temperature_c": 40})

    (alert,) = alerts_of(scene(35 * MINUTE, starved, step=5, host=host))

    assert (alert.kind, alert.evidence["host_cpu_pct"]) == ("input_bound", host.cpu_pct)
    assert cause in alert.summary
