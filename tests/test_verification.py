"""`check` on this machine, and how `verify` judges a load."""

import json

import pytest

from gpuvigil.collectors.dcgm.diagnostic import read_diagnostic
from gpuvigil.dashboard.answers import UnderLoad
from gpuvigil.verification import shortfalls, under_load
from tests.support.commands import run
from tests.support.kafka import free_ports
from tests.support.scenes import IDLE, between, scene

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


@pytest.mark.parametrize(
    ("root", "failed"),
    [
        ("DCGM GPU Diagnostic", {"gpu_id": "1", "status": "Fail", "warnings": "Too slow."}),
        (
            "DCGM Diagnostic",
            {"entity_group": "GPU", "entity_id": 1, "status": "Fail", "warnings": [{"warning": "Too slow."}]},
        ),
    ],
)
def test_the_failures_of_dcgmi_are_read(root, failed):
    tests = [
        {"name": "memory", "results": [{"status": "Skip"}]},
        {"name": "PCIe", "results": [{"status": "Pass"}, failed]},
    ]
    output = json.dumps({root: {"test_categories": [{"category": "Integration", "tests": tests}]}}, indent=1)

    diagnostic = read_diagnostic(f"srun: job 7 queued\n{output}\nConnection closed.")

    assert list(diagnostic.failures()) == ["dcgmi's test PCIe failed on GPU 1: Too slow."]
    assert read_diagnostic("GPU 0: OK {") is None
