"""Each GPU's history of faults. The hard ones are the failure predictor's labels, and all are its inputs."""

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

Rows = NDArray[np.intp]


@state
class Fault:
    start: float = stored("start")
    end: float = stored("end")  # when it last held
    resumed: float = stored("resumed")  # when it last began, if it comes and goes
    kinds: list[str] = stored("kinds", factory=list)
    node: str = stored("node", default="")
    warned: bool | None = stored("warned", default=None)  # None if its GPU had no forecast
    # Such as "Xid 48". None for a fault of its whole node, or one that an operator does not hold against it.
    name: str | None = stored("name", default=None)


class FaultTable(NamedTuple):
    """Hard faults as columns. `rows` says whose each one is."""

    rows: Rows
    start: Floats
    end: Floats
    resumed: Floats

    @classmethod
    def of(cls, faults: Iterable[tuple[int, Fault]]) -> "FaultTable":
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

    hard: dict[str, list[Fault]] = stored("hard", factory=dict)
    holding: list[str] = stored("holding", factory=list)  # the GPUs that have a hard fault now
    lesser: dict[str, list[Fault]] = stored("lesser", factory=dict)  # each of one kind

    def hold(self, now: float, kinds: Mapping[str, list[str]]) -> dict[str, Fault]:
        """Takes the kinds of all hard faults that hold now, by GPU. Returns the faults that are new."""
        new, held_before = {}, set(self.holding)
        for key, own in kinds.items():
            faults = self.hard.setdefault(key, [])
            if not faults or (key not in held_before and now - faults[-1].end > SAME_FAULT_S):
                new[key] = Fault(now, now, now)
                faults[:] = [*faults, new[key]][-REMEMBERED_FAULTS:]
            fault = faults[-1]
            fault.end, fault.kinds = now, sorted({*fault.kinds, *own})
            if key not in held_before:
                fault.resumed = now
        self.holding = sorted(kinds)
        return new

    def hold_lesser(self, now: float, key: str, kind: str) -> Fault | None:
        """Takes a fault that holds now, and is not hard. Returns it if it is new."""
        faults = self.lesser.setdefault(key, [])
        if same := next((f for f in faults if kind in f.kinds and now - f.end <= SAME_FAULT_S), None):
            same.end = now
            return None
        faults[:] = sorted([*faults, Fault(now, now, now, [kind])], key=lambda fault: fault.end)[-REMEMBERED_FAULTS:]
        return faults[-1]

    def incidents(self, key: str) -> list[Fault]:
        """A GPU's own faults, oldest first, without those that only go along with another.

        A hot GPU that falls off the bus two days later has had two.
        """
        hard = [fault for fault in self.hard.get(key, ()) if fault.name]
        found: list[Fault] = []
        until = -np.inf
        for fault in sorted((*hard, *self.lesser.get(key, ())), key=lambda fault: fault.start):
            is_hard = any(fault is other for other in hard)
            if is_hard and found and fault.start - found[-1].start <= SAME_FAULT_S:
                found[-1] = fault
            elif fault.name and (is_hard or fault.start - until > SAME_FAULT_S):
                found.append(fault)
            until = max(until, fault.end) if fault.name else until
        return found

    def all_of(self, key: str) -> list[Fault]:
        return [*self.hard.get(key, ()), *self.lesser.get(key, ())]

    def last_held(self, key: str) -> float:
        return max((fault.end for fault in self.all_of(key)), default=-np.inf)

    def add_logged(self, key: str, logged: Iterable[Fault]) -> None:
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
        for fault in self.all_of(key):
            if kind in fault.kinds and fault.start <= end and fault.end >= start:
                fault.kinds.remove(kind)
        if not all(fault.kinds for fault in self.hard.get(key, [])[-1:]):
            self.holding = [other for other in self.holding if other != key]
        for faults in (self.hard.get(key, []), self.lesser.get(key, [])):
            faults[:] = [fault for fault in faults if fault.kinds]

    def is_sound(self, key: str, now: float) -> bool:
        """Whether a hard fault that began now would be a new one."""
        return not self.hard.get(key) or now - self.hard[key][-1].end > SAME_FAULT_S

    def table(self, rows: Mapping[str, int]) -> FaultTable:
        return FaultTable.of(
            (rows[key], hard_fault) for key, own in self.hard.items() if key in rows for hard_fault in own
        )

    def drop_expired(self, now: float) -> None:
        self.hard, self.lesser = (
            {key: own for key, own in faults.items() if any(now - fault.end < REMEMBERED_S for fault in own)}
            for faults in (self.hard, self.lesser)
        )
