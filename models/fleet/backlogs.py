"""The nodes whose records arrive late and are catching up, as from a spool. Their faults may be long over."""

from typing import NamedTuple

from gpuvigil.models.core.stored import state, stored

LATE_WINDOWS = 10
# A backlog's last summaries wait for their window, so it has been judged this many windows after its last report.
JUDGED_AFTER_WINDOWS = 2


class Delay(NamedTuple):
    windows: int
    changed_in: int  # the live window


@state
class Backlogs:
    """A delay that stays the same is that of a wrong clock, and is no backlog."""

    delays: dict[str, Delay] = stored("delays", factory=dict)

    def note(self, node: str, reported: int, window: int) -> None:
        """Takes the window of a report's own time, and that in which it arrived."""
        delay, before = window - reported, self.delays.get(node)
        # Rounding to windows moves a steady delay by one.
        has_changed = abs(delay - before.windows) > 1 if before else delay > LATE_WINDOWS
        if has_changed:
            self.delays[node] = Delay(delay, window)

    def is_catching_up(self, node: str, window: int) -> bool:
        return node in self.delays and window - self.delays[node].changed_in < JUDGED_AFTER_WINDOWS

    def drop_judged(self, window: int) -> None:
        self.delays = {
            node: delay
            for node, delay in self.delays.items()
            if delay.windows > LATE_WINDOWS or self.is_catching_up(node, window)
        }
