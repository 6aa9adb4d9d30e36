"""`check` on this machine, and how `verify` judges a load."""

import json
import re

import pytest

from gpuvigil.models.detectors.registry import Registry
from gpuvigil.schemas.answers import NodeFitness, UnderLoad
from gpuvigil.verify.load_output import outcome_of
from gpuvigil.verify.trial import Trial
from gpuvigil.verify.under_load import shortfalls, under_load
from gpuvigil.verify.verdict import judge
from tests.support.commands import run
from tests.support.kafka import free_ports
from tests.support.scenes import IDLE, alerts_of, between, scene

SOUND = {"model": "H100", "temperature_c": 60, "power_w": 600, "clock_mhz": 1900}
LINKS = {"pcie_generation": 5, "pcie_width": 16, "nvlinks_up": 18}


@pytest.mark.parametrize(
    ("controls", "expect", "status", "told"),
    [
        ({}, {"gpus": 4, "model": "*A100*", "vbios": "92.*", "ecc": True, "nvlinks": 12}, 0, "n1: fit\n"),
        ({"gpus": 7}, {"gpus": 8}, 1, "it has 7 GPUs, not 8"),
        ({"ecc_off_2": 1}, {"ecc": True}, 1, "GPU 2 has ECC off"),
        ({}, {"ports": 8}, 1, "it has 0 ports up, not 8"),
        ({"sram_1": 1}, {}, 1, "GPU 1 on n1 has had more uncorrectable errors"),
        ({"error_3": 15}, {}, 1, "GPU 3 on n1"),
        ({"no_ecc": 1}, {}, 0, "n1: fit, but not checked for memory_errors (needs"),
        ({"vgpu": 1}, {"nvlinks": 12}, 3, "nvlinks is expected, and cannot be read"),
        ({"init_error": 9}, {}, 3, "unknown: Cannot read the GPUs"),
    ],
)
def test_check_reads_this_machine(fake_nvml, controls, expect, status, told):
    for name, value in controls.items():
        fake_nvml.set(name, value)
    env = fake_nvml.env | {"GPUVIGIL_NODE": "n1", "GPUVIGIL_EXPECT": json.dumps([expect])}

    assert told in run("check", env=env, status=status).stdout


XID = "NVRM: Xid (PCI:0000:9a:00): {}, pid=71, name=python, it went wrong"
LOADED = "NVRM: loading NVIDIA UNIX x86_64 Kernel Module  570.86.15  Thu Jan 23 23:23:10 UTC 2025"
MISMATCH = "NVRM: API mismatch: the client has the version 575.57.08, but this kernel module has the version 570.86.15."


@pytest.fixture
def check(fake_nvml, host):
    """The reasons why this machine is unfit."""

    def check(*flags, **env):
        answer = run("check", "--json", *flags, env=fake_nvml.env | {"GPUVIGIL_NODE": "n1"} | env, status=None)
        return " ".join(json.loads(answer.stdout)["reasons"])

    return check


@pytest.mark.parametrize(
    ("lines", "told"),
    [
        ([XID.format(79)], "GPU 0 on n1 fell off the bus"),
        ([*[XID.format(13)] * 5000, XID.format(48)], "GPU 0 on n1 logged Xid 48"),
        ([XID.format(64), LOADED], "GPU 0 on n1 logged Xid 64"),
        ([XID.format(48), LOADED], ""),
        ([XID.format(13), MISMATCH, MISMATCH.replace("575", "580")], ""),
    ],
    ids=range(5),
)
def test_check_finds_what_this_boot_has_logged_and_nothing_has_mended(check, host, lines, told):
    for number, line in enumerate(lines):
        host.log(line, age_s=1 - number / len(lines))

    reasons = check()

    assert reasons.startswith(told)
    assert bool(reasons) == bool(told)


def test_check_lets_a_logged_fault_go_after_its_repair_or_on_an_operators_word(check, host, fake_nvml):
    host.log(XID.format(48), XID.format(64).replace("9a", "9b"), XID.format(119).replace("9a", "9c"))
    assert re.findall(r"Xid (\d+)", check()) == ["48", "119", "64"]

    fake_nvml.set("reset_0")
    fake_nvml.set("reset_1")
    assert re.findall(r"Xid (\d+)", check()) == ["119", "64"]
    assert check("--repaired") == check() == ""

    host.log(XID.format(48))
    assert "Xid 48" in check()


@pytest.mark.parametrize(
    "mistake",
    [
        "boot_grace = 5",
        "brokers = kafka:9092",
        "[detectors.overheting]\nfire_after_s = 1",
        '[[rules]]\nnode = ["other"]\nenabled = false',
        '[[rules]\nnodes = ["other"]\nenabled = false',
        '[actions]\nkinds = ["xid",\ndry_run = false',
        '[[expect]]\nmodle = "*B200*"',
        "# caf\udce9",
    ],
)
def test_a_mistake_in_the_config_leaves_the_rest_of_it_in_force(fake_nvml, tmp_path, mistake):
    expect = "[[expect]]\ngpus = 8\n"
    text = expect + mistake if mistake.startswith("[") else f"{mistake}\n{expect}"
    (config := tmp_path / "c.toml").write_text(f'node = "n1"\n{text}\n', errors="surrogateescape")
    fake_nvml.set("sram_1")

    checked = run("check", "--config", config, env=fake_nvml.env, status=1)

    assert "n1 is not as expected: it has 4 GPUs, not 8; GPU 1 on n1 has had more" in checked.stdout
    assert "Checking with the rest of the config" in checked.stderr


@pytest.mark.parametrize("mistake", ['nodes = ["small*"]\ngpu = 4', 'node = ["small*"]\ngpus = 4', "gpus = four"])
def test_a_mistake_in_an_exception_does_not_hold_its_nodes_to_the_general_rule(fake_nvml, tmp_path, mistake):
    (config := tmp_path / "c.toml").write_text(f'node = "small1"\n[[expect]]\ngpus = 8\n[[expect]]\n{mistake}\n')

    assert run("check", "--config", config, env=fake_nvml.env).stdout == "small1: fit\n"


def test_a_server_that_does_not_answer_makes_no_node_fit():
    assert "n1: unknown" in run("check", "n1", "--url", f"http://127.0.0.1:{free_ports(1)[0]}", status=3).stdout


def test_verify_refuses_a_bad_name_before_it_loads_anything():
    assert "--by takes" in run("verify", "n1", "--by", "x" * 256, "--", "true", status=2).stderr


def gpu(index, **changes):
    return UnderLoad(gpu=index, **SOUND | LINKS | changes)


@pytest.mark.parametrize(
    ("changes", "references", "told"),
    [
        ({}, "past peers cohort", None),
        ({"power_w": 700, "temperature_c": 74, "clock_mhz": 1400}, "past", None),
        ({"temperature_c": 74}, "past", "runs at 74 °C, where this slot had 60 °C"),
        ({"temperature_c": 74}, "peers", None),
        ({"temperature_c": 84}, "cohort", "where other nodes have 60 °C"),
        ({"clock_mhz": 1500, "power_w": 500}, "peers", "runs at 1500 MHz"),
        ({"power_w": 400}, "peers", "draws 400 W"),
        ({"nvlinks_up": 16}, "past", "NVLinks up are 16"),
        ({"pcie_generation": 3}, "peers", "PCIe generation is 3"),
        ({"model": "H200", "temperature_c": 84}, "past peers cohort", None),
    ],
)
def test_a_gpu_is_compared_with_its_slots_past_and_its_peers(changes, references, told):
    sound = [gpu(0)] * ("past" in references) + [gpu(None)] * ("cohort" in references)

    found = list(shortfalls(gpu(0, **changes), [gpu(1), gpu(2)] * ("peers" in references), sound))

    assert [told in each for each in found] == [True] * bool(told), found


def test_a_slot_that_was_always_narrower_than_its_neighbours_passes():
    assert list(shortfalls(gpu(0, pcie_width=8), [gpu(1), gpu(2)], [gpu(0, pcie_width=8)])) == []


def test_only_the_warm_half_of_the_load_counts():
    def script(t, index):
        return between(0, 21, [0], IDLE)(t, index) or {"temperature_c": 40 if t < 55 else 70}

    records = list(scene(101, script))

    own, seconds = under_load(records, records[0].gpus[0])

    assert (own.temperature_c, seconds) == (70, 80)


def dcgmi(*results, root="DCGM Diagnostic"):
    tests = [{"name": "memory", "results": [{"status": "Skip"}]}, {"name": "PCIe", "results": results}]
    return {root: {"test_categories": [{"category": "Integration", "tests": tests}]}}


def printed(report, prefix=""):
    return "\n".join(prefix + line for line in json.dumps(report, indent="\t", separators=(",", " : ")).splitlines())


PASS = {"status": "Pass"}
FAIL_3 = {"gpu_id": "1", "status": "Fail", "warnings": "Too slow."}
FAIL_4 = {"entity_group": "GPU", "entity_id": 1, "status": "Fail", "warnings": [{"warning": "Too slow."}]}
TOO_SLOW = "dcgmi's test PCIe failed on GPU 1: Too slow."
TABLE = """\
| Diagnostic                | Result                     |
|-----  Deployment  --------+----------------------------|
| Denylist                  | Pass                       |
| PCIe                      | {}                         |
|                           | {}                         |
"""
BURNT = "100.0%  proc'd: 900 (50 Gflop/s) - {} errors: 0 - 0 {}  temps: 70 C - 70 C\nTested 2 GPUs:\n\tGPU 0: OK\n{}"


@pytest.mark.parametrize(
    ("output", "failure"),
    [
        (f"srun: job {{7}} queued\n{printed(dcgmi(PASS, FAIL_4))}\nConnection closed.", TOO_SLOW),
        (printed(dcgmi(PASS, FAIL_3, root="DCGM GPU Diagnostic"), "gpu01: "), TOO_SLOW),
        (printed(dcgmi(FAIL_4), " 0: ").replace("\n", "\r\n"), TOO_SLOW),
        (printed({"iterations": [dcgmi(PASS), dcgmi(FAIL_4)]}), TOO_SLOW),
        (printed({"iterations": [dcgmi(PASS), None], "Overall Result": "Fail", "Warning": "Lost."}), "failed: Lost."),
        (printed(dcgmi(PASS)) + printed(dcgmi(FAIL_3 | {"warnings": ["Too slow."]})), TOO_SLOW),
        (TABLE.format("Pass - GPUs: 0, 2", "Fail - GPU: 1"), "PCIe failed (Fail - GPU: 1)"),
        (TABLE.format("Fail", "GPU1: Fail").replace("| P", "gpu01: | P"), "PCIe failed (GPU1: Fail)"),
        (BURNT.format("-1", "(DIED!)", "\tGPU 1: OK"), "gpu-burn says: (DIED!)"),
        (BURNT.format("900", "", "\tGPU 1: FAULTY"), "gpu-burn says: GPU 1: FAULTY"),
        ("# nThread 1\n# Out of bounds values : 3 FAILED", "nccl-tests says: Out of bounds values : 3 FAILED"),
    ],
    ids=range(11),
)
def test_a_failure_is_found_however_the_load_prints_it(output, failure):
    (found,) = outcome_of(output, re.compile("")).failures

    assert found.endswith(failure)


@pytest.mark.parametrize(
    ("output", "passes_if", "doubt"),
    [
        (printed(dcgmi(PASS), "gpu01: "), None, None),
        (printed({"iterations": [dcgmi(PASS)] * 2, "Overall Result": "Pass"}), None, None),
        (TABLE.format("Pass - All", "GPU1: Pass"), None, None),
        (BURNT.format("900", "", "\tGPU 1: OK"), None, None),
        ("# nThread 1\n# Out of bounds values : 0 OK", None, None),
        ("all 8 fine", "all 8 fine", None),
        ("7 of 8 fine", "all 8 fine", "does not match"),
        ("", None, "has no verdict"),
        ("Segmentation fault", None, "has no verdict"),
        (printed(dcgmi(PASS))[:-9], None, "cut short"),
        (printed(dcgmi()), None, "passed no test"),
        (printed(dcgmi(PASS, {"status": "Warn"})), None, "gave warn"),
        (printed({"DCGM Diagnostic": {"runtime_error": "No host engine."}}), None, "No host engine."),
        (BURNT.format("900", "", ""), None, "no verdict on some GPUs"),
        ("# nThread 1\n# Out of bounds values : 0 OK\n# nThread 1", None, "gave no verdict"),
    ],
    ids=range(15),
)
def test_output_that_is_not_understood_is_no_pass(output, passes_if, doubt):
    outcome = outcome_of(output, passes_if and re.compile(passes_if))

    assert (outcome.failures, bool(outcome.doubt)) == ([], bool(doubt))
    assert (doubt or "") in (outcome.doubt or "")


@pytest.mark.parametrize(
    ("before", "result"),
    [
        (scene(2, xids={1: [(0, 48)]}), "failed"),
        (scene(2, xids={1: [(0, 94)]}), "passed"),
        (scene(2, between(0, 9, [0], {"status": "lost"})), "passed"),
        (scene(90, between(0, 99, [0], {"remap_failed": 1})), "failed"),
    ],
)
def test_a_load_stands_in_for_no_repair_that_it_cannot_show(before, result):
    node = NodeFitness(cluster="default", node="n1", fitness="unfit", faults=alerts_of(before))

    assert node.faults
    assert judge(node, Trial(list(scene(20)), [], None, None), [], Registry(), min_loaded_s=10).result == result
