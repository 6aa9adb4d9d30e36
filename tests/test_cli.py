import re
import time

import pytest
import requests

from gpuvigil.config import load_settings
from tests.support.commands import PATIENCE_S, error_of, json_lines, run
from tests.support.scenes import family, scene


def test_flags_beat_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    config = tmp_path / "gpuvigil.toml"
    config.write_text('cluster = "file"\nnode = "file"\ntopic_prefix = "file"\n', encoding="utf-8-sig")
    monkeypatch.setenv("GPUVIGIL_CLUSTER", "environment")
    monkeypatch.setenv("GPUVIGIL_NODE", "environment")

    settings = load_settings(config, cluster="flag", node=None)

    assert (settings.cluster, settings.node, settings.topic_prefix) == ("flag", "environment", "file")


@pytest.mark.parametrize(
    ("arguments", "env", "cause"),
    [
        (["replay", "missing.csv"], {}, "missing.csv: No such file"),
        (["replay", "."], {}, "Is a directory"),
        (["replay", __file__, "--tz", "Mars/Olympus"], {}, "Unknown zone"),
        (["replay"], {}, "Name the files"),
        (["process", "--brokrs", "x"], {}, "--brokers"),
        (["process", "--topic-prefix", "a b"], {}, "in --topic-prefix"),
        (["process"], {"GPUVIGIL_PARTITIONS": "many"}, "in GPUVIGIL_PARTITIONS"),
        (["process", "--config", "missing.toml"], {}, "missing.toml"),
        (["simulate", "--out", "no/such/folder.jsonl"], {}, "Cannot write"),
    ],
)
def test_bad_usage_is_one_line_and_status_2(arguments, env, cause):
    assert cause in error_of(*arguments, env=env)


@pytest.mark.parametrize(
    ("text", "cause"),
    [('broker = "x"', "Did you mean brokers?"), ("brokers = ", "TOML"), ("config_version = 2", "config_version")],
)
def test_a_wrong_config_file_is_named_with_its_fault(tmp_path, text, cause):
    (tmp_path / "c.toml").write_text(text)

    line = error_of("topics", "--print", "--config", tmp_path / "c.toml")

    assert cause in line
    assert "c.toml" in line


def test_a_seed_gives_the_same_fleet_and_replay_finds_its_labelled_faults(tmp_path):
    for name, seed in (("a", 7), ("b", 7), ("c", 8)):
        files = ("--out", tmp_path / f"{name}.jsonl.zst", "--labels", tmp_path / f"{name}.labels")
        run("simulate", "--gpus", 30, "--seconds", 900, "--seed", seed, *files)
    a, b, c = ((tmp_path / f"{name}.jsonl.zst").read_bytes() for name in "abc")
    assert a == b != c

    replay = run("replay", tmp_path / "a.jsonl.zst", "--json")

    faults = json_lines((tmp_path / "a.labels").read_text())
    labels = {(family(each["kind"]), each["node"], gpu) for each in faults for gpu in each["gpus"]}
    found = {
        (family(each["kind"]), s["node"], s["gpu"]) for each in json_lines(replay.stdout) for s in each["subjects"]
    }
    assert len(faults) == 3
    assert found == labels
    assert "30 GPUs on 4 nodes, 0.25 hours" in replay.stderr


def test_collect_loads_no_web_framework_and_no_engine(start, fake_nvml):
    env = fake_nvml.env | {"PYTHONPROFILEIMPORTTIME": 1}
    collector = start("collect", "--stdout", "--interval", 0.05, "--listen", "127.0.0.1:0", env=env)
    url = collector.wait_for(lambda: re.search(r"Metrics are at (\S+)/metrics", collector.stderr))[1]

    assert requests.get(f"{url}/metrics", timeout=30).ok
    collector.wait_for(collector.records)

    loaded = set(re.findall(r"^import time:.*\| +(\w+)", collector.stderr, re.MULTILINE))
    assert "prometheus_client" in loaded
    web, readers = {"fastapi", "starlette", "uvicorn", "anyio", "requests"}, {"chardet", "xopen"}
    assert loaded & {*web, *readers, "duckdb", "faust", "river", "numpy", "lifelines"} == set()


def test_names_stay_text_on_the_terminal(tmp_path):
    (record,) = scene(1, node="[/bold]\x1b[2Jn1", xids={0: [(0, 48)]})
    (tmp_path / "r.jsonl").write_bytes(record.encode())

    table = run("replay", tmp_path / "r.jsonl").stdout

    assert r"GPU 0 on [/bold]\x1b[2Jn1 logged Xid 48" in table


@pytest.mark.system
def test_the_demo_shows_three_kinds_says_that_it_is_simulated_and_ends_cleanly(start):
    demo = start("demo", "--json", env={"GPUVIGIL_SASL_MECHANISM": "PLAIN"})

    demo.wait_for(lambda: len({alert["kind"] for alert in demo.records()}) >= 3)

    url = re.search(r"dashboard is at (\S+),", demo.stderr)[1]
    demo.wait_for(lambda: len(requests.get(f"{url}/api/v1/gpus", timeout=30).json()["gpus"]) == 48)
    day_before = {"until": time.time() - 86_400}
    figures = requests.get(f"{url}/api/v1/report", day_before, timeout=30).json()["figures"]
    assert {"job", "user"} <= {each["section"] for each in figures if each["name"] and each["value"]}
    assert demo.interrupt() == 0
    assert not demo.left_a_process()
    assert "This fleet is simulated" in demo.stderr
    assert "warning" not in demo.stderr


@pytest.mark.system
def test_the_demo_waits_for_a_worker_that_falls_behind(start):
    eight_minutes_in_a_second = {"gpuvigil.demo": {"SECONDS": 1, "SPEED": 480, "PAST_S": 3600}}

    demo = start("demo", "--json", constants=eight_minutes_in_a_second)

    assert demo.process.wait(PATIENCE_S) == 0
    assert {alert["kind"] for alert in demo.records()} == {"slow_gpu", "xid", "overheating"}
