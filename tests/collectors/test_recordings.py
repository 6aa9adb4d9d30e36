import bz2
import gzip
import io
import lzma
import re
import zipfile
from zoneinfo import ZoneInfo

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from gpuvigil.collectors.recordings import ordering
from gpuvigil.collectors.recordings.recording import Recording
from gpuvigil.collectors.recordings.rows import DateOrder, ReadOptions
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.metrics import MIB
from tests.support.scenes import scene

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


@pytest.fixture
def read(tmp_path):
    def read(content, name="n1.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(Recording([path], ReadOptions(**options)).records())

    return read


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


SAVED_ANOTHER_WAY = {
    "gzip": gzip.compress(SMI.encode()),
    "bzip2": bz2.compress(SMI.encode()),
    "xz": lzma.compress(SMI.encode()),
    "zstd": zstandard.compress(SMI.encode()),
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
        ("index, power.draw [W]\n0, 70 W", "no timestamp column"),
        (f"{HEADER}\n13:13.3, 0, 27, 1590, 68, 1", "line 2 .*no date and time"),
        ('{"schema_version": 7}', "upgrade gpuvigil"),
        ("x" * 2**21, "longer than"),
        (b"\x1f\x8b junk", "damaged"),
        (
            "timestamp, index, power.draw\n" + "".join(f"2026/01/01 00:00:00, {n}, 1\n" for n in range(99)),
            "host column",
        ),
    ],
    ids=range(9),
)
def test_a_file_with_nothing_usable_is_an_error_that_says_why(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


def test_dcgm_series_are_joined_by_time_and_markers_are_dropped(read, monkeypatch):
    monkeypatch.setattr(ordering, "RUN_LENGTH", 3)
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


def test_the_sticky_xid_gauge_gives_an_event_only_when_it_changes(read):
    rows = dcgm("XID_ERRORS", [31, 31, None, 31, 79, 79]) + dcgm("GPU_TEMP", [40] * 6)

    records = read("\n".join([DCGM_HEADER, *rows]))

    assert [[event.code for event in record.events] for record in records] == [[], [], [], [], [79], []]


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


@given(
    st.sampled_from([SMI, "\n".join([DCGM_HEADER, *dcgm("XID_ERRORS", [0, 79])]), next(scene(1)).encode().decode()]),
    st.lists(st.tuples(st.integers(0, 500), st.binary(max_size=6) | st.text('09-.,;"e\n', max_size=9).map(str.encode))),
)
def test_any_damage_gives_records_or_a_clear_error(tmp_path_factory, sample, edits):
    content = bytearray(sample.encode())
    for position, junk in edits:
        content[position : position + 1] = junk
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content)

    try:
        outcome = list(Recording([path], ReadOptions()).records())
    except InputError as error:
        outcome = str(error).startswith("Cannot read")

    assert outcome
