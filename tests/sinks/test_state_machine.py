"""`notify` keeps its rules whatever happens. The engine, Kafka and the receiver are real; the clock is not."""

import threading
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from confluent_kafka import Producer
from prometheus_client import CollectorRegistry

from gpuvigil import KafkaSettings
from gpuvigil.broker import watch
from gpuvigil.broker.admin import TopicAdmin
from gpuvigil.broker.publisher import Publisher
from gpuvigil.broker.reader import TopicReader
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.actions import ActionRecord
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.health import Heartbeat
from gpuvigil.schemas.operations import EndSilence, Silence
from gpuvigil.sinks import deliveries, dispatcher
from gpuvigil.sinks.actions import action_log, runner
from gpuvigil.sinks.actions.settings import ActionSettings
from gpuvigil.sinks.context import NotifyContext
from gpuvigil.sinks.metrics import NotifyMetrics
from gpuvigil.sinks.receivers import receiver_for
from gpuvigil.sinks.service import receiver_work
from gpuvigil.sinks.settings import ReceiverSettings
from tests.support import scenes
from tests.support.commands import PATIENCE_S
from tests.support.scenes import DAY, HOUR, at, scene
from tests.support.topics import read_json
from tests.support.world import READINGS, ROUND_S, World

CONDITIONS = [{}, {"kinds": ["xid"]}, {"nodes": ["n0"]}, {"nodes": ["n[12]"]}, {"severities": ["warning"]}]
ACTIONS = ActionSettings(kinds=[*READINGS], dry_run=False, quiet_s=0, command=["true"])


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(40 if metafunc.config.getoption("--full-chaos") else 3))


class WatchedWorld(World):
    """Its machines can also be switched off for long enough to be retired."""

    def __init__(self, seed, kafka, prefix, inbox):
        super().__init__(seed, forget_after_s=600)
        self.kafka, self.inbox, self.topics = kafka, inbox, Topics(prefix)
        self.settings_of_kafka = KafkaSettings(brokers=kafka.plain, topic_prefix=prefix)
        self.off, self.silence, self.conditions = set(), None, {"first": {}, "second": CONDITIONS[1]}
        self.tasks, self.published, self.actions_checked, self.days_away = [], 0, 0, 0
        self._create_topics()
        metrics = NotifyMetrics(CollectorRegistry())
        self.context = NotifyContext(
            self.settings_of_kafka, Publisher(self.settings_of_kafka), metrics, threading.Event()
        )

    def now(self):
        return at(self.site.now).timestamp()

    def fault(self, machine):
        if machine.name not in self.off:
            super().fault(machine)

    def failed_remap(self, machine):
        if machine.name not in self.off and (uuid := machine.uuids[0]) not in machine.faults:
            machine.faults[uuid] = "xid 64"
            machine.xids.append((0, 64))

    def switch_off(self, machine):
        self.off.add(machine.name)
        self.run(900)

    def switch_on(self, machine):
        if machine.name in self.off and self.chance.random() < 0.5:
            self.reboot(machine)
        self.off.discard(machine.name)

    def resolve(self, _):
        # To close an alert that only a load can test is the operator's word that the fault is over.
        if closable := [each for each in self.site.open if each.kind in ("xid", "gpu_lost", "memory_errors")]:
            self.site.resolve(self.chance.choice(closable))

    def import_log(self, machine):
        start = self.time + self.chance.choice([-90 * DAY, 2 * HOUR])
        self.site.play_back(scene(40, node=machine.name, step=10, start=start, xids={start: [(0, 79)]}))

    def toggle_silence(self, machine):
        signed = {"id": f"s{self.time}", "time": at(self.time), "by": "me"}
        if self.silence:
            self.site.obey(EndSilence(**signed, silence=self.silence.id))
            self.silence = None
        else:
            self.silence = Silence(**signed, until=at(self.time + 99 * DAY), nodes=machine.name)
            self.site.obey(self.silence)

    def edit_config(self, _):
        self.conditions[self.chance.choice([*self.conditions])] = self.chance.choice(CONDITIONS)
        if self.tasks:
            self.stop_notify(_)
            self.start_notify(_)

    def stop_notify(self, _):
        is_killed = self.chance.random() < 0.5
        for task in self.tasks:
            # One that is killed saves no progress.
            task._has_started = getattr(task, "_has_started", False) and not is_killed
            task.close()
        self.tasks = []

    def start_notify(self, _):
        works = [receiver_work(receiver_for(each, None), keeps_log=True) for each in self.receivers()]
        self.tasks = self.tasks or [
            work.start(self.context) for work in (*works, runner.action_work(ACTIONS, "default"))
        ]

    def stay_away(self, _):
        """For longer than Kafka keeps an offset, and than the workers remember an alert that has ended."""
        self.stop_notify(_)
        self.run(ROUND_S)
        if self.days_away < 24:
            self.days_away += 8
            self.site.now = self.time = self.time + 8 * DAY

    def remake_topic(self, _):
        self.kafka.delete(self.topics.alerts)
        self._create_topics()
        self._publish(self.site.fleet.known_alerts())

    def receivers(self):
        return [
            ReceiverSettings(name=name, type="webhook", url=f"{self.inbox.url}/{name}", **conditions)
            for name, conditions in self.conditions.items()
        ]

    def run(self, seconds):
        self.site.run(*(self._records(each, seconds) for each in self.machines if each.name not in self.off))
        self.site.wait_until(self.time + seconds - 5)
        self.time += seconds
        self._publish(self.site.alerts[self.published :])
        self.published = len(self.site.alerts)
        self.settle()

    def settle(self):
        deadline = time.monotonic() + PATIENCE_S
        for task in self.tasks:
            task.step()
            while not self._has_read_all(task) or getattr(task, "_commands", None):
                assert time.monotonic() < deadline
                task.step()
            for _ in range(3):
                task.step()

    def pass_verify(self, machine):
        verdict = {"action": "verify", "outcome": "done", "reason": "passed", "alert_id": "", "revision": 0}
        record = ActionRecord(time=utc(self.now() + 1), cluster="default", dry_run=False, node=machine.name, **verdict)
        self.context.publisher.deliver(self.topics.actions, record.encode(), "default", self.context.stop)

    def _has_read_all(self, task):
        reader = task._reader
        offsets = getattr(task, "_offsets", reader._positions)
        is_at_the_end = all(offsets.get(partition, 0) >= end for partition, (_, end) in reader.bounds().items())
        return reader.topic_id == self._topic_id and reader.has_caught_up and is_at_the_end

    def _create_topics(self):
        TopicAdmin(self.settings_of_kafka).create_missing([*self.topics.configs()], partitions=2)
        topic_watch = watch.TopicWatch(self.settings_of_kafka, [self.topics.alerts])
        assert topic_watch.refresh()
        self._topic_id = topic_watch.topics[self.topics.alerts].id
        self._producer = Producer({"bootstrap.servers": self.kafka.plain, "partitioner": "murmur2_random"})

    def _publish(self, alerts):
        stamp = round(self.now() * 1000)
        for alert in alerts:
            self._producer.produce(self.topics.alerts, alert.encode(), alert.id, timestamp=stamp)
        beat = Heartbeat(time=utc(self.site.fleet.judged_until), partition=0, partitions=1)
        self._producer.produce(self.topics.health, beat.encode(), "heartbeat")
        assert self._producer.flush(PATIENCE_S) == 0


def held_nodes(world):
    """Also checks what was done since the last call."""
    records, held = read_json(world.kafka.plain, world.topics.actions), set()
    imported = {alert.id for alert in world.site.alerts if alert.recorded}
    faults = {machine.name: machine.faults for machine in world.machines}
    for number, record in enumerate(records):
        if (record["action"], record["outcome"]) == ("hold", "done"):
            assert record["alert_id"] not in imported
            held.add(record["node"])
        elif record["action"] == "release":
            assert number < world.actions_checked or not faults[record["node"]], "released while its fault stands"
            held.remove(record["node"])
    world.actions_checked = len(records)
    return held


def check_receivers(world, *, allows_missing):
    """An alert whose resolution is gone from Kafka ends only when the workers have had an hour to resend it."""
    on_the_topic = {each["id"] for each in read_json(world.kafka.plain, world.topics.alerts)}
    for receiver in world.receivers():
        known = {body["id"]: body for body in world.inbox.bodies(f"/{receiver.name}")}
        for alert in world.site.latest:
            is_due = alert.state == "firing" and not alert.suppressed and receiver.takes(alert)
            if (is_due or alert.id in known) and (alert.id in on_the_topic or not allows_missing):
                last = known.get(alert.id, {})
                assert last.get("state") == alert.state, (receiver.name, alert)
                assert alert.state == "resolved" or last["revision"] == alert.revision
                assert not alert.recorded


@pytest.fixture
def world(seed, kafka, prefix, inbox, monkeypatch):
    # Kafka refuses a record from the future, and deletes one that is 30 days old.
    monkeypatch.setattr(scenes, "START", datetime.now(UTC).replace(microsecond=0) - timedelta(days=28))
    world = WatchedWorld(seed, kafka, prefix, inbox)
    for module in (action_log, deliveries, dispatcher, runner):
        monkeypatch.setattr(module, "time", SimpleNamespace(time=world.now, monotonic=world.now))
    monkeypatch.setattr(runner, "ROUND_S", 0)
    monkeypatch.setattr(watch, "ASK_EVERY_S", 0.05)
    monkeypatch.setattr(TopicReader.read, "__defaults__", (0.01, 500))
    yield world
    world.stop_notify(None)


def test_no_node_is_released_while_its_fault_stands_and_every_receiver_ends_up_knowing_all(world):
    events = [world.fault] * 4 + [world.failed_remap, world.cool, world.reboot, world.swap, world.resolve]
    events += [world.switch_off, world.switch_on, world.switch_on, world.import_log, world.toggle_silence]
    events += [world.edit_config, world.edit_config, world.stop_notify, world.stay_away, world.remake_topic]
    events += [world.start_notify] * 4 + [world.restore]
    world.start_notify(None)
    world.run(ROUND_S)
    world.fault(world.machines[0])
    for _ in range(40):
        world.run(ROUND_S)
        held = held_nodes(world)
        if world.tasks:
            check_receivers(world, allows_missing=True)
            paging = (each for each in world.site.open if each.kind in READINGS and not each.suppressed)
            assert {subject.node for alert in paging for subject in alert.subjects} <= held
        event, machine = world.chance.choice(events), world.chance.choice(world.machines)
        print(world.time, event.__name__, machine, sorted(held))
        event(machine)

    world.start_notify(None)
    world.run(ROUND_S)
    held_nodes(world)
    world.off.clear()
    for machine in world.machines:
        machine.uuids = [world._uuid() if uuid in machine.faults else uuid for uuid in machine.uuids]
        machine.faults, machine.booted_at = {}, world.time - 1
    for _ in range(3):
        world.run(0.6 * HOUR)
    check_receivers(world, allows_missing=False)
    for machine in world.machines:
        world.pass_verify(machine)
    world.run(ROUND_S)
    world.run(ROUND_S)
    assert held_nodes(world) == set()
