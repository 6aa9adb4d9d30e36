"""Runs `notify`: the copy that is the leader has a thread for each receiver, and one for actions."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial

from gpuvigil.broker.connection import StoppedError
from gpuvigil.broker.leadership import Leadership
from gpuvigil.broker.topics import Topics
from gpuvigil.sinks.context import NotifyContext
from gpuvigil.sinks.dispatcher import Dispatcher
from gpuvigil.sinks.heartbeats import forward_heartbeats
from gpuvigil.sinks.receivers.base import Receiver
from gpuvigil.sinks.receivers.webhook import DeadMan

log = logging.getLogger(__name__)

POLL_S = 0.2

Task = Callable[[NotifyContext], None]


def receiver_task(receiver: Receiver) -> Task:
    if isinstance(receiver, DeadMan):
        return partial(forward_heartbeats, receiver)
    return lambda context: Dispatcher(receiver, context).run()


def run_notify(
    current_tasks: Callable[[], Sequence[Task]],
    context: NotifyContext,
    session_timeout_s: float,
    on_progress: Callable[[], None],
) -> None:
    """Returns once `context.stop` is set. The tasks start again when the config gives others."""
    topics = Topics(context.kafka.topic_prefix)
    with closing(Leadership(context.kafka, topics.alerts, topics.notify_group, session_timeout_s)) as leadership:

        def is_leader() -> bool:
            on_progress()
            return leadership.check(POLL_S) and not context.stop.is_set() and tasks is current_tasks()

        while not context.stop.is_set():
            tasks = current_tasks()
            if is_leader():
                _run_as_leader(tasks, context._replace(stop=threading.Event()), is_leader)
                if not context.stop.is_set() and tasks is current_tasks():
                    log.info("Standing by, while another copy leads or Kafka is away.")


def _run_as_leader(tasks: Sequence[Task], context: NotifyContext, is_leader: Callable[[], bool]) -> None:
    log.info("Delivering %s.", Topics(context.kafka.topic_prefix).alerts)
    with ThreadPoolExecutor(len(tasks)) as threads:
        running = [threads.submit(task, context) for task in tasks]
        context.metrics.is_leader.set(1)
        try:
            while is_leader() and not any(each.done() for each in running):
                pass
        finally:
            context.stop.set()
            context.metrics.is_leader.set(0)
    for each in running:
        with suppress(StoppedError):
            each.result()
