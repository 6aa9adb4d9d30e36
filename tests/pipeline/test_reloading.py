"""A changed config is taken up while the commands run."""

import threading
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter

from prometheus_client import CollectorRegistry

from gpuvigil import KafkaSettings
from gpuvigil.config import load_settings
from gpuvigil.reloading import Reloading
from gpuvigil.schemas.telemetry import Event, Gpu, Telemetry
from tests.support.commands import eventually, run
from tests.support.metrics import Metrics, address_of
from tests.support.topics import write_topic


def test_workers_and_notify_take_a_good_change_and_refuse_a_bad_one(kafka, prefix, pipeline, start, inbox, tmp_path):
    def configure(path, severity, hook):
        receiver = f'[[receivers]]\nname = "{hook}"\ntype = "webhook"\nurl = "{inbox.url}/{hook}"'
        path.write_text(f'url = "https://gpus.example/?token=s3cret"\n[[rules]]\nseverity = "{severity}"\n{receiver}')

    def severity_of_an_xid(node, hook):
        record = Telemetry(
            node=node, time=datetime.now(UTC), gpus=[Gpu(index=0)], events=[Event(type="xid", gpu=0, code=48)]
        )
        write_topic(kafka.plain, f"{prefix}.telemetry", [record.encode()], node)
        (alert,) = eventually(
            lambda: [each for each in inbox.bodies(f"/{hook}") if each["subjects"][0]["node"] == node]
        )
        return alert["severity"]

    configure(config := tmp_path / "config.toml", "info", "first")
    worker, notify = (start(each, "--config", config, env=pipeline) for each in ("process", "notify"))
    serve = start("serve", "--port", 0, env=pipeline)
    worker.wait_for_log("Processing")
    assert severity_of_an_xid("a", "first") == "info"
    assert inbox.posts["/first"][0].headers["Link"].startswith("<https://gpus.example/#alert?id=")

    configure(config, "warning", "second")
    for each in (worker, notify):
        each.wait_for_log("Took up the changes")
    assert severity_of_an_xid("b", "second") == "warning"

    configure(config, "loud", "third")
    worker.wait_for_log("Refused the changes")
    assert "rules.0.severity" in worker.stderr
    assert Metrics(worker).all("config_refused") == [1]
    assert severity_of_an_xid("c", "second") == "warning"
    assert worker.stderr.count("Processing") == 1

    start("process", env=pipeline)
    eventually(lambda: "the workers run 2 different configs" in run("status", "--url", address_of(serve)).stdout)


def test_a_change_that_takes_a_restart_does_not_slip_in_with_a_live_one(tmp_path):
    (config := tmp_path / "c.toml").write_text('cluster = "a"\ncurrency = "USD"')
    reloading = Reloading(config, partial(load_settings, config), attrgetter("cluster", "currency"), ["currency"])
    reloading.watch(CollectorRegistry(), stop := threading.Event())

    config.write_text('cluster = "b"\ncurrency = "EUR"')
    eventually(lambda: "EUR" in reloading.current())
    stop.set()

    assert reloading.current() == ("a", "EUR")


def test_kafka_settings_read_the_config_as_the_commands_do(monkeypatch, tmp_path):
    (config := tmp_path / "c.toml").write_text('brokers = "a:1"\ntopic_prefix = "file"\ncluster = "c"', "utf-16")
    monkeypatch.setenv("GPUVIGIL_CONFIG", str(config))
    monkeypatch.setenv("GPUVIGIL_TOPIC_PREFIX", "variable")

    assert (KafkaSettings().brokers, KafkaSettings().topic_prefix) == ("a:1", "variable")
    assert KafkaSettings(brokers="b:2").brokers == "b:2"
