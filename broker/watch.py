"""Notices that a topic has grown, or has been deleted and made anew. An offset means nothing in a new topic."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

from confluent_kafka import KafkaError, KafkaException, TopicCollection
from confluent_kafka.admin import AdminClient

from gpuvigil.broker.connection import Connection
from gpuvigil.broker.settings import KafkaSettings

ASK_EVERY_S = 2.0
TIMEOUT_S = 3.0
_ABSENT = (KafkaError.UNKNOWN_TOPIC_OR_PART, KafkaError._UNKNOWN_TOPIC)


class TopicState(NamedTuple):
    id: str | None  # Kafka before 2.8 has none
    partitions: int


class TopicWatch:
    def __init__(self, settings: KafkaSettings, names: Sequence[str]) -> None:
        self._client, self._names = AdminClient(Connection(settings).config()), list(names)
        self.topics: dict[str, TopicState] = {}  # as last seen
        self.missing: set[str] = set()
        self.answered_at = time.time()
        self._replaced: set[str | None] = set()
        self._asked: dict[str, Future[Any]] = {}
        self._ask_at = 0.0
        self._has_controller: bool | None = None

    def poll(self) -> None:
        """Brings `topics` and `missing` up to date, a few seconds late. It never waits."""
        for name in [name for name, answer in self._asked.items() if answer.done()]:
            self._take(name, self._asked.pop(name))
        if self._has_controller is False:
            self.answered_at = time.time()
        elif not self._asked and time.monotonic() >= self._ask_at:
            self._ask()

    def refresh(self) -> bool:
        """Waits for an answer. Returns whether every topic is known to exist."""
        if not self._has_controller:
            try:
                metadata = self._client.list_topics(timeout=TIMEOUT_S)
            except KafkaException:
                return False
            self._has_controller = not (metadata.cluster_id or "").startswith("mockCluster")
            if not self._has_controller:
                # Only a controller tells a topic's id. The demo's embedded broker has none, and never changes.
                found = {name: metadata.topics[name] for name in self._names if name in metadata.topics}
                self.topics = {name: TopicState(None, len(each.partitions)) for name, each in found.items()}
                return len(found) == len(self._names)
        self._ask()
        asked, self._asked = self._asked, {}
        answered = [self._take(name, answer) for name, answer in asked.items()]
        return all(answered)

    def differs_from(self, topics: Mapping[str, TopicState]) -> bool:
        return bool(self.missing) or self.topics != topics

    def _ask(self) -> None:
        self._ask_at = time.monotonic() + ASK_EVERY_S
        self._asked = self._client.describe_topics(TopicCollection(self._names), request_timeout=TIMEOUT_S)

    def _take(self, name: str, answer: Future[Any]) -> bool:
        try:
            description = answer.result()
        except KafkaException as failure:
            self.missing |= {name} if failure.args[0].code() in _ABSENT else set()
            return False
        self.answered_at = time.time()
        uuid, before = description.topic_id, self.topics.get(name)
        topic_id = str(uuid) if uuid.get_most_significant_bits() or uuid.get_least_significant_bits() else None
        # A broker that has been away may still tell of what was before.
        if before and before.id == topic_id:
            self.topics[name] = TopicState(topic_id, max(len(description.partitions), before.partitions))
        elif topic_id not in self._replaced:
            self._replaced |= {before.id} if before else set()
            self.topics[name] = TopicState(topic_id, len(description.partitions))
        self.missing.discard(name)
        return True
