"""Makes a stuck worker exit, so that its supervisor restarts it. Waiting for Kafka does not count as stuck."""

import faulthandler
import time
from collections.abc import Collection

from gpuvigil.schemas.errors import GpuvigilError
from gpuvigil.streams.partition import Partition

_REBALANCE = ("joining the group", 0)


class Watchdog:
    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._waiting_since: dict[tuple[str, int], float] = {}

    def feed(self) -> None:
        """Resets the timer. If it runs out, every thread's stack is printed and the process exits with 1.

        The timer runs no Python code, so it also ends a hang that holds the interpreter's lock.
        """
        faulthandler.dump_traceback_later(self._timeout_s, exit=True)

    def cancel(self) -> None:
        faulthandler.cancel_dump_traceback_later()

    def check(self, partitions: Collection[Partition], *, is_rebalancing: bool, kafka_answers: bool) -> None:
        now = time.monotonic()
        waits = (
            [_REBALANCE]
            if is_rebalancing
            else [(partition.name, partition.next_offset) for partition in partitions if partition.lag]
        )
        self._waiting_since = {wait: self._waiting_since.get(wait, now) for wait in waits if kafka_answers}
        for (what, _), since in self._waiting_since.items():
            if now - since > self._timeout_s:
                raise GpuvigilError(
                    f"The worker is stuck: {what} has made no progress for {now - since:.0f} s, though Kafka answers. "
                    "It resumes from its checkpoint when it is started again."
                )
