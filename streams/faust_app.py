"""Faust, set up so that it commits nothing by itself. Every use of its private API is in this file."""

import asyncio
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, cast

import faust
from aiokafka.abc import AbstractTokenProvider
from faust.auth import OAuthCredentials
from faust.transport.drivers import aiokafka as driver
from faust.types import TP
from mode import CrashingSupervisor

from gpuvigil.broker.settings import REQUEST_TIMEOUT_S, KafkaSettings, sasl_password, ssl_context
from gpuvigil.broker.tokens import tokens_for
from gpuvigil.broker.topics import Topics
from gpuvigil.streams.stages import Incoming

FETCH_WAIT_MS = 100
METADATA_AGE_MS = 10_000
# A fetch that brings this much, decompressed, was probably cut off at its limit.
BEHIND_BYTES, TURNS_AHEAD = 1 << 20, 16

# A Faust service logs under the module of its class. This keeps our subclasses' messages in Faust's log.
_FAUST_LOG = logging.getLogger("faust")


class Bundle(bytes):
    """All the records of one fetch, passed as one record's value. Faust spends 200 µs on each record."""

    records: Mapping[TP, Sequence[Incoming]]


class _ShortWaitThread(driver.AIOKafkaConsumerThread):
    logger = _FAUST_LOG

    def _create_worker_consumer(self, transport: Any) -> Any:
        consumer = super()._create_worker_consumer(transport)
        # A fetch omits partitions that still have buffered records, so the default wait would delay those by 1.5 s.
        consumer._fetch_max_wait_ms = FETCH_WAIT_MS
        return consumer

    def set_shutdown(self) -> None:
        # While a broker hangs, this thread can outlive the event loop that it would tell.
        with suppress(RuntimeError):
            super().set_shutdown()


class _BundlingConsumer(driver.Consumer):
    """A partition of summaries that is behind is fetched alone for some turns.

    All telemetry partitions may feed that one, and with equal turns it would never catch up.
    """

    logger = _FAUST_LOG
    _behind, _turns = frozenset[TP](), 0

    def _new_consumer_thread(self) -> driver.AIOKafkaConsumerThread:
        return _ShortWaitThread(self, loop=self.loop, beacon=self.beacon)

    async def _getmany(self, active_partitions: set[TP] | None, timeout: float) -> Mapping[TP, list[Any]]:
        behind = (active_partitions or set()) & self._behind
        self._turns = self._turns + 1 if behind and self._turns < TURNS_AHEAD else 0
        if self._turns:
            active_partitions, timeout = behind, 2 * FETCH_WAIT_MS / 1000
        fetched = await super()._getmany(active_partitions, timeout)
        self._behind = frozenset(tp for tp, records in fetched.items() if self._is_behind(tp, records))
        # Faust would skip offsets that it has seen before, even after a seek. The worker tracks offsets itself.
        self._read_offset.update(dict.fromkeys(fetched))
        return _bundled({tp: records for tp, records in fetched.items() if records})

    def _is_behind(self, tp: TP, records: list[Any]) -> bool:
        is_of_summaries = tp.topic == cast(App, self.app).summaries_topic
        return is_of_summaries and sum(record.serialized_value_size for record in records) > BEHIND_BYTES

    def on_buffer_full(self, tp: TP) -> None:
        """Faust would pause only the partition that carries a bundle. A full queue holds back all of them alike."""


def _bundled(fetched: Mapping[TP, list[Any]]) -> Mapping[TP, list[Any]]:
    if not fetched:
        return {}
    bundle = Bundle(b"bundle")
    bundle.records = fetched
    carrier = next(iter(fetched))
    return {carrier: [replace(fetched[carrier][-1], value=bundle)]}


class App(faust.App):
    logger = _FAUST_LOG
    summaries_topic: str

    def _new_consumer(self) -> Any:
        transport = self.transport
        transport.Consumer = _BundlingConsumer  # type: ignore[misc]
        return super()._new_consumer()

    async def commit_offsets(self, offsets: Mapping[TP, int]) -> bool:
        """Returns False if the group has started a new generation. The rebalance that follows restores the offsets."""
        committed: bool = await self.consumer._commit(offsets)  # type: ignore[attr-defined]
        return committed

    @property
    def failure(self) -> BaseException | None:
        return self._crash_reason


class _TokenProvider(AbstractTokenProvider):  # type: ignore[misc]
    """aiokafka cannot renew a login. The broker closes a connection whose token has expired, and it reconnects."""

    def __init__(self, settings: KafkaSettings) -> None:
        self._settings = settings

    async def token(self) -> str:
        return (await asyncio.to_thread(tokens_for(self._settings).current)).value

    def extensions(self) -> dict[str, str]:
        return self._settings.oauth_extensions


def build_app(settings: KafkaSettings, partitions: int, datadir: str, session_timeout_s: float) -> App:
    credentials: Any = ssl_context(settings)
    if settings.sasl_mechanism == "OAUTHBEARER":
        credentials = OAuthCredentials(oauth_cb=_TokenProvider(settings), ssl_context=credentials)
    elif settings.sasl_mechanism:
        # With SASL credentials Faust ignores its own `ssl_context`, and would send them unencrypted.
        credentials = faust.SASLCredentials(
            username=settings.sasl_username,
            password=sasl_password(settings),
            mechanism=settings.sasl_mechanism,
            ssl_context=credentials,
        )
    timeout_s = max(REQUEST_TIMEOUT_S, session_timeout_s + 2)
    app = App(
        Topics(settings.topic_prefix).worker_group,
        broker=[f"kafka://{address}" for address in settings.brokers.split(",")],
        broker_credentials=credentials,
        broker_client_id="gpuvigil",
        broker_session_timeout=session_timeout_s,
        broker_request_timeout=timeout_s,
        broker_rebalance_timeout=timeout_s,
        producer_request_timeout=timeout_s,
        consumer_metadata_max_age_ms=METADATA_AGE_MS,
        broker_heartbeat_interval=min(3, session_timeout_s / 4),
        agent_supervisor=CrashingSupervisor,
        consumer_auto_offset_reset="earliest",
        # A bundle is up to 1 MiB for each partition, compressed.
        stream_buffer_maxsize=1,
        stream_recovery_delay=0,
        # There are no tables, but this selects the sticky assignor.
        table_standby_replicas=1,
        topic_partitions=partitions,
        topic_allow_declare=False,
        topic_disable_leader=True,
        datadir=datadir,
        web_enabled=False,
    )
    app.summaries_topic = Topics(settings.topic_prefix).summaries
    return app
