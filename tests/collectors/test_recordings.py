import bz2
import gzip
import io
import lzma
import re
import tracemalloc
import zipfile
from zoneinfo import ZoneInfo

import pytest

from gpuvigil.collectors.recordings import ordering, parse
from gpuvigil.collectors.recordings.options import DateOrder, ReadOptions
from gpuvigil.collectors.recordings.recording import Recording
from gpuvigil.models.engine import Engine
from gpuvigil.schemas.compression import zstd
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.timeline import as_recording
from gpuvigil.schemas.units import MIB
from tests.support.scenes import at, scene

HEADER = "timestamp, index, temperature.gpu, clocks.current.sm [MHz], power.draw [W], memory.used [MiB]"
ROWS = [
    f"2026/04/21 16:13:{second}.{338 + gpu}, {gpu}, {27 + gpu}, 1590 MHz, 68.96 W, 45918 MiB"
    for second in (13, 14, 15)
    for gpu in (0, 1)
]
SMI = "\n".join([HEADER, *ROWS]) + "\n"

DCGM_HEADER = "timeUtc,node,metric,value,gpu,uuid,job,modelName"


def dcgm(metric, values, gpu=0):
    return [
        f"2026-01-02 00:{minute}0:00,n1,DCGM_FI_DEV_{metric},{value},{gpu},u{gpu},prometheus,A100"
        for minute, value in enumerate(values)
        if value is not None
    ]


def zipped(content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("log.csv", content)
    return buffer.getvalue()


def test_an_nvidia_smi_log_gives_one_record_a_tick(read):
    first, _, last = read(SMI)

    assert (first.node, first.cluster, last.time.isoformat()) == ("n1", "n1", "2026-04-21T16:13:15.338000+00:00")
    assert first.metrics == {
        "temperature_c": [27, 28],
        "sm_clock_mhz": [1590, 1590],
        "power_w": [68.96, 68.96],
        "memory_used_bytes": [45918 * MIB] * 2,
    }


def test_two_loggers_that_write_one_file_leave_no_gpu_out_of_a_record(read):
    rows = [
        f"2026/04/21 16:13:{second}.{338 + 2 * gpu + logger}, {gpu}, 27, 1590 MHz, 68.96 W, 45918 MiB"
        for second in (13, 14, 15)
        for gpu in range(4)
        for logger in (0, 1)
    ]

    *_, second, third = read("\n".join([HEADER, *rows]))

    assert (second.time.second, len(second.gpus), len(third.gpus)) == (14, 4, 4)


SAVED_ANOTHER_WAY = {
    "gzip": gzip.compress(SMI.encode()),
    "bzip2": bz2.compress(SMI.encode()),
    "xz": lzma.compress(SMI.encode()),
    "zstd": zstd.compress(SMI.encode()),
    "zip": zipped(SMI),
    "BOM": SMI.encode("utf-8-sig"),
    "UTF-16": SMI.encode("utf-16"),
    "UTF-16 without BOM": SMI.encode("utf-16-be"),
    "CRLF": SMI.replace("\n", "\r\n"),
    "CR": SMI.replace("\n", "\r"),
    "tabs": SMI.replace(", ", "\t"),
    "decimal commas": SMI.replace(", ", ";").replace("68.96", "68,96").replace("45918", "45.918"),
    "quoted thousands": SMI.replace("45918 MiB", '"45,918 MiB"'),
    "no units": re.sub(r"(\d) (MHz|W|MiB)", r"\1", SMI),
    "upper case": SMI.upper(),
    "a title": "GPU log, April\n\n" + SMI,
    "repeated header": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "newest first": "\n".join([HEADER, *reversed(ROWS)]),
    "an error between rows": "\n".join([HEADER, *ROWS[:2], "Unable to determine the device handle", *ROWS[2:]]),
    "torn last line": SMI + "2026/04/21 16:13:16.338, 0, 2",
    "NUL padding": SMI + "\0" * 500,
    "ISO with a zone": re.sub(r"2026/04/21 16(\S+),", r"2026-04-21T18\1+02:00,", SMI),
    "day first": SMI.replace("2026/04/21", "21.04.2026"),
    "month by name": SMI.replace("2026/04/21", "21 Apr 2026"),
    "epoch milliseconds": re.sub(r"2026/04/21 16:13:(\d+)\.", lambda m: str(1776787980 + int(m[1])), SMI),
}


@pytest.mark.parametrize("way", SAVED_ANOTHER_WAY)
def test_however_it_was_saved_it_reads_as_the_clean_file(read, way):
    assert read(SAVED_ANOTHER_WAY[way]) == read(SMI)


def test_what_nvidia_smi_could_not_read_is_absent(read):
    unread = "2026/04/21 16:13:13, 0, [N/A], [Unknown Error], 70 W, 1 MiB"
    lost = "2026/04/21 16:13:13, 1" + ", [GPU is lost]" * 4

    (record,) = read("\n".join([HEADER, unread, lost]))

    assert record.metrics == {"power_w": [70, None], "memory_used_bytes": [MIB, None]}
    assert [gpu.status for gpu in record.gpus] == [None, "lost"]


def test_clock_event_columns_make_one_mask(read):
    header = "timestamp, clocks_throttle_reasons.sw_power_cap, clocks_event_reasons.hw_thermal_slowdown"
    records = read(f"{header}\n2026/04/21 16:13:13, Active, Active\n2026/04/21 16:13:14, Not Active, Active")

    assert [record.metrics["clock_event_reasons"] for record in records] == [[0x44], [0x40]]


def test_skipped_lines_are_counted_and_the_first_is_shown(read, caplog):
    read("\n".join([HEADER, ROWS[0], "half a line", ROWS[1].replace("28", "hot"), ROWS[2]]))

    assert re.search(r"skipped 2 lines, first line 3 .*half a line", caplog.text)


def test_an_archive_that_was_cut_short_gives_what_it_has_and_says_so(read, caplog):
    whole = b"".join(record.encode() + b"\n" for record in scene(2000))

    records = read(gzip.compress(whole)[:-2000])

    assert 1000 < len(records) < 2000
    assert "cut short" in caplog.text


def test_a_date_that_could_be_either_way_round_is_refused_until_settled(read):
    ambiguous = SMI.replace("2026/04/21", "03/04/2026")

    with pytest.raises(InputError, match=r"line 2: .*03/04/2026.*--date-order"):
        read(ambiguous)
    assert read(ambiguous, date_order=DateOrder.DAY_FIRST)[0].time.month == 4
    assert read(ambiguous, date_order=DateOrder.MONTH_FIRST)[0].time.month == 3


def test_the_hour_that_repeats_when_clocks_go_back_stays_in_order(read):
    times = ["02:20", "02:50", "02:20", "02:50", "03:20"]
    rows = [f"2026/10/25 {time}:00, {number}" for number, time in enumerate(times, 1)]

    records = read("\n".join(["timestamp, power.draw", *rows]), zone=ZoneInfo("Europe/Berlin"))

    assert [(f"{each.time:%H:%M}", *each.metrics["power_w"]) for each in records] == [
        ("00:20", 1), ("00:50", 2), ("01:20", 3), ("01:50", 4), ("02:20", 5),
    ]  # fmt: skip


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (HEADER, "no GPU readings"),
        ("a,b\n1,2", "no known format"),
        ("index, power.draw [W]\n0, 70 W\n0, 71 W", "no timestamp column. Pass --interval"),
        (f"{HEADER}\n13:13.3, 0, 27, 1590, 68, 1", "line 2 .*no date and time"),
        ('{"schema_version": 7}', "upgrade gpuvigil"),
        ("x" * 2**21, "longer than"),
        (b"\x1f\x8b junk", "damaged"),
        ("\n".join(ROWS), "--columns"),
        ("timestamp, power.draw\n2026/01/01 00:00:00, [N/A]", "every reading in it is missing"),
        ("timestamp, power.draw" + ", x" * 2000, "2,002 columns"),
        ("2026-01-05 13:00:00 INFO epoch 1 done\n", "no known format"),
        ('# HELP up Whether it is.\nup{job="node"} 1', "no GPU readings"),
        (
            "timestamp, index, power.draw\n" + "".join(f"2026/01/01 00:00:00, {n}, 1\n" for n in range(99)),
            "host column",
        ),
    ],
    ids=range(14),
)
def test_a_file_with_nothing_usable_is_an_error_that_says_why(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_dcgm_series_are_joined_by_time_and_markers_are_dropped(read, monkeypatch):
    monkeypatch.setattr(ordering, "RUN_BYTES", 300)
    rows = [
        *dcgm("FB_USED", [1000, 9223372036854775794]),
        "2026-01-02 00:00:00,n1,node_load1,3.5,,,node,",
        *dcgm("FB_FREE", [3000, 3000]),
        *dcgm("GPU_TEMP", [40, 2147483634]),
        *dcgm("GPU_TEMP", [41, 42], gpu=1),
    ]

    first, second = read("\n".join([DCGM_HEADER, *rows]))

    assert first.metrics == {
        "memory_used_bytes": [1000 * MIB, None],
        "memory_total_bytes": [4000 * MIB, None],
        "temperature_c": [40, 41],
    }
    assert second.metrics == {"temperature_c": [None, 42]}
    assert [(gpu.uuid, gpu.jobs) for gpu in first.gpus] == [("u0", None), ("u1", None)]


def test_the_sticky_xid_gauge_gives_an_event_only_when_it_changes_or_returns(read):
    rows = dcgm("XID_ERRORS", [31, 31, None, 31, 79, 79]) + dcgm("GPU_TEMP", [40] * 6)

    records = read("\n".join([DCGM_HEADER, *rows]))

    assert [[event.code for event in record.events] for record in records] == [[], [], [], [31], [79], []]


def test_a_prometheus_export_names_nodes_by_instance_and_the_exporter_is_no_job(read):
    rows = [
        f"1767225600,{node},DCGM_FI_DEV_GPU_TEMP,40,0,{pod}"
        for node, pod in (("a", "train-0"), ("b", "dcgm-exporter-x"))
    ]

    records = read("\n".join(["time,instance,__name__,value,gpu,pod", *rows]))

    assert [(record.node, record.gpus[0].jobs) for record in records] == [("a", ["train-0"]), ("b", None)]


def test_json_lines_come_back_as_they_were_written(read):
    records = list(scene(5, xids={2: [(1, 48)]}))

    assert read(b"\n".join(record.encode() for record in records)) == records


def test_files_merge_by_time_and_like_names_stay_apart(tmp_path):
    for folder in ("a", "b"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "gpu.csv").write_text(SMI)

    records = Recording(sorted(tmp_path.glob("*/gpu.csv")), ReadOptions()).records()

    assert [record.node for record in records] == ["a/gpu", "b/gpu"] * 3


def test_a_log_with_no_header_is_read_with_its_columns_named(read):
    columns = ("timestamp", "index", "temperature.gpu", "clocks.sm", "power.draw", "memory.used")

    assert read("\n".join(ROWS), columns=columns) == read(SMI)
    assert read(SAVED_ANOTHER_WAY["decimal commas"].partition("\n")[2], columns=columns) == read(SMI)


@pytest.mark.parametrize(
    "header",
    [
        "time,gpu_id,gpu_temp_c,sm_clock_mhz,power_W,mem_used_mb",
        "Timestamp,GPU,Temp (°C),Core Clock (MHz),Power (W),VRAM Used (MiB)",
        "ts,gpuIndex,coreTemp,smClk,pwrDraw,memoryUsage",
    ],
)
def test_a_users_own_headers_are_guessed_and_the_guess_is_told(read, caplog, header):
    assert read("\n".join([header, *ROWS])) == read(SMI)
    assert "as temperature.gpu" in caplog.text


def test_what_cannot_be_guessed_is_mapped_with_its_unit(read, caplog):
    text = "when,card,cpu_temp,T1,P,temp_f\n2026-01-05 13:00:00,cuda:1,30,61,250500,141"
    with pytest.raises(InputError, match="--map"):
        read(text)

    (record,) = read(
        text, renames={"When": "timestamp", "card": "index", "T1": "temperature_c", "P": "power.draw [mW]"}
    )

    assert (record.gpus[0].index, record.metrics) == (1, {"temperature_c": [61], "power_w": [250.5]})
    assert "not read: cpu_temp, temp_f" in caplog.text
    with pytest.raises(InputError, match=r"Did you mean power\.draw"):
        read(text, renames={"P": "power.drew"})


def test_host_and_job_columns_name_the_node_and_the_job(read):
    rows = [f"{node},2026-01-05,13:00:00,0,{job},70" for node, job in (("a", 7), ("a", 8), ("b", ""))]

    records = read("\n".join(["Host,Date,Time,index,job_id,power.draw", *rows]))

    assert [(each.node, each.time.hour, each.gpus[0].jobs) for each in records] == [
        ("a", 13, ["7", "8"]),
        ("b", 13, None),
    ]


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("index,power.draw\n0,70\n1,70\n0,71\n1,71", {"interval_s": 5, "start": "2026-01-05 13:00"}),
        ("elapsed_s,power.draw\n0.0,70\n5.0,71", {"start": "2026-01-05 13:00"}),
        ("".join(f"Mon Jan  5 13:00:0{n} UTC 2026\nindex, power.draw\n0, 7{n}\n" for n in (0, 5)), {}),
    ],
)
def test_a_log_with_no_timestamps_is_timed_by_flags_or_by_the_dates_between_its_rows(read, text, options):
    assert [f"{record.time:%F %T}" for record in read(text, **options)] == [
        "2026-01-05 13:00:00",
        "2026-01-05 13:00:05",
    ]


def test_a_header_that_changes_takes_effect_and_a_stray_line_like_one_does_not(read):
    lines = ["timestamp, power.draw, temperature.gpu", "2026/04/21 16:13:13, 70, 30", "cannot read, power, fan"]
    lines += ["Apr 21 16:13:13 n1 systemd[1]: Started", "2026/04/21 16:13:14, 71, 31"]
    lines += ["timestamp, temperature.gpu, power.draw", "2026/04/21 16:13:15, 32, 72"]

    assert [each.metrics for each in read("\n".join(lines))] == [
        {"temperature_c": [30 + n], "power_w": [70 + n]} for n in range(3)
    ]


@pytest.mark.parametrize("in_order", [True, False])
def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch, in_order):
    monkeypatch.setattr(ordering, "RUN_BYTES", 50_000)
    monkeypatch.setattr(ordering, "BLOCK_BYTES", 5000)
    monkeypatch.setattr(parse, "BLOCK_LINES", 100)

    def peak(seconds):
        times = range(seconds) if in_order else reversed(range(seconds))
        path = tmp_path / "long.csv"
        path.write_text("timestamp, power.draw\n" + "".join(f"{1767225600 + time}, 70\n" for time in times))
        tracemalloc.start()
        count = sum(1 for _ in Recording([path], ReadOptions()).records())
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert count == seconds
        return highest

    # Keeping as much as one number for each row would take more.
    assert peak(9000) - peak(3000) < 6000 * 24


def test_records_keep_their_own_clusters_and_a_log_joins_that_of_its_node(tmp_path):
    for cluster in "ab":
        records = scene(120, step=10, node=f"node-{cluster}", cluster=cluster)
        (tmp_path / f"{cluster}.jsonl").write_bytes(b"\n".join(each.encode() for each in records))
    (tmp_path / "syslog").write_text(f"{at(15).isoformat()} node-b kernel: NVRM: Xid (PCI:0000:9a:00): 48, pid=1, x\n")
    engine = Engine()

    (alert,) = engine.process(as_recording(Recording(sorted(tmp_path.iterdir()), ReadOptions()).records(), "r"))

    assert {(each.cluster, each.node) for each in engine.summaries} == {("a", "node-a"), ("b", "node-b")}
    assert alert.cluster == "b"
