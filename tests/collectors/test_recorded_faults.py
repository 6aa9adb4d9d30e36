"""Faults that nvidia-smi's outputs state, even in a single report."""

import pytest

from tests.support.smi_output import FAILED_ROW, SOUND_ROW, address, faults, gpu_report, report, table, xml_report

HEADER = "timestamp, index, pci.bus_id, temperature.gpu, power.draw [W], utilization.gpu [%]"
ECC = """\
    ECC Errors
        Volatile
            SRAM Correctable              : 1
            SRAM Uncorrectable Parity     : 0
            DRAM Correctable              : 2
            DRAM Uncorrectable            : {volatile}
        Aggregate
            SRAM Correctable              : 10
            SRAM Uncorrectable SEC-DED    : 1
            DRAM Correctable              : 20
            DRAM Uncorrectable            : 4
            SRAM Threshold Exceeded       : {exceeded}
        Aggregate Uncorrectable SRAM Sources
            SRAM L2                       : 1
"""
ECC_BEFORE_AMPERE = """\
    ECC Errors
        Volatile
            Single Bit
                Device Memory             : 3
                Total                     : 3
            Double Bit
                Device Memory             : 0
                Total                     : 0
        Aggregate
            Single Bit
                Total                     : 30
            Double Bit
                Device Memory             : 5
                Total                     : 5
    Retired Pages
        Single Bit ECC                    : {retired}
        Double Bit ECC                    : 2
        Pending Page Blacklist            : {pending}
"""
COUNTS = {
    "ecc_corrected_total": [3],
    "ecc_uncorrected_total": [0],
    "ecc_corrected_lifetime_total": [30],
    "ecc_uncorrected_lifetime_total": [5],
}


def csv_sample(second, *readings):
    return "".join(f"2026/01/05 13:00:0{second}, {n}, {address(n)}, {each}\n" for n, each in enumerate(readings))


def one_query(**cells):
    names = ", ".join(name.replace("__", ".") for name in cells)
    return f"timestamp, index, {names}\n2026/01/05 13:00:00, 0, {', '.join(map(str, cells.values()))}\n"


@pytest.mark.parametrize(
    "text",
    [
        report(gpu_report(0, ECC.format(volatile=0, exceeded="No"))),
        report(gpu_report(0, ECC_BEFORE_AMPERE.format(retired=1, pending="No"))),
        xml_report(
            "<ecc_errors><volatile><single_bit><device_memory>3</device_memory><total>3</total></single_bit>"
            "<double_bit><total>0</total></double_bit></volatile><aggregate><single_bit><total>30</total></single_bit>"
            "<double_bit><total>5</total></double_bit></aggregate></ecc_errors>"
        ),
        one_query(
            ecc__errors__corrected__volatile__total=3,
            ecc__errors__uncorrected__volatile__total=0,
            ecc__errors__corrected__aggregate__total=30,
            ecc__errors__uncorrected__aggregate__dram=4,
            ecc__errors__uncorrected__aggregate__total=5,
        ),
        "time,gpu,metric,value\n"
        + "".join(
            f"1767618000,0,DCGM_FI_DEV_ECC_{name}_TOTAL,{count}\n"
            for name, count in (("SBE_VOL", 3), ("DBE_VOL", 0), ("SBE_AGG", 30), ("DBE_AGG", 5))
        ),
    ],
    ids=["text", "text before Ampere", "XML before Ampere", "CSV", "DCGM CSV"],
)
def test_old_errors_are_kept_apart_from_volatile_ones_and_raise_nothing(read, text):
    records = read(text)

    assert {name: records[0].metrics[name] for name in COUNTS} == COUNTS
    assert faults(records) == []


MEMORY_FAULTS = {
    "volatile": report(gpu_report(0, ECC.format(volatile=1, exceeded="No"))),
    "SRAM threshold": report(gpu_report(0, ECC.format(volatile=0, exceeded="Yes"))),
    "retirement pending": report(gpu_report(0, ECC_BEFORE_AMPERE.format(retired=1, pending="Yes"))),
    "pages near their limit": report(gpu_report(0, ECC_BEFORE_AMPERE.format(retired=59, pending="No"))),
    "remap pending": report(gpu_report(0, "    Remapped Rows\n        Pending      : Yes")),
    "XML retirement": xml_report("<retired_pages><pending_retirement>Yes</pending_retirement></retired_pages>"),
    "XML remap": xml_report("<remapped_rows><remapped_row_failure>Yes</remapped_row_failure></remapped_rows>"),
    "table": table((SOUND_ROW[0], "1", *SOUND_ROW[2:])),
    "CSV count": one_query(ecc__errors__uncorrected__volatile__total=2),
    "CSV retirement": one_query(retired_pages__pending="Yes"),
    "CSV remap": one_query(remapped_rows__failure="Yes"),
    "DCGM's names": one_query(DCGM_FI_DEV_RETIRED_PENDING=1),
}


@pytest.mark.parametrize("fault", MEMORY_FAULTS)
def test_a_memory_fault_in_one_report(read, fault):
    assert faults(read(MEMORY_FAULTS[fault])) == [("memory_errors", [0])]


@pytest.mark.parametrize(
    ("state", "status", "expected"),
    [
        ("Completed", "Success", []),
        ("N/A", "N/A", []),
        ("Completed", "Insufficient Resources", [("link_degraded", [0])]),
        ("In Progress", "N/A", [("link_degraded", [0])]),
    ],
)
def test_the_fabric_in_one_report(read, state, status, expected):
    text = report(gpu_report(0, f"    Fabric\n        State     : {state}\n        Status    : {status}"))
    xml = xml_report(f"<fabric><state>{state}</state><status>{status}</status></fabric>")
    csv = one_query(temperature__gpu=41, fabric__state=state, fabric__status=status)

    assert [faults(read(each)) for each in (text, xml, csv)] == [expected] * 3


def test_a_report_gives_the_link_the_limits_and_the_power_brake(read):
    entries = """\
        Current Power Limit               : 300.00 W
    PCI
        GPU Link Info
            PCIe Generation
                Max                       : 4
                Current                   : 2
            Link Width
                Max                       : 16x
                Current                   : 8x
    Clocks Event Reasons
        HW Power Brake Slowdown           : Active
    Clocks
        SM                                : 210 MHz
    Max Clocks
        SM                                : 1410 MHz
"""
    (record,) = read(report(gpu_report(0, entries)))

    assert {name: value for name, (value,) in record.metrics.items()} == {
        "temperature_c": 41,
        "power_w": 62.1,
        "power_limit_w": 300,
        "pcie_link_generation": 2,
        "pcie_link_width": 8,
        "clock_event_reasons": 0x80,
        "sm_clock_mhz": 210,
        "max_sm_clock_mhz": 1410,
    }
    assert faults([record]) == [("slow_gpu", [0])]


NO_HANDLE = "Unable to determine the device handle for GPU1: 0000:11:00.0: Unknown Error\n"
SECOND_GPU_LOST = {
    "table": table(SOUND_ROW, FAILED_ROW),
    "table that turns": table(SOUND_ROW, SOUND_ROW) + table(SOUND_ROW, FAILED_ROW, second=10),
    "table of a newer driver": table(SOUND_ROW, ("NVIDIA L4", "N/A", "ERR!  ERR! ERR!     N/A  /  N/A", "     N/A")),
    "table after a message": NO_HANDLE + table(SOUND_ROW),
    "message after tables": table(SOUND_ROW, SOUND_ROW) + NO_HANDLE.replace("GPU1: ", "GPU ") * 60,
    "report after a message": NO_HANDLE + report(gpu_report(0), gpu_report(2)),
    "dmon": "# gpu pwr gtemp sm\n0 62 41 0\n1 ERR! ERR! ERR!\n",
    "CSV after a message": f"{HEADER}\n{NO_HANDLE}{csv_sample(0, '41, 62 W, 0 %')}",
    "CSV with no core reading": "timestamp, index, memory.used, fan.speed\n"
    "2026/01/05 13:00:00, 0, 1 MiB, 30 %\n2026/01/05 13:00:00, 1, [Unknown Error], [Unknown Error]",
}
for error in ("Unknown Error", "GPU is lost"):
    SECOND_GPU_LOST[f"report, {error}"] = report(gpu_report(0), gpu_report(1, "", error, error))
    SECOND_GPU_LOST[f"CSV, {error}"] = f"{HEADER}\n" + csv_sample(0, "41, 62 W, 0 %", ", ".join([f"[{error}]"] * 3))
    SECOND_GPU_LOST[f"XML, {error}"] = xml_report(
        f'</gpu><gpu id="{address(1)}"><temperature><gpu_temp>{error}</gpu_temp></temperature>'
        f"<power_readings><power_draw>{error}</power_draw></power_readings>"
    )


@pytest.mark.parametrize("output", SECOND_GPU_LOST)
def test_a_gpu_that_answers_with_errors_is_lost_and_no_other_is_blamed(read, output):
    assert faults(read(SECOND_GPU_LOST[output])) == [("gpu_lost", [1])]


def test_a_gpu_that_requires_a_reset_asks_for_one_as_it_does_live(read):
    error = "GPU requires reset"

    assert faults(read(report(gpu_report(0), gpu_report(1, "", error, error)))) == [("xid", [1])]


@pytest.mark.parametrize("name", ["GPU 0000:11:00.0", "GPU0000:11:00.0", "gpu 0000:11:00.0", "GPU0: 0000:11:00.0"])
def test_the_message_alone_is_a_lost_gpu(read, name):
    (record,) = read(f"Unable to determine the device handle for {name}: Unknown Error")

    assert [(gpu.pci, gpu.status) for gpu in record.gpus] == [("0000:11:00", "lost")]


@pytest.mark.parametrize(
    "text",
    [
        table((*SOUND_ROW[:3], "    ERR!")),
        table(("Quadro P1000", "N/A", " 41%   53C    P0   ERR! /  N/A ", "      0%")),
        report(gpu_report(0, "    Fan Speed     : Unknown Error", power="Unknown Error")),
        f"{HEADER}\n" + csv_sample(0, "41, 62 W, [Unknown Error]"),
    ],
    ids=["WSL", "no power sensor", "report", "CSV"],
)
def test_an_unsupported_field_is_no_fault(read, text):
    assert faults(read(text)) == []


def test_nvidia_smis_own_message_of_a_version_mismatch(read, caplog):
    text = table(SOUND_ROW) + "Failed to initialize NVML: Driver/library version mismatch\nNVML library version: 535.1"

    assert [kind for kind, _ in faults(read(text))] == ["driver_stalled"]
    assert "skipped" not in caplog.text
