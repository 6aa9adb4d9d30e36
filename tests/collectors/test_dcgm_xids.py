"""Which values of DCGM's Xid series are new events, across restarts of the exporter and of the collector."""

import threading
from itertools import islice

import pytest

from gpuvigil.collect.sources import Targets, exporters
from gpuvigil.collectors.dcgm.xid_store import XidStore
from gpuvigil.collectors.dcgm.xids import XidSeries
from gpuvigil.config import Settings
from tests.collectors.test_dcgm import scrape
from tests.support.commands import run
from tests.support.servers import Exporter


def with_gauge(code, uuid="u0"):
    gauge = {} if code is None else {"XID_ERRORS": code}
    return scrape(f'gpu="0",UUID="{uuid}",Hostname="n1"', GPU_TEMP=40, POWER_USAGE=60, SM_CLOCK=210, **gauge)


def codes(records):
    return [[event.code for event in record.events] for record in records]


@pytest.mark.parametrize(
    ("gauge", "expected"),
    [
        ((48, 48, None, 48, 48), [[], [], [], [48], []]),
        ((48, 0, 48), [[], [], [48]]),
        ((None, 31, 43), [[], [31], [43]]),
        ((79, 79), [[], []]),
    ],
)
def test_a_gauge_that_appears_or_changes_is_a_new_xid(read, gauge, expected):
    assert codes(read("".join(map(with_gauge, gauge)))) == expected


@pytest.mark.parametrize("between", [scrape(GPU_TEMP=40), scrape('gpu="1",Hostname="n1"', GPU_TEMP=40), ""])
def test_a_gauge_that_returns_after_a_gap_or_a_partial_scrape_is_not_new(read, between):
    scrapes = {0: with_gauge(48), 30: between, 7200: with_gauge(48)}
    text = "".join(f"{line} {1_800_000_000 + at}\n" for at, each in scrapes.items() for line in each.splitlines())

    assert not any(codes(read(text)))


def test_the_same_code_on_a_replacement_gpu_is_new(read):
    assert codes(read(with_gauge(48) + with_gauge(48, uuid="u1"))) == [[], [48]]


def test_the_total_shows_a_repeat_and_one_that_follows_a_restart(read):
    total = 'DCGM_EXP_XID_ERRORS_TOTAL{{gpu="0",Hostname="n1",xid="94"}} {}\n'

    records = read("".join(with_gauge(45) + total.format(count) for count in (2, 2, 3, 1, 1)))

    assert codes(records) == [[], [], [94], [94], []]


@pytest.fixture
def one_run(tmp_path):
    """The codes in the one record of a collector's run, with the exporter's gauge at this value."""

    def one_run(code, *, saves=True, fails=False):
        settings = Settings(state_dir=tmp_path)
        with (
            Exporter(with_gauge(code)) as server,
            exporters(Targets([server.url]), settings, threading.Event(), saves_xids=saves) as source,
        ):
            (found,) = codes(islice(filter(None, source), 1))
            if fails:
                raise OSError
        return found

    return one_run


def test_an_xid_that_came_while_the_collector_was_down_is_told_once(one_run):
    assert [one_run(code) for code in (31, 31, 79, 79, None, 79)] == [[], [], [79], [], [], [79]]


def test_an_xid_is_kept_until_a_publishing_collector_has_passed_it_on(one_run):
    one_run(None)

    assert one_run(48, saves=False) == []
    with pytest.raises(OSError):  # noqa: PT011
        one_run(48, fails=True)

    assert one_run(48) == [48]


FORMAT_1 = '{"version":1,"node":"n1","gpus":{"0":{"uuid":"u0","series":{"xid_gauge":31.0}}}}'


@pytest.mark.parametrize(
    ("stored", "expected"), [(FORMAT_1, [48]), (FORMAT_1.replace(":1,", ":2,"), []), (FORMAT_1[:30], [])]
)
def test_format_1_is_read_and_any_other_file_means_a_first_start(one_run, tmp_path, stored, expected):
    one_run(31)
    (path,) = tmp_path.glob("xids.*/*")
    assert (path.name, path.read_text()) == ("5ea2bae92bedbea2d2ae67315bb1d5a4.json", FORMAT_1)
    path.write_text(stored)

    assert one_run(48) == expected


def test_a_folder_that_cannot_be_written_is_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    store = XidStore(tmp_path / "file", "gpu", "default")

    for node in ("n1", "n2"):
        store.save(node, {0: XidSeries(None, {})})

    assert (caplog.text.count("Set state_dir"), store.load("n1")) == (1, {})


def test_collect_keeps_the_gauges_unless_it_only_prints(pipeline, tmp_path):
    with Exporter(with_gauge(31)) as server:
        run("collect", "--dcgm", server.url, "--count", 1, "--stdout", env=pipeline)
        assert not list(tmp_path.glob("state/xids.*/*"))
        run("collect", "--dcgm", server.url, "--count", 1, env=pipeline)

    assert [path.read_text() for path in tmp_path.glob("state/xids.*/*")] == [FORMAT_1]
