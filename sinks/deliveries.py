"""What a receiver has been sent. It has its own topic, so that it outlives the alerts topic and a changed config."""

import logging
import time
from collections.abc import Iterable, Mapping
from contextlib import closing

from gpuvigil.broker.publisher import Publisher
from gpuvigil.broker.reader import TopicReader, decoded
from gpuvigil.broker.topics import Topics
from gpuvigil.schemas.alerts import UNREPAIRED, Alert
from gpuvigil.schemas.base import Record
from gpuvigil.schemas.deliveries import DELIVERY_ENTRY, Delivery, Progress
from gpuvigil.schemas.errors import GpuvigilError, UnreachableError
from gpuvigil.schemas.units import DAY_S
from gpuvigil.sinks.context import NotifyContext
from gpuvigil.sinks.receivers.base import Receiver

log = logging.getLogger(__name__)

# A receiver that has been unused for longer starts afresh. Until then, an ended alert is kept so as not to repeat it.
REMEMBERED_S = 7 * DAY_S


def warn_of_no_log(error: GpuvigilError) -> None:
    log.warning(
        "%s Until then alerts are delivered, but some can be lost when conditions change or the topic is made anew.",
        error,
    )


class DeliveryLog:
    """Keys are `<receiver>/<destination>/<alert id>` and `<receiver>/progress/<work id>`."""

    def __init__(self, receiver: Receiver, context: NotifyContext, *, keeps_log: bool) -> None:
        self._receiver, self._stop = receiver, context.stop
        self._topic = Topics(context.kafka.topic_prefix).deliveries
        self._publisher: Publisher | None = None
        self.sent: dict[str, Delivery] = {}
        self.progress: Progress | None = None
        self._began_at = time.time()
        try:
            if keeps_log:
                self._load(context)
                # Not the shared one, so that a refusal here stops no action.
                self._publisher = Publisher(context.kafka)
        except UnreachableError:
            raise
        except GpuvigilError as error:
            warn_of_no_log(error)

    def note_sent(self, alerts: Iterable[Alert]) -> None:
        deliveries = {alert.id: Delivery(sent_at=time.time(), alert=alert) for alert in alerts}
        self.sent |= deliveries
        self._write({f"{self._receiver.destination}/{alert_id}": delivery for alert_id, delivery in deliveries.items()})

    def forget(self, alert_ids: list[str]) -> None:
        for alert_id in alert_ids:
            del self.sent[alert_id]
        self._write(dict.fromkeys(f"{self._receiver.destination}/{alert_id}" for alert_id in alert_ids))

    def forget_ended(self) -> None:
        ended = (
            delivery
            for delivery in self.sent.values()
            if delivery.alert.resolution and UNREPAIRED not in delivery.alert.evidence
        )
        self.forget([delivery.alert.id for delivery in ended if time.time() - delivery.sent_at > REMEMBERED_S])

    def note_progress(self, topic_id: str | None, offsets: dict[int, int], read_all_at: float) -> None:
        receiver = self._receiver
        self.progress = Progress(
            work_id=receiver.work_id,
            destination=receiver.destination,
            began_at=self._began_at,
            time=read_all_at,
            topic_id=topic_id,
            offsets=offsets,
        )
        self._write({f"progress/{receiver.work_id}": self.progress})

    def _load(self, context: NotifyContext) -> None:
        receiver = self._receiver
        prefixes = tuple(f"{receiver.name}/{part}/".encode() for part in (receiver.destination, "progress"))
        with closing(TopicReader(context.kafka, self._topic, self._stop)) as reader:
            latest = {record.key: record for record in reader.to_the_end() if (record.key or b"").startswith(prefixes)}
        entries = [entry for _, entry in decoded((e for e in latest.values() if e.value), DELIVERY_ENTRY.validate_json)]
        self.sent = {delivery.alert.id: delivery for delivery in entries if isinstance(delivery, Delivery)}
        self.progress = _to_go_on_from(
            [progress for progress in entries if isinstance(progress, Progress)], receiver.work_id
        )
        if self.progress and self.progress.work_id == receiver.work_id:
            self._began_at = self.progress.began_at

    def _write(self, records: Mapping[str, Record | None]) -> None:
        if not self._publisher:
            return
        try:
            for key, record in records.items():
                self._publisher.send(self._topic, record.encode() if record else None, f"{self._receiver.name}/{key}")
            self._publisher.await_delivery(self._stop)
        except GpuvigilError as error:
            self._publisher = None
            warn_of_no_log(error)


def _to_go_on_from(known: list[Progress], work_id: str) -> Progress | None:
    """Of the progress under a receiver's name, its own, unless other settings have been used since it was written."""
    if own := next((progress for progress in known if progress.work_id == work_id), None):
        known = [
            own,
            *(
                progress
                for progress in known
                if progress.destination == own.destination and progress.began_at > own.time
            ),
        ]
    return max(known, key=lambda progress: progress.time, default=None)
