import gzip

import pytest

from gpuvigil.schemas.errors import InputError
from tests.support.scenes import alerts_of, story
from tests.support.smi_output import faults, gpu_report, report

RULE = "_" * 44
OPENING = """\
Start of NVIDIA bug report log file.

nvidia-bug-report.sh Version: 1

Date: Mon Jan  5 12:59:40 PM CET 2026
uname: Linux gpu7 5.15.0 #1 SMP Tue Mar 4 10:00:00 UTC 2025 x86_64 GNU/Linux
"""
XID = "NVRM: Xid (PCI:0000:11:00): 48, pid=1, name=python, An uncorrectable error"
FELL_OFF = "NVRM: Xid (PCI:0000:11:00): 79, pid=1, GPU has fallen off the bus."
LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  535.104.05"
SOUND = "/usr/bin/nvidia-smi --query\n" + report(gpu_report(0), gpu_report(1))


def bug_report(*sections):
    return gzip.compress("".join(f"{RULE}\n\n{each}\n" for each in (OPENING, *sections)).encode())


def logs(*messages):
    """The same messages, ten minutes apart from 12:00, in syslog, the journal and dmesg."""
    dated = [f"Jan  5 12:{n}0:00 gpu7.example kernel: " for n in range(len(messages))]
    dmesg = [f"[{7200 + 600 * n}.000000] {text}" for n, text in enumerate(messages)]
    syslog, journal = map(str.__add__, dated, dmesg), map(str.__add__, dated, messages)
    scanned = ["Scanning kernel log files:", "  /var/log/kern.log:", *syslog, "  journalctl -b -0:", *journal]
    return "\n".join(scanned), "\n".join(["dmesg:", "[    0.000000] Linux version 5.15.0", *dmesg])


def information(bus, uuid="GPU-abc", firmware="92.00.36.00.10", excluded="No"):
    return (
        f"*** /proc/driver/nvidia/./gpus/0000:{bus}:00.0/information\n*** ls: -r--r--r-- 1 root root 0\n"
        f"Model: \t\t NVIDIA A40\nGPU UUID: \t {uuid}\nVideo BIOS: \t {firmware}\nGPU Excluded:\t {excluded}"
    )


def events_of(records):
    return [(f"{record.time:%F %R}", event.code or event.type) for record in records for event in record.events]


def test_it_is_one_node_whose_repeated_excerpts_count_once(read, caplog):
    other_logs = f"*** /var/log/nvidia-installer.log\n[ 9.000000] {XID}", "*** /var/log/Xorg.0.log\n[ 99999.123] (II) A"

    records = read(bug_report(*other_logs, *logs(XID, XID), SOUND), "nvidia-bug-report.log.gz")

    assert {record.node for record in records} == {"gpu7"}
    assert events_of(records) == [("2026-01-05 12:00", 48), ("2026-01-05 12:10", 48)]
    assert (f"{records[-1].time:%F %R}", len(records[-1].gpus)) == ("2026-01-05 13:00", 2)
    assert faults(records) == [("xid", [1])]
    assert caplog.text == ""


def test_dmesg_alone_ends_when_the_report_was_written(read):
    assert events_of(read(bug_report(logs(XID, XID)[1], SOUND))) == [("2026-01-05 12:50", 48), ("2026-01-05 13:00", 48)]


def test_a_sound_node_raises_nothing(read):
    sections = *logs(LOADED), information(10), SOUND

    assert faults(read(bug_report(*sections))) == []


def test_a_fault_in_its_nvidia_smi_section_counts(read):
    smi = report(gpu_report(0), gpu_report(1, "    Remapped Rows\n        Remapping Failure Occurred  : Yes"))

    assert faults(read(bug_report(smi))) == [("memory_errors", [1])]


def test_pcie_errors_and_messages_of_several_lines_count(read):
    dmesg = """\
dmesg:
[ 10.000000] nvidia 0000:11:00.0: PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer
[ 90.000000] NVRM: API mismatch: the client has the version 535.2, but
             NVRM: this kernel module has the version 535.1.  Please
             NVRM: make sure that they have the same version.
"""
    failure = "/usr/bin/nvidia-smi --query\nFailed to initialize NVML: Driver/library version mismatch"

    records = read(bug_report(dmesg, failure))

    fatal, mismatch, *_ = (event for record in records for event in record.events)
    assert (fatal.type, fatal.pci, mismatch.module_version) == ("pcie_fatal", "0000:11:00", "535.1")
    assert [kind for kind, _ in faults(read(bug_report(failure)))] == ["driver_stalled"]


def test_the_drivers_files_name_a_gpu_that_nvidia_smi_cannot_reach(read):
    version = "*** /proc/driver/nvidia/version\nNVRM version: NVIDIA UNIX x86_64 Kernel Module  535.104.05  Sat"
    smi = "/usr/bin/nvidia-smi --query\nUnable to determine the device handle for GPU0000:11:00.0: Unknown Error"

    (record,) = read(bug_report(version, information(10, firmware="??.??"), information(11), smi))

    assert [(gpu.index, gpu.uuid, gpu.status) for gpu in record.gpus] == [(1, "GPU-abc", "lost")]
    assert record.driver_version == "535.104.05"


@pytest.mark.parametrize(
    ("sections", "lost"),
    [
        ((information(12, "GPU-????", "??.??"), SOUND), ["0000:12:00"]),
        ((information(12, firmware="??.??"), "nvidia-smi --query\nNo devices were found"), ["0000:12:00"]),
        ((information(11, "GPU-????", "??.??"), SOUND), []),
        ((information(12), SOUND), []),
        ((information(12, firmware="??.??", excluded="Yes"), SOUND), []),
    ],
    ids=["not started", "the only one", "asleep", "hidden", "excluded"],
)
def test_a_gpu_that_the_driver_could_not_start_is_lost(read, sections, lost):
    (record,) = read(bug_report(*sections))

    assert [gpu.pci for gpu in record.gpus if gpu.status == "lost"] == lost


def test_a_gpu_that_the_log_and_nvidia_smi_both_show_lost_is_one_alert(read):
    smi = "Unable to determine the device handle for GPU1: 0000:11:00.0: Unknown Error\n" + report(gpu_report(0))

    assert story(alerts_of(read(bug_report(*logs(FELL_OFF), smi)))) == [("gpu_lost", "critical", [1])]


def test_a_loss_before_the_driver_last_loaded_is_over(read):
    alerts = alerts_of(read(bug_report(*logs(FELL_OFF, LOADED), SOUND)))

    assert [state for _, state, _ in story(alerts)] == ["critical", "recovered"]


def test_one_with_nothing_to_judge_is_refused(read):
    with pytest.raises(InputError, match="bug report with no nvidia-smi output"):
        read(bug_report("*** /etc/issue\nDebian"))
