"""`dcgmi dmon`, and the CSV and JSON Lines of other loggers."""

import json

import pytest

from gpuvigil.collectors.recordings.options import ReadOptions
from gpuvigil.collectors.recordings.recording import Recording
from gpuvigil.replay.recorded import RecordCounts
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.units import MIB
from tests.support.scenes import scene
from tests.support.smi_output import SOUND_ROW, faults, table

DCGMI = """\
#Entity   TMPTR        POWER             SMACT        RRF    DVNAM                 UUID#
ID         C            W
GPU 0     41           71.620            0.250        0      NVIDIA H100 PCIe      GPU-0a...
GPU-I 3   N/A          N/A               0.500        N/A    N/A                   N/A
GPU 1     42           N/A               0.000        1      NVIDIA H100 PCIe      GPU-1b...
"""
TWO_GPUS = {"temperature_c": [41, 42], "power_w": [70, 71]}


def test_dcgmi_dmon(read, caplog):
    first, second = read(DCGMI * 2, start="2026-01-05", interval_s=5)

    assert [f"{each.time:%F %T}" for each in (first, second)] == ["2026-01-05 00:00:00", "2026-01-05 00:00:05"]
    assert second.metrics == {
        "temperature_c": [41, 42],
        "power_w": [71.62, None],
        "sm_active_pct": [25, 0],
        "remap_failed": [0, 1],
    }
    assert [(gpu.model, gpu.uuid) for gpu in first.gpus] == [("NVIDIA H100 PCIe", None)] * 2
    assert (faults([first, second]), caplog.text) == ([("memory_errors", [1])], "")


@pytest.mark.parametrize("stamp", ["2026-01-05 13:00:00 ", "[2026-01-05T13:00:00Z] ", "1767618000.0 "])
def test_dcgmi_dmon_with_a_time_before_each_line(read, stamp):
    assert read("".join(stamp + line for line in DCGMI.splitlines(True))) == read(DCGMI, start="2026-01-05 13:00")


@pytest.mark.parametrize(
    ("time", "temperature", "power"),
    [
        ("_timestamp", "system.gpu.{}.temp", "system.gpu.{}.powerWatts"),
        ("Time", "brisk-sun-3 - system/gpu.{}.temp", "brisk-sun-3 - system/gpu.{}.powerWatts"),
        ("timestamp", "system/gpu_{}_temperature", "system/gpu_{}_power_usage_watts"),
        ("time", "GPU{} Temperature [°C]", "GPU{} Power (W)"),
        ("time", "temp_gpu{}", "power_gpu{}"),
        ("time", "temp_{}", "power_{}"),
    ],
)
def test_a_column_for_each_gpu_and_metric(read, time, temperature, power):
    headings = [time, "loss", *(name.format(gpu) for gpu in (0, 1) for name in (temperature, power))]

    (record,) = read(",".join(headings) + "\n1767618000,2.5,41,70,42,71\n1767618001,2.4,,,,\n")

    assert record.metrics == TWO_GPUS


def test_wandbs_names_that_resemble_others(read):
    cells = {"gpu": 97, "memory": 40, "memoryAllocated": 80, "memoryAllocatedBytes": 4096, "powerPercent": 50}
    cells |= {"smClock": 1410, "smClock__MAX": 1410, "uncorrectedMemoryErrors": 1}
    header = ",".join(f"system.gpu.0.{name}" for name in cells)

    (record,) = read(f"_runtime,system.gpu.process.0.temp,{header}\n2.5,61,{','.join(map(str, cells.values()))}")

    assert record.metrics == {
        "utilization_pct": [97],
        "memory_utilization_pct": [40],
        "memory_used_bytes": [4096],
        "sm_clock_mhz": [1410],
        "ecc_uncorrected_lifetime_total": [1],
    }


def test_one_mapping_covers_the_column_of_every_gpu(read):
    text = "time,gpu0_heat,gpu0_P,gpu1_heat,gpu1_P\n1767618000,41,70000,42,71000"

    assert read(text, renames={"heat": "temperature.gpu", "P": "power.draw [mW]"})[0].metrics == TWO_GPUS


@pytest.mark.parametrize(
    "entries",
    [
        [{"card": 0, "heat": 41, "draw": 70}, {"card": 1, "heat": "42 C", "draw": 71, "note": {"a": [1]}}],
        [{"card": gpu, "sensors": {"heat": 41 + gpu, "draw": 70 + gpu}} for gpu in (0, 1)],
        [{"gpus": [{"heat": 41, "draw": 70}, {"heat": 42, "draw": 71}]}],
        [{"heat": [41, 42], "draw": [70, 71]}, {"loss": 2.5}],
        [{"gpu0": {"heat": 41, "draw": 70}, "gpu1": {"heat": 42, "draw": 71}}],
    ],
    ids=["flat", "nested", "list of GPUs", "list of values", "object for each GPU"],
)
def test_json_lines_with_own_names(read, entries):
    text = "\n".join(json.dumps({"when": "2026-01-05T13:00:00Z", "host": "a"} | entry) for entry in entries)
    renames = {"when": "timestamp", "card": "index", "heat": "temperature.gpu", "draw": "power.draw"}

    (record,) = read(text, renames=renames)

    assert (record.node, record.time.hour, record.metrics) == ("a", 13, TWO_GPUS)


@pytest.mark.parametrize(("indent", "cause"), [(None, "pass --map"), (2, "one whole object a line")])
def test_json_that_cannot_be_read_is_refused_with_the_cause(read, indent, cause):
    with pytest.raises(InputError, match=cause):
        read(json.dumps({"when": 1767618000, "heat": 41}, indent=indent))


@pytest.mark.parametrize(
    ("heading", "cell", "metric", "value"),
    [
        ("Board Power Draw [W]", "70.5", "power_w", 70.5),
        ("Memory Used [MB]", "512", "memory_used_bytes", 512 * MIB),
        ("throttle_reasons", "0x0000000000000084", "clock_event_reasons", 0x84),
        ("throttle_reasons", "SwPowerCap|HwPowerBrakeSlowdown", "clock_event_reasons", 0x84),
        ("sm_active", "0.25", "sm_active_pct", 25),
        ("tensor_active", "25", "tensor_active_pct", 25),
        ("energy_mj", "5000", "energy_j", 5),
        ("pcie_gen", "Gen4", "pcie_link_generation", 4),
        ("row_remap_failure", "true", "remap_failed", 1),
        ("DCGM_FI_DEV_FB_USED", "512", "memory_used_bytes", 512 * MIB),
        ("DCGM_FI_DEV_ECC_DBE_VOL_TOTAL", "2147483634", "ecc_uncorrected_total", None),
    ],
)
def test_guessed_headers(read, heading, cell, metric, value):
    (record,) = read(f"time,index_gpu,gpu_model,temp,{heading}\n1767618000,3,A40,41,{cell}")

    assert (record.gpus[0].index, record.gpus[0].model, record.metrics.get(metric, [None])) == (3, "A40", [value])


def test_rule_lines_are_not_skipped_lines(read, caplog):
    text = "=" * 30 + "\n| time | power.draw |\n|------|:---------:|\n| 1767618000 | 70 |\n+------+----+\n"

    assert read(text)[0].metrics == {"power_w": [70]}
    assert "skipped" not in caplog.text


@pytest.mark.parametrize("shape", [{"a": [1, 2]}, [[1], [2]], "text", 3, None, [1]])
def test_an_unknown_metric_of_any_shape_is_ignored(read, shape):
    (record,) = scene(1)
    entry = json.loads(record.encode())
    entry["metrics"]["from_the_future"] = shape

    assert read(json.dumps(entry)) == [record]


@pytest.mark.parametrize("step_s", [10, 600])
def test_hours_leave_out_gaps(read, step_s):
    times = [1767618000 + day * 86_400 + second for day in (0, 9) for second in range(0, 3601, step_s)]
    counts = RecordCounts()

    for record in read("timestamp, power.draw\n" + "".join(f"{time}, 70\n" for time in times)):
        counts.count(record)

    assert counts.hours == 2


def test_a_recording_names_its_formats(tmp_path):
    texts = [DCGMI, table(SOUND_ROW), "timestamp, power.draw\n1767618000, 70", "[ 1.000000] Linux version 6"]
    for number, text in enumerate(texts):
        (tmp_path / f"n{number}").write_text(text)
    recording = Recording(sorted(tmp_path.iterdir()), ReadOptions())

    assert len({record.node for record in recording.records()}) == 4
    assert recording.formats == {"dcgmi-dmon", "smi-table", "smi-csv", "kernel-log"}
