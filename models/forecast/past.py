"""The faults that the failure predictor remembers. The hard ones are both its labels and one of its inputs."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuvigil.models.core.arrays import Floats
from gpuvigil.models.core.stored import state, stored
from gpuvigil.schemas.units import DAY_S, HOUR_S

# One fault shows in several ways, and comes and goes with the load until it is repaired.
SAME_FAULT_S = 6 * HOUR_S
REMEMBERED_S, REMEMBERED_FAULTS = 365 * DAY_S, 16
LESSER_REMEMBERED_S = 7 * DAY_S

Rows = NDArray[np.intp]


@state
class HardFault:
    start: float = stored("start")
    end: float = stored("end")  # when it last held
    resumed: float = stored("resumed")  # when it last began, if it comes and goes
    kinds: list[str] = stored("kinds", factory=list)
    node: str = stored("node", default="")
    warned: bool | None = stored("warned", default=None)  # None if its GPU had no forecast


class FaultTable(NamedTuple):
    """Hard faults as columns. `rows` says whose each one is."""

    rows: Rows
    start: Floats
    end: Floats
    resumed: Floats

    @classmethod
    def of(cls, faults: Iterable[tuple[int, HardFault]]) -> "FaultTable":
        table = np.array(
            [(row, hard_fault.start, hard_fault.end, hard_fault.resumed) for row, hard_fault in faults]
        ).reshape(-1, 4)
        return cls(table[:, 0].astype(np.intp), *table.T[1:])

    def begun_in(self, after: float, until: float) -> Rows:
        onsets = np.stack([self.start, self.resumed])
        return np.unique(self.rows[((onsets > after) & (onsets <= until)).any(0)])


@state
class Past:
    """Past faults, by GPU key."""

    hard: dict[str, list[HardFault]] = stored("hard", factory=dict)
    holding: list[str] = stored("holding", factory=list)  # the GPUs that have a hard fault now
    lesser: dict[str, dict[str, float]] = stored("lesser", factory=dict)  # by kind, when each last held

    def hold(self, now: float, kinds: Mapping[str, list[str]]) -> dict[str, HardFault]:
        """Takes the kinds of all hard faults that hold now, by GPU. Returns the faults that are new."""
        new, held_before = {}, set(self.holding)
        for key, own in kinds.items():
            faults = self.hard.setdefault(key, [])
            if not faults or (key not in held_before and now - faults[-1].end > SAME_FAULT_S):
                new[key] = HardFault(now, now, now)
                faults[:] = [*faults, new[key]][-REMEMBERED_FAULTS:]
            fault = faults[-1]
            fault.end, fault.kinds = now, sorted({*fault.kinds, *own})
            if key not in held_before:
                fault.resumed = now
        self.holding = sorted(kinds)
        return new

    def add_logged(self, key: str, logged: Iterable[HardFault]) -> None:
        """Adds a repair log's faults, except those already known from telemetry or another log."""
        faults = self.hard.setdefault(key, [])
        for fault in logged:
            if all(
                not hard_fault.start - SAME_FAULT_S <= fault.start <= hard_fault.end + SAME_FAULT_S
                for hard_fault in faults
            ):
                faults.append(fault)
        faults[:] = sorted(faults, key=lambda hard_fault: hard_fault.start)[-REMEMBERED_FAULTS:]

    def retract(self, key: str, kind: str, start: float, end: float) -> None:
        """Removes a fault that was a false alarm, unless it also showed as another kind."""
        if self.lesser.get(key, {}).get(kind, -np.inf) >= start:
            del self.lesser[key][kind]
        for fault in list(self.hard.get(key, ())):
            if kind in fault.kinds and fault.start <= end and fault.end >= start:
                fault.kinds.remove(kind)
                if not fault.kinds:
                    self.hard[key].remove(fault)
                    self.holding = [each for each in self.holding if each != key]

    def is_sound(self, key: str, now: float) -> bool:
        """Whether a hard fault that began now would be a new one."""
        return not self.hard.get(key) or now - self.hard[key][-1].end > SAME_FAULT_S

    def table(self, rows: Mapping[str, int]) -> FaultTable:
        return FaultTable.of(
            (rows[key], hard_fault) for key, own in self.hard.items() if key in rows for hard_fault in own
        )

    def drop_expired(self, now: float) -> None:
        self.hard = {key: own for key, own in self.hard.items() if own and now - own[-1].end < REMEMBERED_S}
        self.lesser = {
            key: own for key, own in self.lesser.items() if own and now - max(own.values()) < LESSER_REMEMBERED_S
        }
