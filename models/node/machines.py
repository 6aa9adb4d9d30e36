"""Tells apart the machines that report under one name.

A record with none of its node's GPUs is from another machine. If the first has stopped, the name was reused. If both
go on, the name is shared, and the second gets an alias. Until that is clear, the second's records are held back.
"""

import zlib
from collections import Counter
from typing import NamedTuple

from gpuvigil.models.core.stored import state, stored
from gpuvigil.models.node.activity import FIRST_RECORDS, MISSED_SAMPLES, Activity
from gpuvigil.schemas.telemetry import Gpu, Telemetry

# So many records in a row show that the first machine has stopped, whatever the clocks say.
IN_A_ROW = 3
# A record of a machine that has gone may be repeated, so a single one is no clash.
STRAY_S = 3600.0


class Held(NamedTuple):
    record: Telemetry
    appended_at: float | None


@state
class Namesakes:
    aliases: list[str] = stored("aliases", factory=list)
    held: list[Held] = stored("held", factory=list)
    in_a_row: int = stored("in_a_row", default=0)  # held since the first machine last reported

    def hold(self, held: Held) -> None:
        self.held = [each for each in self.held if abs(held.record.time - each.record.time).total_seconds() < STRAY_S]
        self.held.append(held)
        self.in_a_row = min(self.in_a_row + 1, len(self.held))

    def is_reused(self, first: Activity, quiet_s: float) -> bool:
        if first.records >= FIRST_RECORDS and quiet_s > MISSED_SAMPLES * first.interval_s:
            return True
        recent = Counter(_identity(each.record.gpus) for each in self.held[len(self.held) - self.in_a_row :])
        return max(recent.values(), default=0) >= IN_A_ROW

    def is_shared(self) -> bool:
        """Call it when the first machine reports."""
        self.in_a_row = 0
        return len(self.held) > 1

    def take_held(self) -> list[Held]:
        held, self.held, self.in_a_row = self.held, [], 0
        return held


def alias_for(record: Telemetry) -> str:
    return f"{record.node[:246]}~{zlib.crc32(_identity(record.gpus).encode()):08x}"


def _identity(gpus: list[Gpu]) -> str:
    return min((gpu.uuid for gpu in gpus if gpu.uuid), default="") or max(gpu.model or "" for gpu in gpus)
