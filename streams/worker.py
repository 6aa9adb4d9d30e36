"""The worker: both stages, for the partitions that Faust assigns to it.

For each partition the order is fixed: output is delivered, then state is checkpointed with its offset,
then that offset is committed. Any failure ends the process. A restart resumes from the checkpoint, and
so can only repeat output.
"""

import asyncio
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import UTC, datetime
from itertools import chain
from typing import Any, NamedTuple

from faust.types import TP, StreamT
from prometheus_client import CollectorRegistry

from gpuvigil.broker.admin import TopicAdmin
from gpuvigil.broker.publisher import Publisher, TopicGoneError
from gpuvigil.broker.settings import KafkaSettings
from gpuvigil.broker.topics import Topics
from gpuvigil.broker.watch import TopicWatch
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.schemas.telemetry import Tick
from gpuvigil.streams.checkpoint_log import CheckpointLog
from gpuvigil.streams.checkpoints import Checkpoint, Logs, checkpoint_records
from gpuvigil.streams.faust_app import build_app
from gpuvigil.streams.layout import LAYOUT_KEY, Layout, layout_of
from gpuvigil.streams.metrics import WorkerMetrics
from gpuvigil.streams.optional_topics import OptionalTopic
from gpuvigil.streams.partition import Partition, restore
from gpuvigil.streams.published import published_alerts
from gpuvigil.streams.stages import Incoming, Outgoing, Place, SummariesToAlerts, TelemetryToSummaries, process_together
from gpuvigil.streams.watchdog import Watchdog

log = logging.getLogger(__name__)

TICK_S = 2.0
SHUTDOWN_S = 10.0
# Kafka counts as down when it has taken nothing, or given nothing, for this long.
STALLED_S = 8.0
# A busy stage works for this long at a time, and then lets fetched records go first.
SLICE_S, PAUSE_S = 0.04, 0.004

_Unread = tuple[Partition, Sequence[Incoming]]


class WorkerOptions(NamedTuple):
    prepare_topics: Callable[[list[str]], object]  # creates or checks them
    detectors: Callable[[], Registry]  # gives another when the config has changed
    max_nodes_per_partition: int
    session_timeout_s: float
    checkpoint_interval_s: float | None  # None: never
    publish_features: bool = False
    stuck_after_s: float | None = None
    registry: CollectorRegistry | None = None
    on_progress: Callable[[], None] = lambda: None


class Worker:
    """It lasts for as long as the topics stay as `watch` has them now."""

    def __init__(
        self,
        settings: KafkaSettings,
        options: WorkerOptions,
        watch: TopicWatch,
        metrics: WorkerMetrics,
        watchdog: Watchdog | None,
        features: OptionalTopic,
        datadir: str,
    ) -> None:
        self._settings, self._options, self._watchdog = settings, options, watchdog
        self._watch, self._found = watch, dict(watch.topics)
        self._topics = topics = Topics(settings.topic_prefix)
        self._publisher = Publisher(settings)
        self._features = features
        self._checkpoints = CheckpointLog(settings)
        self._admin = TopicAdmin(settings)
        self._owned: dict[TP, Partition] = {}
        self._kept: dict[TP, Partition] = {}  # the state that was owned before the current rebalance
        self._is_assigned = False
        self._lock = asyncio.Lock()  # held while state is ahead of its offset, or is being saved
        self._has_work = asyncio.Event()  # set when a stage may be busy
        self._metrics, metrics.owned = metrics, lambda: self._owned.values()
        self._partitions = self._found[topics.telemetry].partitions
        self._layout = Layout(partitions=1, alert_partitions=1)  # it is read with the checkpoints
        self._deliveries: dict[object, float] = {}  # when each that is under way began
        self._has_ended = threading.Event()
        self._failure: BaseException | None = None

        self._app = app = build_app(settings, self._partitions, datadir, options.session_timeout_s)
        inputs = app.topic(topics.telemetry, topics.summaries, acks=False, key_serializer="raw", value_serializer="raw")
        app.agent(inputs, name="stages")(self._consume)
        app.on_rebalance_complete.connect(self._recover)
        app.on_partitions_revoked.connect(self._on_revoked)

    async def run(self, stop: threading.Event) -> None:
        self._app.finalize()
        tasks = [asyncio.create_task(each) for each in (self._app.start(), self._work(), self._tick(), self._monitor())]
        if interval_s := self._options.checkpoint_interval_s:
            tasks.append(asyncio.create_task(self._save_regularly(interval_s)))
        try:
            while not (stop.is_set() or self._have_topics_changed()):
                await asyncio.sleep(0.1)
                for task in tasks:
                    if task.done():
                        task.result()
                if failure := self._failure or self._app.failure:
                    raise failure
            if interval_s:
                await self._save_on_shutdown()
            if self._failure:
                raise self._failure
        except TopicGoneError:
            pass
        finally:
            self._owned = {}
            self._has_ended.set()
            for task in tasks:
                task.cancel()
            self._publisher.abandon()
            await asyncio.wait([asyncio.create_task(self._app.stop())], timeout=SHUTDOWN_S)

    def _have_topics_changed(self) -> bool:
        self._watch.poll()
        return self._watch.differs_from(self._found)

    async def _consume(self, stream: StreamT[Any]) -> None:
        async for event in stream.events():
            message: Any = event.message
            async with self._changing_state():
                await self._advance(await self._unread(message.value.records, message.generation_id))

    @asynccontextmanager
    async def _changing_state(self) -> AsyncIterator[None]:
        async with self._lock:
            try:
                yield
            except Exception as error:
                # State may be ahead of its output now, and must never be saved.
                self._owned, self._kept, self._failure = {}, {}, error

    async def _work(self) -> None:
        while await self._has_work.wait():
            self._has_work.clear()
            while busy := [partition for partition in self._owned.values() if partition.stage.is_busy]:
                for partition in busy:
                    async with self._changing_state():
                        await self._proceed(partition, SLICE_S)
                await asyncio.sleep(PAUSE_S)

    async def _proceed(self, partition: Partition, seconds: float = math.inf) -> None:
        ends_at, outgoing = time.monotonic() + seconds, []
        while partition.stage.is_busy and time.monotonic() < ends_at:
            outgoing += partition.stage.proceed()
        await self._write(outgoing)

    async def _unread(self, fetched: Mapping[TP, Sequence[Incoming]], generation: int) -> list[_Unread]:
        unread: list[_Unread] = []
        for tp, records in fetched.items():
            partition = self._owned.get(tp)
            if partition and partition.generation == generation:
                new = [record for record in records if record.offset >= partition.next_offset]
                if new and await self._continues_at(new[0].offset, tp, partition):
                    unread.append((partition, new))
        return unread

    async def _advance(self, unread: Sequence[_Unread]) -> None:
        detectors = self._options.detectors()
        for partition, _ in unread:
            if partition.stage.place.detectors is not detectors:
                await self._proceed(partition)
                partition.configure(detectors)
        outgoing = process_together({partition.stage: records for partition, records in unread})
        await self._write([*chain.from_iterable(outgoing.values())])
        self._has_work.set()
        for partition, records in unread:
            partition.next_offset, partition.appended_at = records[-1].offset + 1, records[-1].timestamp / 1000
            partition.read_at = time.monotonic()
            self._metrics.count_read(partition, len(records))
            self._options.on_progress()

    async def _write(self, outgoing: Sequence[Outgoing]) -> None:
        features = self._features
        await self._deliver(record for record in outgoing if record.topic != features.name)
        if rows := [record for record in outgoing if record.topic == features.name]:
            await asyncio.to_thread(features.deliver, rows)
        self._metrics.count_written(outgoing)

    async def _continues_at(self, offset: int, tp: TP, partition: Partition) -> bool:
        """Checks for a gap in the offsets.

        It is skipped only if Kafka has deleted its records, and is otherwise fetched again.
        """
        expected = partition.next_offset
        if offset in (expected, partition.gap_at):
            partition.gap_at = None
            return True
        if (await self._app.consumer.earliest_offsets(tp))[tp] > expected:
            log.warning("%d records of %s were deleted unread. Raise its retention.", offset - expected, tp.topic)
            self._metrics.expired += offset - expected
            return True
        if partition.gap_at is None and self._owned.get(tp) is partition:
            partition.gap_at = offset
            await self._app.consumer.seek(tp, expected)
        return False

    async def _deliver(self, outgoing: Iterable[Outgoing]) -> None:
        outstanding, delivery = 0, object()
        self._deliveries[delivery] = time.monotonic()
        for record in outgoing:
            outstanding += 1
            while not self._publisher.offer(*record):
                await asyncio.sleep(0.05)
        while outstanding:
            outstanding = await asyncio.to_thread(self._publisher.flush, 0.5)
        del self._deliveries[delivery]

    async def _save(self, tp: TP, partition: Partition) -> None:
        offset = partition.next_offset
        if offset == partition.saved_offset or self._owned.get(tp) is not partition:
            return
        await self._proceed(partition)
        checkpoint = Checkpoint(offset, partition.stage.snapshot(), 1 - partition.slot, partition.logs)
        records, place = checkpoint_records(partition.name, checkpoint), tp.partition % self._layout.partitions
        await self._deliver(Outgoing(self._topics.checkpoints, value, key, place) for key, value in records)
        partition.slot, partition.saved_offset, partition.is_reconfigured = checkpoint.slot, offset, False
        partition.saved_at, partition.saved_bytes = time.time(), len(checkpoint.snapshot)
        # The checkpoint decides where to resume, so it does no harm if a rebalance makes this commit fail.
        if self._owned.get(tp) is partition:
            await self._app.commit_offsets({tp: offset})

    async def _save_all(self, interval_s: float | None = None) -> None:
        for tp, partition in list(self._owned.items()):
            async with self._changing_state():
                if not interval_s or partition.is_due(interval_s):
                    await self._save(tp, partition)

    async def _save_regularly(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(min(interval_s / 10, 1))
            await self._save_all(interval_s)

    async def _save_on_shutdown(self) -> None:
        """Saves a last checkpoint, so that the next owner need not reprocess the last minute."""
        try:
            await asyncio.wait_for(self._save_all(), SHUTDOWN_S)
        except TimeoutError:
            log.warning("Kafka took no last checkpoint. The next worker will resume from the one before.")

    async def _on_revoked(self, *_: object, **__: object) -> None:
        """Every rebalance revokes all partitions. Most are assigned again, so their state is kept."""
        self._owned, self._kept, self._is_assigned = {}, self._kept | self._owned, False

    async def _recover(self, *_: object, **__: object) -> None:
        try:
            await self._restore_assignment()
        except Exception as error:
            self._failure = error

    async def _restore_assignment(self) -> None:
        app, topics = self._app, self._topics
        generation = app.consumer_generation_id
        inputs = sorted(app.consumer.assignment())
        await self._read_checkpoints({tp.partition for tp in inputs})
        # With no committed offset Faust cannot seek back, and loses what it fetched during the rebalance.
        # So the first offset is committed explicitly for a partition with no checkpoint.
        starts = await app.consumer.earliest_offsets(*inputs) if inputs else {}
        owned = {tp: await self._restore(tp, starts[tp]) for tp in inputs}
        resume_at = {tp: partition.saved_offset for tp, partition in owned.items()}
        if resume_at:
            for tp, end in (await app.consumer.highwaters(*resume_at)).items():
                if owned[tp].next_offset > end:
                    raise GpuvigilError(
                        f"{tp.topic} ends before its checkpoint, so Kafka has lost records that it had acknowledged. "
                        f"To start afresh, delete {topics.summaries}, {topics.checkpoints} "
                        f"and the group {topics.worker_group}."
                    )
            # Faust seeks to the committed offsets next.
            if not await app.commit_offsets(resume_at):
                return
        await self._make_up_for_losses(owned.values())
        if app.consumer_generation_id == generation and not self._failure:
            for partition in owned.values():
                partition.generation, partition.gap_at, partition.read_at = generation, None, time.monotonic()
            self._owned, self._kept, self._is_assigned = owned, {}, True
            self._has_work.set()
            count = sum(tp.topic == topics.telemetry for tp in owned)
            log.info("Processing %d of %d partitions of %s.", count, self._partitions, topics.telemetry)

    async def _read_checkpoints(self, partitions: set[int]) -> None:
        """Partition 0 has the layout, which says where the others are."""
        checkpoints, wanted = self._checkpoints, None
        while wanted != (needed := {0, *(partition % self._layout.partitions for partition in partitions)}):
            checkpoints.assign(wanted := needed)
            while not await asyncio.to_thread(checkpoints.catch_up):
                pass
            self._layout = layout_of(checkpoints.records(0), self._topics, self._found)
        if LAYOUT_KEY.encode() not in checkpoints.records(0):
            value = self._layout.model_dump_json().encode()
            await self._deliver([Outgoing(self._topics.checkpoints, value, LAYOUT_KEY, 0)])

    async def _make_up_for_losses(self, partitions: Iterable[Partition]) -> None:
        """This comes before their next checkpoints, so it is done again if the worker dies first."""
        place = self._place(0)
        stages = [
            (partition, partition.stage) for partition in partitions if isinstance(partition.stage, SummariesToAlerts)
        ]
        if lost := {partition.number for partition, _ in stages if partition.has_lost_input}:
            published = await asyncio.to_thread(published_alerts, self._settings, self._has_ended)
            records = (place.summary(each.encode(), each.cluster) for each in published)
            await self._deliver(outgoing for outgoing in records if outgoing.partition in lost)
        for partition, stage in stages:
            if partition.has_lost_output:
                await self._deliver(map(place.alert, stage.engine.known_alerts()))
            partition.has_lost_input = partition.has_lost_output = False

    def _place(self, partition: int) -> Place:
        options, telemetry_id = self._options, self._found[self._topics.telemetry].id
        where = self._topics, partition, self._partitions, options.detectors(), options.max_nodes_per_partition
        return Place(*where, self._layout, telemetry_id, options.publish_features)

    async def _restore(self, tp: TP, first_offset: int) -> Partition:
        logs = Logs(input=self._found[tp.topic].id, alerts=self._found[self._topics.alerts].id)
        records = self._checkpoints.records(tp.partition % self._layout.partitions)
        stage = TelemetryToSummaries if tp.topic == self._topics.telemetry else SummariesToAlerts
        async with self._lock:
            return restore(stage, self._place(tp.partition), records, first_offset, logs, self._kept.get(tp))

    async def _tick(self) -> None:
        """Each tick is delivered before the next is made, so that ticks do not pile up during an outage."""
        topic = self._topics.telemetry
        while True:
            await asyncio.sleep(TICK_S)
            tick = Tick(time=datetime.now(UTC), partitions=self._partitions).encode()
            await self._deliver([Outgoing(topic, tick, None, tp.partition) for tp in self._owned if tp.topic == topic])
            if self._app.unassigned and not self._app.rebalancing:
                self._options.on_progress()

    async def _monitor(self) -> None:
        watchdog, any_partition = self._watchdog, (self._topics.telemetry, 0)
        while True:
            if watchdog:
                watchdog.feed()
            await asyncio.sleep(TICK_S)
            owned = self._owned
            ends = await asyncio.to_thread(self._admin.end_offsets, [*owned] or [any_partition], TICK_S)
            if ends:
                for tp, partition in owned.items():
                    partition.end_offset = ends[tp]
            self._metrics.is_kafka_up = ends is not None and not self._is_stalled()
            if watchdog:
                watchdog.check(owned.values(), is_rebalancing=not self._is_assigned, kafka_answers=ends is not None)

    def _is_stalled(self) -> bool:
        """One broker may hang while the others answer. Ticks keep every telemetry partition moving otherwise."""
        reads = (partition.read_at for tp, partition in self._owned.items() if tp.topic == self._topics.telemetry)
        return time.monotonic() - min([*self._deliveries.values(), *reads], default=time.monotonic()) > STALLED_S
