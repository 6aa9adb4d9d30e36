"""Runs `notify`. Each piece of work has its own election, so only a copy that would do the same can stand in."""

import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from functools import partial

from gpuvigil.broker.connection import StoppedError
from gpuvigil.broker.leadership import Leadership
from gpuvigil.broker.topics import Topics
from gpuvigil.sinks.context import NotifyContext, Work
from gpuvigil.sinks.dispatcher import Dispatcher
from gpuvigil.sinks.heartbeats import HeartbeatForwarder
from gpuvigil.sinks.receivers.base import Receiver
from gpuvigil.sinks.receivers.webhook import DeadMan

log = logging.getLogger(__name__)

POLL_S = 0.2


def receiver_work(receiver: Receiver, *, keeps_log: bool) -> Work:
    if isinstance(receiver, DeadMan):
        return Work(receiver.name, receiver.work_id, partial(HeartbeatForwarder, receiver))
    return Work(receiver.name, receiver.work_id, partial(Dispatcher, receiver, keeps_log=keeps_log))


def run_notify(
    current_works: Callable[[], Sequence[Work]],
    context: NotifyContext,
    session_timeout_s: float,
    on_progress: Callable[[], None],
) -> None:
    """Returns once `context.stop` is set. All work starts again when the config gives other work."""
    leading: set[str] = set()
    context.metrics.is_leader.set_function(lambda: bool(leading))
    while not context.stop.is_set():
        works = current_works()
        context.metrics.standing_by.clear()
        candidates = [partial(_lead_when_elected, work, session_timeout_s, leading) for work in works]
        with _in_threads(candidates, context) as running:
            while not context.stop.wait(POLL_S) and works is current_works() and not any(map(Future.done, running)):
                on_progress()


def _lead_when_elected(work: Work, session_timeout_s: float, leading: set[str], context: NotifyContext) -> None:
    topics, stands_by = Topics(context.kafka.topic_prefix), False
    group = f"{topics.notify_group}.leader.{work.id}"
    with closing(Leadership(context.kafka, topics.alerts, group, session_timeout_s)) as leadership:
        while not context.stop.is_set():
            is_leader = leadership.check(POLL_S)
            if is_leader is False and not stands_by:
                log.info("Standing by for %s, which another copy does.", work.name)
            stands_by = is_leader is False
            context.metrics.standing_by.labels(work.name).set(stands_by)
            if is_leader:
                log.info("Delivering %s to %s.", topics.alerts, work.name)
                leading.add(work.id)
                with _in_threads([partial(_do, work)], context) as (running,):
                    while leadership.check(POLL_S) and not context.stop.is_set() and not running.done():
                        pass
                leading.discard(work.id)


def _do(work: Work, context: NotifyContext) -> None:
    with closing(work.start(context)) as task:
        while not context.stop.is_set():
            task.step()


@contextmanager
def _in_threads(
    jobs: Sequence[Callable[[NotifyContext], None]], context: NotifyContext
) -> Iterator[list[Future[None]]]:
    """At the end of the block, it stops them, waits for them, and raises what any of them has raised."""
    own = context._replace(stop=threading.Event())
    with ThreadPoolExecutor(len(jobs)) as threads:
        running = [threads.submit(job, own) for job in jobs]
        try:
            yield running
        finally:
            own.stop.set()
    for each in running:
        with suppress(StoppedError):
            each.result()
