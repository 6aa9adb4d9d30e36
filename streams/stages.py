"""The engine's two stages as functions from Kafka records to Kafka records."""

import gc
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from pydantic import ValidationError

from gpuvigil.broker.topics import Topics
from gpuvigil.models.fleet_stage import FleetStage
from gpuvigil.models.node_stage import Logged, NodeStage
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.base import first_problem
from gpuvigil.schemas.dead_letters import DeadLetter
from gpuvigil.schemas.summaries import SUMMARY_ENTRY
from gpuvigil.schemas.telemetry import decode_telemetry

log = logging.getLogger(__name__)

LOG_APPEND_TIME = 1

Entry = TypeVar("Entry")


def collect_garbage_rarely() -> None:
    """Records make no cycles, yet a window of them that waits would be searched for some again and again."""
    gc.set_threshold(100_000, 50, 100)


class Incoming(Protocol):
    topic: str
    partition: int
    offset: int
    timestamp: int
    timestamp_type: int
    value: bytes | None


class Outgoing(NamedTuple):
    topic: str
    value: bytes
    key: str | None = None
    partition: int = -1  # by key


class Place(NamedTuple):
    topics: Topics
    partition: int
    partitions: int
    policy: Policy


class Stage(ABC):
    def __init__(self, place: Place) -> None:
        self._place = place

    @abstractmethod
    def process(self, records: Sequence[Incoming]) -> list[Outgoing]: ...

    @abstractmethod
    def snapshot(self) -> bytes: ...

    def _decoded(
        self, records: Sequence[Incoming], decode: Callable[[bytes], Entry], dead_letters: list[Outgoing]
    ) -> Iterator[tuple[Incoming, Entry]]:
        topic = self._place.topics.dead_letters
        for record in records:
            value = record.value or b""
            try:
                yield record, decode(value)
            except ValidationError as error:
                letter = DeadLetter.of(value, first_problem(error), record.topic, record.partition, record.offset)
                dead_letters.append(Outgoing(topic, letter.encode(), f"{record.topic}/{record.partition}"))
                log.warning("A record of %s went to %s: %s", record.topic, topic, letter.reason)


class TelemetryToSummaries(Stage):
    def __init__(self, place: Place, snapshot: bytes | None) -> None:
        super().__init__(place)
        self._stage = NodeStage(place.partition, place.partitions, snapshot, place.policy)

    def snapshot(self) -> bytes:
        return self._stage.snapshot()

    def process(self, records: Sequence[Incoming]) -> list[Outgoing]:
        outgoing: list[Outgoing] = []
        batch = (
            Logged(record.offset, entry, record.timestamp / 1000 if record.timestamp_type == LOG_APPEND_TIME else None)
            for record, entry in self._decoded(records, decode_telemetry, outgoing)
        )
        topic = self._place.topics.summaries
        for output in self._stage.process(batch):
            value = output.encode()
            if output.cluster:
                outgoing.append(Outgoing(topic, value, output.cluster))
            else:
                # Live time concerns every cluster, wherever its summaries go.
                outgoing += [Outgoing(topic, value, None, each) for each in range(self._place.partitions)]
        return outgoing


class SummariesToAlerts(Stage):
    def __init__(self, place: Place, snapshot: bytes | None) -> None:
        super().__init__(place)
        self._stage = FleetStage(snapshot, place.policy)

    def snapshot(self) -> bytes:
        return self._stage.snapshot()

    def process(self, records: Sequence[Incoming]) -> list[Outgoing]:
        outgoing: list[Outgoing] = []
        batch = (entry for _, entry in self._decoded(records, SUMMARY_ENTRY.validate_json, outgoing))
        alerts = self._stage.process(batch)
        topics = self._place.topics
        outgoing += [Outgoing(topics.alerts, alert.encode(), alert.id) for alert in alerts]
        return outgoing + [Outgoing(topics.health, each.encode(), each.cluster) for each in self._stage.take_rankings()]
