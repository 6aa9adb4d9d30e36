"""What managed services ask for, on real Kafka: tokens, other codecs, and limits on topics."""

import json
import time
from pathlib import Path

import pytest
from aiokafka.record import MemoryRecords
from confluent_kafka.admin import ConfigResource, ConfigSource

from gpuvigil.broker.admin import TopicAdmin
from gpuvigil.broker.publisher import Publisher
from gpuvigil.broker.settings import KafkaSettings
from tests.support import oidc
from tests.support.commands import error_of, run

TOKEN_LIFE_S = 12


def bearer(kafka, **settings):
    given = {"brokers": kafka.sasl_tls, "tls_ca_file": kafka.folder / "ca.pem", "sasl_mechanism": "OAUTHBEARER"}
    return {f"GPUVIGIL_{name.upper()}": value for name, value in (given | settings).items()}


def from_provider(kafka, provider, **settings):
    client = {"oauth_token_url": provider.url, "sasl_username": oidc.CLIENT, "sasl_password": oidc.SECRET}
    return bearer(kafka, **client | settings)


def test_both_clients_outlive_their_tokens_and_an_outage_of_the_provider(kafka, pipeline, start, fake_nvml):
    with oidc.Provider(kafka.folder, TOKEN_LIFE_S) as provider:
        env = pipeline | from_provider(kafka, provider, oauth_extensions='{"logicalCluster": "a"}', compression="zstd")
        worker = start("--debug", "process", env=env)
        worker.wait_for_log("Processing")
        collector, subscriber = start("collect", env=env | fake_nvml.env), start("alerts", "--json", env=env)
        subscriber.wait_for_log("Following")
        collector.wait_for_log("Publishing")

        provider.is_up = False
        time.sleep(TOKEN_LIFE_S + 1)
        provider.is_up = True
        fake_nvml.set("xid_0", 48)

        (alert,) = worker.wait_for(subscriber.records)
        assert (alert["kind"], provider.refused > 0) == ("xid", True)
        assert [each.interrupt() for each in (collector, subscriber, worker)] == [0, 0, 0]
        assert [secret for secret in ("s3cret", "eyJ") if secret in worker.stderr + collector.stderr] == []


def test_a_function_can_give_the_tokens(kafka, pipeline):
    hook = {"oauth_token_function": "tests.support.oidc:signed_token"}
    arguments = json.dumps({"folder": str(kafka.folder), "life_s": 600})
    env = pipeline | bearer(kafka, **hook, oauth_token_arguments=arguments) | {"PYTHONPATH": Path(__file__).parents[2]}

    assert "All topics exist" in run("topics", env=env).stderr


def test_each_mistake_with_tokens_is_named_and_leaks_nothing(kafka):
    with oidc.Provider(kafka.folder, 600) as provider:
        for env, status, cause in (
            (from_provider(kafka, provider, sasl_password="wrong-s3cret"), 1, "it answers 401 Unauthorized"),
            (from_provider(kafka, provider, oauth_scope="another"), 1, "the oauth_ settings"),
            (bearer(kafka), 2, "one of oauth_token_url and oauth_token_function"),
            (bearer(kafka, oauth_token_function="absent:token"), 2, "Install it beside"),
            (bearer(kafka, oauth_token_function="time:time"), 1, "gave no token"),
        ):
            line = error_of("topics", env=env, status=status)
            assert (cause in line, "s3cret" in line) == (True, False), line


@pytest.mark.parametrize(("codec", "number"), [("none", 0), ("gzip", 1), ("snappy", 2), ("lz4", 3), ("zstd", 4)])
def test_records_are_written_in_the_codec_that_is_set_and_the_workers_client_can_read_it(kafka, prefix, codec, number):
    settings = KafkaSettings(brokers=kafka.plain, topic_prefix=prefix, compression=codec)
    TopicAdmin(settings).create_missing([f"{prefix}.alerts"], 1, 1)
    publisher = Publisher(settings)

    publisher.send(f"{prefix}.alerts", b"x" * 1000)

    assert publisher.flush(30) == 0
    (segment,) = kafka.folder.glob(f"data-*/{prefix}.alerts-0/*.log")
    batch = MemoryRecords(segment.read_bytes()).next_batch()
    assert (batch.compression_type, [each.value for each in batch]) == (number, [b"x" * 1000])


def test_topics_are_made_with_what_the_service_allows(kafka, pipeline, prefix):
    told = run("topics", "--replicas", 9, env=pipeline | {"GPUVIGIL_TOPIC_PREFIX": f"managed-{prefix}"}).stderr

    def settings_of(topic):
        admin = kafka.admin()
        (answer,) = admin.describe_configs([ConfigResource("topic", f"managed-{prefix}.{topic}")]).values()
        return {
            name for name, entry in answer.result().items() if entry.source == ConfigSource.DYNAMIC_TOPIC_CONFIG.value
        }

    assert settings_of("checkpoints") == {"cleanup.policy", "segment.ms"}
    assert settings_of("telemetry") == {"retention.ms", "message.timestamp.type"}
    assert (
        f"refuses 9 replicas, so it has {len(kafka.brokers)}; and retention.bytes=16000000000, so the topic has no"
        in told
    )


def test_without_compaction_it_says_what_to_ask_for(pipeline, prefix):
    line = error_of("topics", env=pipeline | {"GPUVIGIL_TOPIC_PREFIX": f"uncompacted-{prefix}"}, status=1)

    assert "checkpoints: Config property 'cleanup.policy' is not allowed. Ask whoever runs Kafka" in line
    assert "3 partitions and cleanup.policy=compact" in line
