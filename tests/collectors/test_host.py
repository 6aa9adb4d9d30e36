"""The kernel log, ports and host statistics of a live node. The kernel's lines are synthetic."""

import os
import shutil
import threading
import time
from contextlib import closing
from datetime import timedelta
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuvigil.collectors import source
from gpuvigil.collectors.host.host_stats import HostStats
from gpuvigil.collectors.host.infiniband import read_ports
from gpuvigil.collectors.host.kernel_messages import KernelMessages
from gpuvigil.collectors.host.kmsg import Kmsg
from gpuvigil.collectors.live import LiveNode
from gpuvigil.config import load_settings
from tests.support.commands import eventually
from tests.support.host import FakeHost
from tests.support.scenes import START, alerts_of

AT = "0000:9b:00"
UUID = "GPU-b6c3b2be-c55b-d076-fa0e-d464e4c7e08b"


def xid(code):
    return f"NVRM: Xid (PCI:{AT}): {code}, pid=1, name=a:b, text"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([f"NVRM: Xid ({AT}): 14, Channel 1"], [{"code": 14}]),
        ([f"NVRM: Xid (PCI:{AT} GPU-I:05 GPU-CI:00): 94, pid=7, Contained"], [{"code": 94}]),
        ([f"NVRM: Xid (PCI:{AT}): 45, Ch 8, caused by previous Xid 149"], [{"code": 45}]),
        ([f"NVRM: Xid (PCI:{AT}): 149, NETIR Fatal   XC0 i0 Link 08 (0x1)"], [{"code": 149, "fatal": True}]),
        ([f"NVRM: Xid (PCI:{AT}): 145, RLW Nonfatal XC0 i0 Link 08 (0x1)"], [{"code": 145, "fatal": False}]),
        (
            [f"NVRM: Xid (PCI:{AT}): 154, changed from 0x0 (None) to 0x4 (Drain and Reset)"],
            [{"code": 154, "recovery_action": 4}],
        ),
        ([f"NVRM: GPU at PCI:{AT}: {UUID}", xid(31), xid(31)], [{"code": 31, "uuid": UUID}] * 2),
        ([xid(79), f"NVRM: GPU {AT}.0: GPU has fallen off the bus."], [{"code": 79}]),
        ([f"NVRM: GPU {AT}.0: GPU has fallen off the bus.", xid(79)], [{"type": "off_bus"}, {"code": 79}]),
        (
            [
                f"NVRM: The NVIDIA GPU {AT}.0",
                "NVRM: (PCI ID: 10de:2330) installed here has",
                "NVRM: fallen off the bus",
            ],
            [{"type": "off_bus"}],
        ),
        (
            [rf"NVRM: The NVIDIA GPU {AT}.0\x0aNVRM: (PCI ID: 1) has\x0aNVRM: fallen off the bus and"],
            [{"type": "off_bus"}],
        ),
        (
            [f"nvidia-nvswitch1: SXid (PCI:{AT}.0): 00028, {text}" for text in ("Non-fatal, Link 4", "Severity 0")],
            [{"type": "sxid", "code": 28, "fatal": False}],
        ),
        (["NVRM: loading NVIDIA UNIX x86_64 Kernel Module", "r8169 0000:01:00.0 eth0: RTL8168, XID 541"], []),
    ],
)
def test_the_drivers_messages(lines, expected):
    messages = KernelMessages()

    events = [event.model_dump(exclude_none=True) for line in lines if (event := messages.event(line, 100))]

    assert events == [{"type": "xid", "pci": AT} | each for each in expected]


def test_an_xid_that_both_nvml_and_the_kernel_tell_counts_once_and_a_repeat_again(collect, fake_nvml, host):
    collector = collect()
    host.log(xid(62))
    collector.wait_for(collector.events)
    fake_nvml.set("xid_1", 62)
    fake_nvml.set("xid_2", 45)
    collector.wait_for(lambda: collector.events()[1:])
    host.log(xid(45).replace("9b", "9c"))
    host.log(xid(13), priority=12)  # written by a program
    host.log(xid(62))
    host.log(xid(48))
    collector.wait_for(lambda: collector.events()[-1]["code"] == 48)

    assert [(event["gpu"], event["code"]) for event in collector.events()] == [(1, 62), (2, 45), (1, 62), (1, 48)]


def codes_of_a_run(host, *live):
    with closing(Kmsg(host.root, host.root / "state/cursor.json")) as kmsg:
        events = kmsg.read()
        for code in live:
            host.log(xid(code))
        events += kmsg.read()
        kmsg.save()
    return [event.code for event in events]


def test_a_restart_repeats_no_xid_and_misses_none(host):
    host.log(xid(1))
    assert codes_of_a_run(host, 2) == [2]
    host.log(xid(3))
    assert codes_of_a_run(host, 4) == [3, 4]
    assert codes_of_a_run(host) == []

    host.boot()
    host.log(xid(5))
    assert codes_of_a_run(host) == [5]

    host.write("state/cursor.json", "damaged")
    assert codes_of_a_run(host, 6) == [6]


def test_what_was_logged_hours_before_a_restart_keeps_its_own_time(host, fake_nvml, monkeypatch):
    for name, value in fake_nvml.env.items():
        monkeypatch.setenv(name, value)

    def run(count):
        with closing(LiveNode(load_settings(None), saves_cursor=True)) as node:
            records = list(islice(node.records(threading.Event()), count))
            node.save_cursor()
        return records

    before = [each.model_copy(update={"time": each.time - timedelta(hours=3)}) for each in run(1)]
    host.log("NVRM: Xid (PCI:0000:9a:00): 64, pid=1, x", "NVRM: Xid (PCI:0000:9b:00): 13, pid=1, x")
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + 7200)

    missed, now = run(2)

    assert ((now.time - missed.time).total_seconds(), now.events) == (7200, [])
    missed, *others = (each.model_copy(update={"booted_at": START}) for each in (missed, now, *before))
    still_open = {each.id: each for each in alerts_of(others, [missed])}.values()
    assert [(each.kind, each.subjects[0].gpu) for each in still_open if each.state == "firing"] == [("xid", 0)]


def ports_of(samples, node, tmp_path):
    shutil.copytree(samples / "infiniband" / node, tmp_path / "sys/class/infiniband", copy_function=shutil.copyfile)
    return {port.name: port for port in read_ports(tmp_path)}


def test_the_ports_of_an_h100_node(samples, tmp_path):
    ports = ports_of(samples, "h100-node", tmp_path)

    first, second, bond = ports.values()
    assert (first.name, first.up, first.rate_gbps, first.link_layer) == ("mlx5_0/1", True, 400, "InfiniBand")
    assert first.tx_bytes_total == 921770677727356
    assert (second.link_downed_total, second.saturated) == (255, ["link_downed_total"])
    assert (bond.name, bond.link_layer) == ("mlx5_bond_0/1", "Ethernet")


def test_old_devices_have_their_counters_elsewhere_or_none(samples, tmp_path):
    ports = ports_of(samples, "legacy-node", tmp_path)

    assert list(ports) == ["i40iw0/1", "mlx4_0/1", "mlx4_0/2"]
    assert (ports["i40iw0/1"].link_downed_total, ports["i40iw0/1"].rx_bytes_total) == (None, None)
    wide = tmp_path / "sys/class/infiniband/mlx4_0/ports/1/counters_ext/port_rcv_data_64"
    assert ports["mlx4_0/1"].rx_bytes_total == 4 * int(wide.read_text())


def test_ports_are_found_and_one_that_is_down_says_so(collect, host):
    host.write("sys/class/infiniband/mlx5_3/ports/1/state", "1: DOWN\n")
    host.write("sys/class/infiniband/mlx5_3/ports/1/rate", "2.5 Gb/sec (1X SDR)\n")

    assert collect().records()[0]["ports"] == [{"name": "mlx5_3/1", "up": False, "rate_gbps": 2.5}]


def test_host_stats_are_averages_since_the_reading_before(host, monkeypatch):
    def at(seconds, cpu, drops):
        monkeypatch.setattr(time, "monotonic", lambda: seconds)
        host.write("proc/stat", f"cpu  {cpu} 0 0 0 500 0\ncpu0 1 2 3")
        counts = f"9 9 0 {drops} 0 0 0 0 9 9 0 {drops} 0 0 0 0"
        host.write("proc/1/net/dev", f"Inter-| Receive\n face |bytes\n    lo: {counts}\n  eth0: {counts}\n")
        return stats.read().model_dump(exclude_none=True)

    for sensor, label, value in ((1, "Package id 0", 71000), (2, "Inlet Temp", 23500)):
        host.write(f"sys/class/hwmon/hwmon0/temp{sensor}_label", label)
        host.write(f"sys/class/hwmon/hwmon0/temp{sensor}_input", str(value))
    stats = HostStats(host.root)

    assert at(0, "100 0 100 100 100", 5) == {"inlet_temperature_c": 23.5}
    assert at(10, "140 0 120 110 130", 55) == {
        "cpu_pct": 60,
        "iowait_pct": 30,
        "network_drops_per_s": 10,
        "inlet_temperature_c": 23.5,
    }


def test_a_source_that_fails_or_hangs_stops_no_other(collect, host):
    host.write("proc/stat", "cpu garbage")
    (host.root / "sys/class/infiniband/mlx5_0/ports/1").mkdir(parents=True)
    # A read of a pipe with no writer never returns.
    os.mkfifo(host.root / "sys/class/infiniband/mlx5_0/ports/1/state")
    collector = collect()

    host.log(xid(48))

    assert collector.wait_for(collector.events)
    assert collector.next_record()["metrics"]["temperature_c"] == [60, 61, 62, 63]
    assert collector.stderr.count("Not reading host") == 1
    assert collector.interrupt() == 0


def test_a_source_that_hung_says_so_and_comes_back(monkeypatch):
    monkeypatch.setattr(source, "RETRY_S", 0)
    gate = threading.Event()
    slow = source.SlowSource("ports", gate.wait, period_s=0)
    eventually(lambda: slow.poll() is None and "does not answer" in str(slow.problem))

    gate.set()

    assert eventually(slow.poll) is True


_JUNK = st.binary(max_size=20) | st.text("0123456789,;: .-\n", max_size=30).map(str.encode)


@given(st.lists(_JUNK | st.sampled_from([b"4,1,2,-;", xid("").encode()[:-24], b"4: ACTIVE", b" Gb/sec"]), max_size=8))
def test_any_bytes_in_the_kernel_log_or_sysfs_are_survived(tmp_path_factory, pieces):
    host, content = FakeHost(tmp_path_factory.mktemp("host")), b"".join(pieces)
    for name in ("state", "rate", "link_layer", "counters/link_downed", "counters/port_xmit_data"):
        host.write(f"sys/class/infiniband/x/ports/1/{name}", "")
        (host.root / "sys/class/infiniband/x/ports/1" / name).write_bytes(content)
    with closing(Kmsg(host.root, None)) as kmsg:
        kmsg.read()
        (host.root / "dev/kmsg").write_bytes(content + b"\n")
        host.log(xid(48))

        assert kmsg.read()[-1].code == 48
    assert len(read_ports(host.root)) == bool(content.decode(errors="replace").strip())
