"""`notify`: a thread for each receiver and one for actions, in whichever copy leads."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

from gpuvigil.broker.connection import StoppedError
from gpuvigil.broker.leadership import Leadership
from gpuvigil.broker.topics import Topics
from gpuvigil.sinks.courier import Courier
from gpuvigil.sinks.heartbeats import forward_heartbeats
from gpuvigil.sinks.receivers.base import Receiver
from gpuvigil.sinks.receivers.webhook import DeadMan
from gpuvigil.sinks.shared import Shared

log = logging.getLogger(__name__)

POLL_S = 0.2

Task = Callable[[Shared], None]


def serving(receiver: Receiver) -> Task:
    if isinstance(receiver, DeadMan):
        return partial(forward_heartbeats, receiver)
    return lambda shared: Courier(receiver, shared).run()


def run_notify(
    tasks: Sequence[Task], shared: Shared, session_timeout_s: float, on_progress: Callable[[], None]
) -> None:
    """Returns once `shared.stop` is set."""
    topics = Topics(shared.kafka.topic_prefix)
    with closing(Leadership(shared.kafka, topics.alerts, topics.notify_group, session_timeout_s)) as leadership:

        def leads() -> bool:
            on_progress()
            return leadership.check(POLL_S) and not shared.stop.is_set()

        while not shared.stop.is_set():
            if leads():
                _lead(tasks, shared._replace(stop=threading.Event()), leads)
                if not shared.stop.is_set():
                    log.info("Standing by, while another copy leads or Kafka is away.")


def _lead(tasks: Sequence[Task], term: Shared, leads: Callable[[], bool]) -> None:
    log.info("Delivering %s.", Topics(term.kafka.topic_prefix).alerts)
    with ThreadPoolExecutor(len(tasks)) as threads:
        running = [threads.submit(task, term) for task in tasks]
        term.metrics.leads.set(1)
        try:
            while leads() and not any(each.done() for each in running):
                pass
        finally:
            term.stop.set()
            term.metrics.leads.set(0)
    for each in running:
        with suppress(StoppedError):
            each.result()
