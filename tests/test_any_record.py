"""No record can stop a worker or `serve`. One that cannot be used is set aside."""

import json
import random
from contextlib import closing
from datetime import timedelta
from itertools import count
from typing import NamedTuple

import pytest

from gpuvigil.broker.topics import Topics
from gpuvigil.dashboard.standalone import standalone_page
from gpuvigil.history.database import Database
from gpuvigil.history.present import ReceivedSummary
from gpuvigil.history.settings import DashboardSettings
from gpuvigil.history.store import Store
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.health import HEALTH_ENTRY
from gpuvigil.schemas.operations import AnyOperation, EndSilence, Note, Silence
from gpuvigil.schemas.summaries import SUMMARY_ENTRY, Facts, Published, Resolved, Summary, Watermark
from gpuvigil.schemas.telemetry import Handover, Resolve, Telemetry, Tick
from gpuvigil.streams.stages import LOG_APPEND_TIME, Place, SummariesToAlerts, TelemetryToSummaries
from tests.support.any_record import AnyRecord
from tests.support.scenes import START, scene

TOPICS = Topics("gpu")


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        more = range(1, 12 if metafunc.config.getoption("--full-chaos") else 2)
        metafunc.parametrize("seed", [0, *(pytest.param(each, marks=pytest.mark.long) for each in more)])


class Incoming(NamedTuple):
    topic: str
    offset: int
    timestamp: int
    value: bytes
    partition: int = 0
    timestamp_type: int = LOG_APPEND_TIME


class Pipeline:
    def __init__(self, database):
        self._place, self._offsets = Place(TOPICS, 0, 1, Registry(), 100), count()
        self._stages = {
            TOPICS.telemetry: TelemetryToSummaries(self._place, None),
            TOPICS.summaries: SummariesToAlerts(self._place, None),
        }
        self.store, self.written = Store(database, DashboardSettings()), []
        self._stored = 0

    def write(self, topic, value, now):
        self.written.append((topic, value))
        if stage := self._stages.get(topic):
            for each in stage.process([Incoming(topic, next(self._offsets), int(now.timestamp() * 1000), value)]):
                self.write(each.topic, each.value, now)

    def restart(self):
        self._stages = {topic: type(stage)(self._place, stage.snapshot()) for topic, stage in self._stages.items()}
        new, self._stored = self.written[self._stored :], len(self.written)
        summaries = _decoded(new, TOPICS.summaries, SUMMARY_ENTRY.validate_json)
        self.store.add(
            [ReceivedSummary(each, START.timestamp()) for each in summaries if isinstance(each, Summary)],
            _decoded(new, TOPICS.alerts, Alert.model_validate_json, strictly=True),
            _decoded(new, TOPICS.health, HEALTH_ENTRY.validate_json, strictly=True),
            [each for each in summaries if isinstance(each, Facts)],
            operations=[each for each in summaries if isinstance(each, AnyOperation | Resolved)],
        )
        self.store.expire()
        self.store = Store(self.store.db, self.store.settings)

    def count(self, topic):
        return sum(name == topic for name, _ in self.written)


def _decoded(written, topic, decode, strictly=False):
    entries = []
    for value in (value for name, value in written if name == topic):
        try:
            entries.append(decode(value))
        except ValueError:
            assert not strictly, value
    return entries


def with_gpus(record, records, chance, readings):
    record["gpus"] = [each | {"index": index} for index, each in enumerate(record["gpus"])]
    record |= {name: records.readings(len(record["gpus"])) for name in readings}
    if chance.random() < 0.8:
        record |= {
            "cluster": "default",
            "recording": None,
            "node": chance.choice("ab"),
            "time": records.now.isoformat(),
        }
    return record


def telemetry(records, chance):
    model = chance.choice([Telemetry] * 12 + [Tick, Resolve, Handover])
    record = records.of(model)
    return with_gpus(record, records, chance, ["metrics"]) if model is Telemetry else record


@pytest.mark.system
def test_any_telemetry_passes_both_stages_a_checkpoint_and_the_history(seed):
    chance = random.Random(seed)
    records = AnyRecord(chance, START)
    with closing(Database.open(None)) as database:
        pipeline = Pipeline(database)
        for step in range(400):
            records.now += timedelta(seconds=chance.choice([1, 5, 10]))
            record = telemetry(records, chance)
            # A node that keeps its GPUs gets as far as windows.
            for _ in range(chance.choice([1, 1, 8]) if record["type"] == "telemetry" else 1):
                pipeline.write(TOPICS.telemetry, json.dumps(record).encode(), records.now)
                records.now += timedelta(seconds=5)
                record |= {"time": records.now.isoformat(), "metrics": records.readings(len(record.get("gpus", ())))}
            if step % 100 == 99:
                pipeline.restart()
        standalone_page(pipeline.store, [])

        assert pipeline.count(TOPICS.dead_letters) < pipeline.count(TOPICS.telemetry) / 4
        assert pipeline.count(TOPICS.alerts) > 10
        assert database.row("SELECT count(*) AS rows FROM windows")["rows"] > 10


@pytest.mark.system
def test_any_summary_passes_the_fleet_stage_a_checkpoint_and_the_history(seed):
    chance = random.Random(seed)
    records = AnyRecord(chance, START)
    with closing(Database.open(None)) as database:
        pipeline = Pipeline(database)
        for step in range(400):
            records.now += timedelta(seconds=10)
            record = records.of(
                model := chance.choice(
                    [Summary] * 3 + [Facts, Resolved, Published, Watermark, Silence, EndSilence, Note]
                )
            )
            record["origin"] = {"partition": 0, "offset": step, "sequence": 0}
            if model in (Summary, Facts):
                with_gpus(record, records, chance, ["metrics", "features"] * (model is Summary))
            elif model is Watermark:
                record |= {"partitions": 1, "time": records.now.isoformat(), "recording": None, "end": False}
            pipeline.write(TOPICS.summaries, json.dumps(record).encode(), records.now)
            if step % 100 == 99:
                pipeline.restart()

        assert pipeline.count(TOPICS.dead_letters) < 300
        assert pipeline.count(TOPICS.alerts) > 10


def test_a_number_beyond_64_bits_is_set_aside():
    record = json.loads(next(scene(1)).encode()) | {"processes": [{"gpu": 2**64, "pid": 1}]}
    with closing(Database.open(None)) as database:
        pipeline = Pipeline(database)
        pipeline.write(TOPICS.telemetry, json.dumps(record).encode(), START)
        pipeline.restart()

    (letter,) = (json.loads(value) for topic, value in pipeline.written if topic == TOPICS.dead_letters)
    assert "processes" in letter["reason"]
