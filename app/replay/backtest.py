"""Replays the telemetry that Kafka still holds, with the current config."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path

from gpuvigil.broker.admin import TopicAdmin
from gpuvigil.broker.reader import Stored, TopicReader, decoded
from gpuvigil.config import Settings
from gpuvigil.display import progress_bar
from gpuvigil.models.node.stage import LATENESS_S, Logged
from gpuvigil.replay.local_run import LocalRun
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.decoder import TelemetryDecoder
from gpuvigil.schemas.errors import InputError
from gpuvigil.schemas.telemetry import Handover, Resolve, Telemetry, Tick
from gpuvigil.schemas.timeline import WINDOW_S

BATCH = 4096


def back_test(settings: Settings, start: float, end: float, *, as_json: bool, html: Path | None) -> None:
    topic = settings.topics.telemetry
    TopicAdmin(settings).require([topic])
    with closing(TopicReader(settings, topic, threading.Event())) as reader:
        firsts, ends = reader.offsets_at(start), reader.offsets_at(end)
        left = {partition for partition in firsts if firsts[partition] < ends[partition]}
        if not left:
            raise InputError(f"{topic} holds nothing from that time. Try an earlier --since.")
        run, latest = LocalRun(settings, ["records"], as_json=as_json, html=html, partitions=len(firsts)), start
        decoders = {partition: TelemetryDecoder(settings.metrics) for partition in firsts}
        reader.start(firsts)
        with progress_bar("Replaying", sum(ends.values()) - sum(firsts.values())) as advance:
            while left and not reader.has_caught_up:
                batches: dict[int, list[Stored]] = defaultdict(list)
                for stored in reader.read(limit=BATCH):
                    end_offset = ends.get(stored.partition, 0)
                    if stored.offset < end_offset:
                        batches[stored.partition].append(stored)
                    if stored.offset + 1 >= end_offset:
                        left.discard(stored.partition)
                for partition, batch in batches.items():
                    run.show(run.engine.process_log(partition, _logged(batch, decoders[partition], run)))
                    latest = max(latest, batch[-1].written_at)
                    advance(len(batch))
    # A final tick moves time past the last windows, so that they are evaluated.
    for partition, offset in ends.items():
        run.show(run.engine.process_log(partition, [Logged(offset, Tick(time=utc(latest + WINDOW_S + LATENESS_S)))]))
    run.finish()


def _logged(batch: Iterable[Stored], decoder: TelemetryDecoder, run: LocalRun) -> Iterator[Logged]:
    """Operators' commands are left out, as is state that workers passed on. Both are of another config."""
    for stored, entry in decoded(batch, decoder.decode):
        if isinstance(entry, Telemetry):
            run.note(entry)
        if not isinstance(entry, Resolve | Handover):
            yield Logged(stored.offset, entry, stored.written_at if stored.has_broker_time else None)
