"""Whatever happens to the workers, the broker or the log, the alerts are those of an undisturbed run."""

import json
import random
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from confluent_kafka import Producer

from gpuvigil.models.engine import Engine
from gpuvigil.models.node.stage import NodeStage
from gpuvigil.streams.checkpoints import Checkpoint, checkpoint_records
from tests.chaos.story import PARTITIONS, Story, entries, revisions
from tests.support.commands import PATIENCE_S, Background, eventually, run
from tests.support.metrics import Metrics
from tests.support.scenes import scene
from tests.support.topics import read_topic

FAULTY_WORKER = Path(__file__).with_name("faulty_worker.py")
ALL_PARTITIONS = f"Processing {PARTITIONS} of {PARTITIONS}"


@pytest.fixture(scope="module")
def is_full(request):
    return request.config.getoption("--full-chaos")


@pytest.fixture(scope="module")
def fleet(is_full):
    return entries(128, 3600) if is_full else entries(64, 1800)


@pytest.fixture(scope="module")
def undisturbed(shared_kafka, fleet, tmp_path_factory):
    env = {"GPUVIGIL_BROKERS": shared_kafka.plain, "GPUVIGIL_TOPIC_PREFIX": "calm", "GPUVIGIL_PARTITIONS": PARTITIONS}
    worker = Background(tmp_path_factory.mktemp("calm"), ["process"], env | {"GPUVIGIL_CHECKPOINT_INTERVAL_S": 1})
    try:
        worker.wait_for_log("Processing")
        alerts = Story(shared_kafka, "calm", fleet).alerts_at_the_end()
    finally:
        worker.kill()
    assert len(alerts) == len(revisions(alerts)) >= 30
    assert {"cooling_degraded", "slow_gpu"} < {alert["kind"] for alert in alerts}
    assert revisions(alerts) == {(alert.id, alert.revision) for alert in Engine().process(fleet)}
    return revisions(alerts)


@pytest.fixture
def story(kafka, prefix, pipeline, fleet):
    run("topics", env=pipeline)
    return Story(kafka, prefix, fleet)


@pytest.fixture
def worker(start, pipeline):
    def worker(fault=None, **settings):
        env = pipeline | {f"GPUVIGIL_{name.upper()}": value for name, value in settings.items()}
        started = start(FAULTY_WORKER, fault, env=env, program=sys.executable) if fault else start("process", env=env)
        started.wait_for_log("Processing")
        return started

    return worker


@pytest.mark.timeout(900)
def test_workers_killed_at_random_moments_and_in_the_middle_of_checkpoints(story, worker, undisturbed, is_full):
    chance = random.Random(7)
    faults = (
        [None, "mid-checkpoint", None, None, "before-commit"] * 4 + [None] * 8 if is_full else [None, "mid-checkpoint"]
    )
    for fault in faults:
        doomed = worker(fault, checkpoint_interval_s=chance.choice([0.2, 0.5, 2]))
        story.tell(0.9 / len(faults))
        if fault:
            assert doomed.process.wait(PATIENCE_S) == -signal.SIGKILL
        else:
            time.sleep(chance.uniform(0, 1.5))
            doomed.kill()
    worker()

    assert revisions(story.alerts_at_the_end()) == undisturbed


def test_workers_that_join_leave_and_sleep_through_their_session(story, worker, undisturbed, is_full):
    # It never checkpoints, so whatever it loses is done again from the start.
    first = worker(checkpoint_interval_s=3600)
    story.tell_and_see_it_heard(0.2)
    second = worker()
    story.tell_and_see_it_heard(0.1)
    assert first.interrupt() == 0
    third = worker()
    for sleeper, other in [(second, third), (third, second)] * 2 if is_full else [(second, third)]:
        story.tell(0.05)
        takeovers, returns = other.stderr.count(ALL_PARTITIONS), sleeper.stderr.count("Processing")
        sleeper.process.send_signal(signal.SIGSTOP)
        other.wait_for_log(ALL_PARTITIONS, takeovers + 1)
        story.tell_and_see_it_heard(0.05)
        sleeper.process.send_signal(signal.SIGCONT)
        story.tell(0.05)
        sleeper.wait_for_log("Processing", returns + 1)

    assert revisions(story.alerts_at_the_end()) == undisturbed


@pytest.mark.stops_kafka
def test_a_worker_waits_quietly_for_a_broker_that_was_killed(kafka, story, worker, undisturbed, is_full):
    patient = worker(stuck_after_s=15)
    story.tell_and_see_it_heard(0.3)
    story.tell(0.2)

    kafka.kill()
    patient.wait_for(lambda: Metrics(patient).all("kafka_up") == [0])
    time.sleep(30 * is_full)
    kafka.start()

    assert revisions(story.alerts_at_the_end()) == undisturbed
    assert patient.process.poll() is None
    assert len(patient.stderr.splitlines()) < 15


@pytest.mark.stops_kafka
def test_a_worker_starts_again_if_the_brokers_hang_while_it_joins(kafka, story, start, pipeline, undisturbed):
    joining = start(FAULTY_WORKER, "slow-start", env=pipeline, program=sys.executable)
    joining.wait_for_log("Pausing")

    with ExitStack() as stack:
        for broker in kafka.brokers:
            stack.enter_context(kafka.frozen(broker))
        joining.wait_for_log("Starting again")

    assert revisions(story.alerts_at_the_end()) == undisturbed
    assert joining.process.poll() is None
    assert "Traceback" not in joining.stderr


def test_a_damaged_checkpoint_and_a_changed_config_cost_nothing_that_was_learned(
    kafka, prefix, story, worker, undisturbed
):
    first = worker()
    for _ in range(2):
        story.tell_and_see_it_heard(0.25)
        time.sleep(1)
    assert first.interrupt() == 0
    saved, summaries_before = read_topic(kafka.plain, f"{prefix}.checkpoints"), len(story.read("summaries"))
    newest_chunks = {each.key()[:7]: each for each in saved if each.key().count(b"/") == 3}
    producer = Producer({"bootstrap.servers": kafka.plain})
    for chunk in newest_chunks.values():
        producer.produce(chunk.topic(), chunk.value()[:-9], chunk.key(), partition=chunk.partition())
    assert producer.flush(30) == 0

    second = worker(rules='[{"nodes": ["another-*"], "sensitivity": 2}]', silent_after_s=300)
    story.tell_and_see_it_heard(0.05)

    assert "Using the one before" in second.stderr
    assert len(story.read("summaries")) < 1.5 * summaries_before
    assert revisions(story.alerts_at_the_end()) == undisturbed


def test_a_checkpoint_beyond_the_end_of_a_remade_topic_skips_none_of_its_records(
    kafka, prefix, pipeline, story, worker
):
    first = worker()
    story.tell_and_see_it_heard(0.1)
    assert first.interrupt() == 0
    kafka.delete(f"{prefix}.telemetry")
    run("topics", env=pipeline)
    story.write((each.node, each.encode()) for each in scene(1, node="newcomer", xids={0: [(0, 48)]}))

    worker()

    eventually(lambda: "newcomer" in [alert["subjects"][0]["node"] for alert in story.read("alerts")])


def test_a_rebalance_that_comes_before_a_remade_topic_is_noticed_ends_no_worker(kafka, prefix, pipeline, start, story):
    # Such a worker neither asks about the topics in time, nor writes a tick that would tell it of the change.
    unaware = {"gpuvigil.broker.watch": {"ASK_EVERY_S": 3600}, "gpuvigil.streams.worker": {"TICK_S": 3600}}
    first = start("process", env=pipeline, constants=unaware)
    story.write((each.node, each.encode()) for each in scene(60, node="old", xids={0: [(0, 48)]}))
    eventually(lambda: any(b"node/" in each.key() for each in read_topic(kafka.plain, f"{prefix}.checkpoints")))
    kafka.delete(f"{prefix}.telemetry")
    run("topics", env=pipeline)

    second = start("process", env=pipeline, constants=unaware)
    second.wait_for_log("Processing")
    assert second.interrupt() == 0

    story.write((each.node, each.encode()) for each in scene(1, node="newcomer", xids={0: [(0, 48)]}))
    first.wait_for_log("The topics have changed")
    eventually(lambda: "newcomer" in [alert["subjects"][0]["node"] for alert in story.read("alerts")])


def test_a_checkpoint_beyond_the_end_of_a_topic_that_is_not_known_to_be_new_is_refused(kafka, prefix, pipeline):
    run("topics", env=pipeline)
    producer = Producer({"bootstrap.servers": kafka.plain})
    for key, value in checkpoint_records("node/0", Checkpoint(1000, NodeStage().snapshot(), 0)):
        producer.produce(f"{prefix}.checkpoints", value, key, partition=0)
    assert producer.flush(PATIENCE_S) == 0

    assert "ends before its checkpoint" in run("process", "--listen", "off", env=pipeline, status=1).stderr


def test_bad_records_and_a_flood_of_names_harm_no_other_node(story, worker, undisturbed):
    sound = json.loads(story.entries[1].encode())

    def record(node, **fields):
        return node, json.dumps(sound | {"node": node} | fields).encode()

    def with_repeats_and_strays(records):
        for place, (key, value) in enumerate(records):
            yield key, value
            if key and place % 10 == 0:
                yield key, value
                yield records[max(place - 500, 1)]

    refused = {
        "Invalid JSON": ("odd", b"\xff\x00 no JSON"),
        "recursion limit": ("odd", b'{"labels":' + b"[" * 100_000),
        "larger than": record("odd", padding="x" * 5_000_000),
        "upgrade gpuvigil": record("odd", schema_version=2),
        "time: ": record("odd", time="9999-01-01T00:00:00Z"),
    }
    handled = [
        record(
            "odd-nan", time=f"2026-01-05T00:{minute:02d}:00Z", metrics={name: [junk] * 8 for name in sound["metrics"]}
        )
        for minute, junk in enumerate([float("nan"), float("inf"), -1e308, None] * 5)
    ]
    handled += [
        record("odd-clock", time=f"{year}-01-05T00:00:0{year % 7}Z") for year in (2026, 1999, 2090, 2091, 2092, 2026)
    ]
    handled += [record("odd-new", shape="round", metrics=sound["metrics"] | {"by_link": [[1, 2]], "mode": "eco"})]
    flood = [record(f"odd-{number}") for number in range(3000)]
    noisy_flood = [record(f"odd-x{number}", events=[{"type": "xid", "gpu": 0, "code": 48}]) for number in range(200)]
    running = worker(max_nodes_per_partition=30)

    story.tell(0.3, with_repeats_and_strays)
    story.write([*refused.values(), *handled, *flood])
    story.tell(0.3, with_repeats_and_strays)
    story.write(noisy_flood)
    story.tell_and_see_it_heard(0.1)
    eventually(lambda: Metrics(running).all("nodes") == [30] * PARTITIONS, "each partition to be at its limit")
    alerts = story.alerts_at_the_end()

    assert revisions(alert for alert in alerts if not alert["subjects"][0]["node"].startswith("odd")) == undisturbed
    reasons = [letter["reason"] for letter in story.read("dead-letters")]
    others = [reason for reason in reasons if "max_nodes_per_partition" not in reason]
    assert all(cause in reason for cause, reason in zip(refused, others, strict=True))
    heard = {alert["subjects"][0]["node"] for alert in alerts if alert["kind"] == "xid"} & dict(noisy_flood).keys()
    assert len(heard) + len(reasons) - len(others) == len(noisy_flood)
    assert Metrics(running).sum("dead_letters_total") == len(reasons)


@pytest.mark.parametrize(("fault", "told"), [("hang", "faulty_worker.py"), ("deaf", "The worker is stuck")])
def test_a_worker_that_is_stuck_exits(story, worker, fault, told):
    stuck = worker(fault, stuck_after_s=10)

    assert stuck.process.wait(PATIENCE_S) == 1
    assert told in stuck.stderr
