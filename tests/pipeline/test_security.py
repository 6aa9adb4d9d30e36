import pytest
from confluent_kafka.admin import AclBinding, AclOperation, AclPermissionType, ResourcePatternType, ResourceType

from tests.support.commands import error_of, json_lines, run
from tests.support.kafka import KEY_PASSWORD, PASSWORDS


def sasl(kafka, user, mechanism="PLAIN"):
    return {
        "GPUVIGIL_BROKERS": kafka.sasl_tls,
        "GPUVIGIL_TLS_CA_FILE": kafka.folder / "ca.pem",
        "GPUVIGIL_SASL_MECHANISM": mechanism,
        "GPUVIGIL_SASL_USERNAME": user,
        "GPUVIGIL_SASL_PASSWORD": PASSWORDS[user],
    }


def mutual_tls(kafka):
    return {
        "GPUVIGIL_BROKERS": kafka.mutual_tls,
        "GPUVIGIL_TLS_CA_FILE": kafka.folder / "ca.pem",
        "GPUVIGIL_TLS_CERT_FILE": kafka.folder / "client.pem",
        "GPUVIGIL_TLS_KEY_FILE": kafka.folder / "client.key",
        "GPUVIGIL_TLS_KEY_PASSWORD": KEY_PASSWORD,
    }


def assert_an_xid_gets_through(start, fake_nvml, env_of):
    fake_nvml.set("xid_0", 48)
    worker = start("--debug", "process", env=env_of("process"))
    # The first sample registers for events, and the second reads them.
    collector = run("--debug", "collect", "--count", 2, env=env_of("collect") | fake_nvml.env)
    subscriber = start("--debug", "alerts", "--from-beginning", "--json", env=env_of("alerts"))

    (alert,) = worker.wait_for(subscriber.records)
    assert alert["kind"] == "xid"
    assert "by_hand" in run("resolve", alert["id"], env=env_of("resolve")).stdout
    assert worker.interrupt() == 0
    assert "s3cret" not in worker.stderr + collector.stderr + subscriber.stderr


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_the_pipeline_runs_over_sasl_with_tls(kafka, pipeline, start, fake_nvml, tmp_path, mechanism):
    secret = tmp_path / "password"
    secret.write_text(PASSWORDS["admin"] + "\r\n")
    from_file = {"GPUVIGIL_SASL_PASSWORD": "", "GPUVIGIL_SASL_PASSWORD_FILE": secret}

    assert_an_xid_gets_through(start, fake_nvml, lambda _: pipeline | sasl(kafka, "admin", mechanism) | from_file)


def test_the_pipeline_runs_over_mutual_tls(kafka, pipeline, start, fake_nvml):
    assert_an_xid_gets_through(start, fake_nvml, lambda _: pipeline | mutual_tls(kafka))


def test_the_printed_acls_are_enough_for_sasl_plain_users(kafka, pipeline, start, fake_nvml, inbox, tmp_path):
    run("topics", env=pipeline)
    assert "topics --print" in error_of("process", env=pipeline | sasl(kafka, "process"), status=1)
    assert "topics --print" in run("alerts", env=pipeline | sasl(kafka, "alerts"), status=1).stderr
    bindings = [
        AclBinding(
            ResourceType[grant["resource_type"].upper()],
            grant["resource"],
            ResourcePatternType[grant["pattern"].upper()],
            f"User:{grant['command']}",
            "*",
            AclOperation[operation.upper()],
            AclPermissionType.ALLOW,
        )
        for grant in json_lines(run("topics", "--print", "--json", env=pipeline).stdout)
        for operation in grant.get("operations", ())
    ]
    admin = kafka.admin()
    for outcome in admin.create_acls(bindings).values():
        outcome.result()

    dry_run = {"GPUVIGIL_ACTIONS": '{"kinds": ["xid"], "command": ["true"]}'}
    notify = start(
        "notify",
        "--webhook",
        inbox.url,
        "--dead-man",
        f"{inbox.url}/beat",
        env=pipeline | sasl(kafka, "notify") | dry_run,
    )

    assert_an_xid_gets_through(start, fake_nvml, lambda command: pipeline | sasl(kafka, command))
    notify.wait_for(lambda: len(inbox.bodies()) == 2)
    assert notify.interrupt() == 0
    (tmp_path / "repairs.csv").write_text("node,start,failure\nn1,2024-01-05,\n")
    run("import-repairs", tmp_path / "repairs.csv", env=pipeline | sasl(kafka, "import-repairs"))


def test_each_security_mistake_is_named_and_leaks_nothing(kafka):
    mistakes = [
        (sasl(kafka, "admin") | {"GPUVIGIL_SASL_PASSWORD": "wrong-s3cret"}, 1, "sasl_username and the password"),
        (sasl(kafka, "admin") | {"GPUVIGIL_TLS_CA_FILE": kafka.folder / "other-ca.pem"}, 1, "Check tls_ca_file"),
        (sasl(kafka, "admin") | {"GPUVIGIL_SASL_USERNAME": ""}, 2, "SASL needs"),
        (mutual_tls(kafka) | {"GPUVIGIL_TLS_KEY_PASSWORD": "wrong-s3cret"}, 2, "tls_key_password"),
        ({"GPUVIGIL_BROKERS": kafka.sasl_tls, "GPUVIGIL_CONNECT_TIMEOUT_S": 2}, 1, "TLS"),
        ({"GPUVIGIL_BROKERS": "user:s3cret@host:9092"}, 2, "host:port"),
    ]
    for env, status, cause in mistakes:
        line = error_of("process", env=env, status=status)
        assert cause in line
        assert "s3cret" not in line
