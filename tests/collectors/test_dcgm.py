"""dcgm-exporter, live and through Prometheus. Apart from the public samples, the scrapes are synthetic."""

import time

import pytest

from gpuvigil.collectors.dcgm.history import History
from gpuvigil.collectors.prometheus.endpoint import Endpoint
from gpuvigil.schemas.units import GIB, MIB
from tests.support.commands import error_of, json_lines, run
from tests.support.kafka import free_ports
from tests.support.servers import Exporter, prometheus


def scrape(labels='gpu="0",UUID="u0",Hostname="n1"', **values):
    return "".join(f"DCGM_FI_{'DEV_' * (name[:4] != 'PROF')}{name}{{{labels}}} {values[name]}\n" for name in values)


CLASSIC = scrape(
    GPU_UTIL=97,
    MEM_COPY_UTIL=41,
    FB_USED=1024,
    FB_FREE=3072,
    GPU_TEMP=61,
    MEMORY_TEMP=70,
    POWER_USAGE=250.5,
    TOTAL_ENERGY_CONSUMPTION=5_000_000_000,
    SM_CLOCK=1410,
    MAX_SM_CLOCK=1500,
    FAN_SPEED=50,
    MEM_CLOCK=1215,
    PCIE_REPLAY_COUNTER=3,
    UNCORRECTABLE_REMAPPED_ROWS=1,
    ROW_REMAP_FAILURE=0,
    NVLINK_BANDWIDTH_TOTAL=2,
    PROF_PIPE_TENSOR_ACTIVE=0.55,
)
RENAMED = scrape(
    'gpu="0",UUID="u0",hostname="n1"',
    GPU_UTIL_RATIO=0.97,
    MEMORY_UTIL_RATIO=0.41,
    FB_USED_BYTES=GIB,
    FB_FREE_BYTES=3 * GIB,
    GPU_TEMP_CELSIUS=61,
    MEMORY_TEMP_CELSIUS=70,
    BOARD_POWER_WATTS=250.5,
    GPU_ENERGY_JOULES_TOTAL="5e+06",
    SM_CLOCK_HERTZ="1.41e+09",
    SM_MAX_CLOCK_HERTZ="1.5e+09",
    FAN_SPEED_RATIO=0.5,
    MEMORY_CLOCK_HERTZ=1_215_000_000,
    PCIE_REPLAY_TOTAL=3,
    ROW_REMAP_UNCORRECTABLE_TOTAL=1,
    ROW_REMAP_FAILED=0,
    NVLINK_THROUGHPUT_BYTES_PER_SECOND=2_048_000,
    PROF_TENSOR_UTIL_RATIO=0.55,
)


def test_the_names_and_units_of_4_9_give_the_same_record_as_the_classic_ones(read):
    (record,) = read(CLASSIC)

    assert read(RENAMED) == [record]
    assert (record.node, len(record.metrics)) == ("n1", 17)
    assert (record.metrics["energy_j"], record.metrics["tensor_active_pct"]) == ([5e6], [55])


def test_a_ratio_that_turns_out_to_be_a_percentage_stays_one(read):
    records = read("".join(scrape(GPU_UTIL_RATIO=value) for value in (97, 1)))

    assert [record.metrics["utilization_pct"] for record in records] == [[97], [1]]


@pytest.mark.parametrize("blank", [2147483632, 2147483635, 9223372036854775794, 140737488355328, "NaN", "+Inf"])
def test_blank_markers_are_absent_and_large_real_values_stay(read, blank):
    (record,) = read(scrape(PCIE_REPLAY_COUNTER=blank, TOTAL_ENERGY_CONSUMPTION=2**40))

    assert list(record.metrics) == ["energy_j"]


def test_impossible_readings_are_absent_and_an_unknown_or_broken_series_costs_only_itself(read):
    text = scrape(GPU_UTIL=4011, GPU_TEMP=82505, MEMORY_TEMP=0, RENAMED_NEXT_YEAR=1, SM_CLOCK="fast", POWER_USAGE=70)

    assert read(text + scrape('nvlink="0",gpu="0"', GPU_TEMP=50))[0].metrics == {"power_w": [70]}


def test_series_that_repeat_for_each_job_and_instance_make_one_physical_gpu(read):
    def of(instance, labels, used):
        labels = f'gpu="2",UUID="u",GPU_I_ID="{instance}",GPU_I_PROFILE="3g.20gb",{labels}'
        return scrape(labels, POWER_USAGE=200, FB_USED=used, FB_FREE=1000 - used, PROF_SM_ACTIVE=used / 1000)

    (record,) = read(of(1, 'hpc_job="7"', 100) + of(1, 'hpc_job="8"', 100) + of(2, 'pod="p",namespace="ml"', 300))

    assert [(gpu.index, gpu.jobs) for gpu in record.gpus] == [(2, ["7", "8", "ml/p"])]
    assert record.metrics == {"power_w": [200], "memory_used_bytes": [400 * MIB], "memory_total_bytes": [2000 * MIB]}
    assert [(each.instance, each.profile, each.sm_active_pct) for each in record.instances] == [
        (1, "3g.20gb", 10),
        (2, "3g.20gb", 30),
    ]


def test_the_optional_xid_count_shows_the_repeat_that_the_gauge_cannot(read):
    def with_count(count):
        return scrape(XID_ERRORS=31) + f'DCGM_EXP_XID_ERRORS_COUNT{{gpu="0",Hostname="n1",xid="31"}} {count}\n'

    records = read("".join(map(with_count, (1, 1, 2, 0, 1))))

    assert [len(record.events) for record in records] == [0, 0, 1, 0, 1]


def test_several_exporters_are_scraped_and_one_that_hangs_or_fails_holds_back_no_other(start):
    other = 'gpu="0",Hostname="0123456789ab"'  # a container's id
    with Exporter(CLASSIC) as sound, Exporter(CLASSIC) as hanging, Exporter(None) as failing:
        hanging.gate.clear()
        urls = (sound.url.replace("//", "//me:s3cret@"), hanging.url, failing.url.replace("//", "//me:s3cret@"))
        env = {"GPUVIGIL_LABELS": '{"rack": "r1"}'}
        collector = start("collect", "--dcgm", *urls, "--stdout", "--interval", 0.05, env=env)
        collector.wait_for_log("Cannot scrape")
        assert collector.next_record()["labels"] == {"rack": "r1"}
        assert sound.authorization == "Basic bWU6czNjcmV0"

        failing.text = scrape(other, GPU_TEMP=40)
        collector.next_record(lambda record: record["node"] == "127.0.0.1")

        collector.wait_for_log("answers again")
        assert "s3cret" not in collector.stderr
    assert collector.interrupt() == 0


def test_live_an_old_xid_is_history_and_a_new_one_is_told_once_and_repeats_are_thinned(start):
    with Exporter(scrape(GPU_TEMP=40, XID_ERRORS=31)) as exporter:
        collector = start("collect", "--dcgm", exporter.url, "--stdout", "--interval", 0.1)
        collector.wait_for(collector.records)
        exporter.text = scrape(GPU_TEMP=40, XID_ERRORS=79)
        collector.wait_for(lambda: collector.events() and len(collector.records()) > 3)

        assert collector.events() == [{"type": "xid", "gpu": 0, "code": 79}]
        assert exporter.scrapes > len(collector.records())


def test_an_address_with_no_exporter_is_one_line_with_the_cause():
    with Exporter("<html>a login page</html>") as page:
        assert "no DCGM metrics" in error_of("collect", "--dcgm", page.url, "--stdout", status=1)
    assert "refused" in error_of("collect", "--dcgm", f"127.0.0.1:{free_ports(1)[0]}", "--stdout", status=1)
    assert "no HTTP address" in error_of("collect", "--dcgm", "ftp://127.0.0.1/x")


SAMPLES, STEP_S, LOST_AT = 11_500, 15, 11_400


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """Two days of two clusters, with more points a series than one range query may return.

    One node soon goes quiet, and one GPU dies near the end.
    """
    start = int(time.time()) - SAMPLES * STEP_S - 60
    lines = []
    for name in ("POWER_USAGE", "FB_USED"):
        for cluster, gpu in (("a", 0), ("a", 1), ("b", 0)):
            series = f'DCGM_FI_DEV_{name}{{gpu="{gpu}",cluster="{cluster}",job="dcgm",instance="{cluster}1:9400"}}'
            for n in range(SAMPLES if cluster == "a" else 100):
                is_dead = gpu == 1 and n >= LOST_AT
                if not (is_dead and name == "FB_USED"):
                    value = 0 if name == "FB_USED" else 60.5 + (0 if is_dead else n % 7)
                    lines.append(f"{series} {value} {start + n * STEP_S}")
    with prometheus(tmp_path_factory.mktemp("prometheus"), "\n".join(lines), "--query.max-samples=2000") as url:
        yield url, start


def test_history_is_paged_under_the_servers_limit_with_nothing_lost_or_repeated(history):
    url, start = history

    records = History(Endpoint(url, 0), start - 1, int(time.time()), None, {}).records("a", lambda _: None)
    first, last = (
        run(
            "replay",
            "--prometheus",
            url,
            "--since",
            start + n * STEP_S,
            "--until",
            start + (n + 200) * STEP_S,
            "--json",
        )
        for n in (0, SAMPLES - 200)
    )

    times = [each.time.timestamp() for each in records if each.node == "a1"]
    assert times == list(range(start, start + SAMPLES * STEP_S, STEP_S))
    (silent,), (alert,) = json_lines(first.stdout), json_lines(last.stdout)
    assert (silent["kind"], silent["subjects"][0]["node"]) == ("node_silent", "b1")
    assert (alert["kind"], alert["subjects"][0]["node"], alert["subjects"][0]["gpu"]) == ("gpu_lost", "a1", 1)
    assert alert["started_at"] == time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(start + LOST_AT * STEP_S))
    assert "3 GPUs on 2 nodes, 0.83 hours, 301 records" in first.stderr


def test_history_can_be_narrowed_by_labels_and_time(history):
    url, start = history
    period = ("--since", start, "--until", start + 9 * STEP_S)

    result = run("replay", "--prometheus", url, *period, "--selector", '{cluster="b"}')

    assert "1 GPU on 1 node, 0.04 hours, 10 records" in result.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--since", "30d", "--until", "29d"), "has no DCGM metrics from"),
        (("--selector", "cluster=a"), "Write --selector as"),
        (("--since", "lately"), "neither a time ago"),
    ],
)
def test_history_that_cannot_be_had_is_an_error_and_never_no_alerts(history, flags, cause):
    assert cause in error_of("replay", "--prometheus", history[0], *flags)
