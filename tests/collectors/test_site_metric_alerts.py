"""A threshold on a site's own metric fires in every command, whichever source carries the metric."""

import time

import pytest

from tests.support.commands import json_lines, run
from tests.support.servers import Exporter, prometheus

CONFIG = """
boot_grace_s = 0

[metrics.coolant_flow_lpm]
series = "cdu_flow"
column = "Flow"

[[thresholds]]
kind = "coolant_low"
metric = "coolant_flow_lpm"
below = 1.0
for_s = {for_s}
severity = "warning"
"""
SECONDS = range(0, 400, 10)


@pytest.fixture
def config(tmp_path):
    def config(for_s=120):
        (tmp_path / "c.toml").write_text(CONFIG.format(for_s=for_s))
        return "--config", tmp_path / "c.toml"

    return config


def fired(alerts):
    return [(alert["kind"], [subject["gpu"] for subject in alert["subjects"]]) for alert in alerts]


def test_from_a_csv_in_replay_and_in_a_worker(config, tmp_path, pipeline, start):
    rows = (f"{1_767_225_600 + t},{gpu},{70 + t % 7},{(2, 0.5)[gpu]}\n" for t in SECONDS for gpu in (0, 1))
    log = tmp_path / "n1.csv"
    log.write_text(f"timestamp,index,power.draw,Flow\n{''.join(rows)}")
    start("process", *config(), env=pipeline).wait_for_log("Processing")
    run("collect", *config(), "--from", log, env=pipeline)
    follower = start("alerts", "--from-beginning", "--json", env=pipeline)

    from_worker = follower.wait_for(follower.records)
    from_file = json_lines(run("replay", log, "--json", *config()).stdout)
    from_kafka = json_lines(run("replay", "--since", "1h", "--json", *config(), env=pipeline).stdout)

    assert fired(from_worker) == fired(from_file) == fired(from_kafka) == [("coolant_low", [1])]


def test_from_a_nodes_series_in_prometheus(config, tmp_path):
    start = int(time.time()) - 600
    lines = [f'cdu_flow{{instance="n1:9100"}} 0.5 {start + t - 3}' for t in SECONDS]
    for gpu in (0, 1):
        series = f'DCGM_FI_DEV_POWER_USAGE{{gpu="{gpu}",instance="n1:9400"}}'
        lines += [f"{series} {70 + t % 7} {start + t}" for t in SECONDS]

    with prometheus(tmp_path, "\n".join(lines)) as url:
        result = run("replay", "--prometheus", url, "--since", "1h", "--json", *config())

    assert fired(json_lines(result.stdout)) == [("coolant_low", [0, 1])]


@pytest.mark.system
def test_from_an_exporter_in_watch(config, start):
    with Exporter('DCGM_FI_DEV_POWER_USAGE{gpu="0",Hostname="n1"} 70\ncdu_flow 0.5\n') as exporter:
        watch = start("watch", "--dcgm", exporter.url, "--interval", 0.05, "--json", *config(for_s=0))

        assert fired(watch.wait_for(watch.records)) == [("coolant_low", [0])]
