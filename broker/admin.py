"""Looks at topics, and creates them with as much of their settings as the Kafka at hand allows."""

import logging
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from confluent_kafka import KafkaError, KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, ClusterMetadata, OffsetSpec
from confluent_kafka.cimpl import NewTopic

from gpuvigil.broker.connection import Connection
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.broker.topics import DEFAULT_PARTITIONS, Topics
from gpuvigil.schemas.errors import GpuvigilError

log = logging.getLogger(__name__)

_BROKERS_CHOICE = -1
_NOT_ALLOWED = (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG, KafkaError.INVALID_REPLICATION_FACTOR)
# What follows if a setting is left out. No topic is made without one that is not listed, which is compaction.
_WITHOUT = {
    "retention.ms": "records are kept for as long as the service chooses",
    "retention.bytes": "the topic has no cap on its size",
    "message.timestamp.type": "a wrong clock on a node is not corrected",
    "segment.ms": "workers may start more slowly",
    "min.cleanable.dirty.ratio": "workers may start more slowly",
}


class TopicAdmin:
    def __init__(self, settings: KafkaSettings, topics: Topics | None = None) -> None:
        self._timeout_s = settings.connect_timeout_s
        self._topics = topics or Topics(settings.topic_prefix)
        connection = Connection(settings)
        self._client = AdminClient(connection.config())
        self._metadata: ClusterMetadata = connection.establish(self._client)

    def partitions(self, topic: str) -> int:
        """Zero if the topic is missing."""
        known = self._metadata.topics.get(topic)
        return len(known.partitions) if known else 0

    def end_offsets(self, partitions: Iterable[tuple[str, int]], timeout_s: float) -> dict[tuple[str, int], int] | None:
        """None if Kafka does not answer for all of them."""
        wanted = {TopicPartition(*partition): OffsetSpec.latest() for partition in partitions}  # type: ignore[no-untyped-call]
        answers = self._client.list_offsets(wanted, request_timeout=timeout_s)
        with suppress(KafkaException):
            ends = {(each.topic, each.partition): answer.result().offset for each, answer in answers.items()}
            # A broker that does not answer in time gives a negative one.
            if min(ends.values()) >= 0:
                return ends
        # The client would go on asking a partition's former leader.
        with suppress(KafkaException):
            self._client.list_topics(timeout=timeout_s)
        return None

    def create_missing(
        self, names: Sequence[str], partitions: int = DEFAULT_PARTITIONS, replicas: int | None = None
    ) -> list[str]:
        """Returns the topics that were missing. Those that exist already decide the partition count."""
        missing = [name for name in names if not self.partitions(name)]
        if not missing:
            return []
        partitions = next(filter(None, map(self.partitions, self._topics.of_stages)), partitions)
        usual = min(3, len(self._metadata.brokers))
        factors = [*dict.fromkeys([replicas or usual, usual, _BROKERS_CHOICE])]
        configs = self._topics.configs()
        refusals = self._create([NewTopic(name, partitions, factors[0], config=configs[name]) for name in missing])
        for name, refusal in refusals.items():
            allowed = refusal.code() in _NOT_ALLOWED and self._allowed(name, partitions, factors, configs[name])
            if not allowed or self._create([allowed]):
                settings = " ".join(f"{key}={value}" for key, value in configs[name].items())
                raise GpuvigilError(
                    f"Cannot create topic {name}: {refusal.str().rstrip('.')}. Ask whoever runs Kafka for it, with "
                    f"{partitions} partitions and {settings}. `gpuvigil topics --print` lists all that is needed."
                )
        self._await_metadata(missing)
        return missing

    def require(self, names: Sequence[str]) -> None:
        if missing := [name for name in names if not self.partitions(name)]:
            raise GpuvigilError(
                f"Topics missing, or hidden from this user: {', '.join(missing)}. Create them with "
                "`gpuvigil topics`, or give the output of `gpuvigil topics --print` to whoever runs Kafka."
            )

    def _create(self, topics: list[NewTopic], *, validate_only: bool = False) -> dict[str, KafkaError]:
        """Returns the refusals."""
        outcomes = self._client.create_topics(topics, request_timeout=self._timeout_s, validate_only=validate_only)
        errors = {name: failure.args[0] for name, outcome in outcomes.items() if (failure := outcome.exception())}
        return {name: error for name, error in errors.items() if error.code() != KafkaError.TOPIC_ALREADY_EXISTS}

    def _allowed(self, name: str, partitions: int, factors: list[int], wanted: Mapping[str, str]) -> NewTopic | None:
        """Asks about one setting at a time, since each service words its refusals differently."""

        def refusal(factor: int, config: dict[str, str]) -> KafkaError | None:
            return self._create([NewTopic(name, partitions, factor, config=config)], validate_only=True).get(name)

        config = {key: value for key, value in wanted.items() if key not in _WITHOUT}
        if (factor := next((factor for factor in factors if not refusal(factor, config)), None)) is None:
            return None
        lacks = [f"{factors[0]} replicas, so it has {factor if factor > 0 else 'the default'}"] * (factor != factors[0])
        for key in (each for each in wanted if each in _WITHOUT):
            if refusal(factor, config | {key: wanted[key]}):
                lacks.append(f"{key}={wanted[key]}, so {_WITHOUT[key]}")
            else:
                config[key] = wanted[key]
        # Not a warning, of which only a few a minute are logged.
        log.info("For %s, Kafka refuses %s.", name, "; and ".join(lacks))
        return NewTopic(name, partitions, factor, config=config)

    def _await_metadata(self, names: Sequence[str]) -> None:
        deadline = time.monotonic() + self._timeout_s
        while not all(map(self.partitions, names)) and time.monotonic() < deadline:
            time.sleep(0.1)
            self._metadata = self._client.list_topics(timeout=self._timeout_s)
