"""An input partition that a worker owns: its stage and its offsets."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from gpuvigil.models.detectors.registry import Registry
from gpuvigil.schemas.timeline import WINDOW_S
from gpuvigil.streams.checkpoints import Checkpoint, Logs, restore_latest
from gpuvigil.streams.stages import Place, Stage, SummariesToAlerts

# Early in each window the last one is evaluated and decided. Later the worker is idle, and its state is smaller.
QUIET_FROM_S, QUIET_FOR_S = 17.0, 10.0


@dataclass
class Partition:
    number: int
    stage: Stage
    next_offset: int
    saved_offset: int
    slot: int
    logs: Logs
    has_lost_input: bool = False  # or its state, so that it may not know of alerts that are open
    has_lost_output: bool = False
    is_reconfigured: bool = False  # since its last checkpoint
    generation: int = -1  # of the consumer group
    gap_at: int | None = None
    # The rest is used only by the metrics and the watchdog.
    end_offset: int = 0
    appended_at: float | None = None  # the time of the last record that was read
    read_at: float = field(default_factory=time.monotonic)
    saved_at: float = field(default_factory=time.time)
    saved_bytes: int = 0

    @property
    def name(self) -> str:
        return f"{self.stage.name}/{self.number}"

    @property
    def lag(self) -> int:
        return max(self.end_offset - self.next_offset, 0)

    def configure(self, detectors: Registry) -> None:
        """A checkpoint follows at once, so that a restart does not judge earlier records by the new config."""
        stage = self.stage
        self.stage = type(stage)(stage.place._replace(detectors=detectors), stage.snapshot())
        self.is_reconfigured = True

    def is_due(self, interval_s: float) -> bool:
        """Whether a checkpoint is due. Partitions are staggered, so that no alert waits for all of them to be saved."""
        # Saving a busy stage would make alerts wait for the end of its work.
        if self.stage.is_busy and time.time() - self.saved_at < 2 * interval_s and not self.is_reconfigured:
            return False
        # A fleet stage's turn is half way between those of two node stages.
        turn = self.number + (0.5 if isinstance(self.stage, SummariesToAlerts) else 0)
        share = turn / self.stage.place.partitions
        offset_s = self.number * WINDOW_S + QUIET_FROM_S + share * QUIET_FOR_S
        now, saved = ((each - offset_s) // interval_s for each in (time.time(), self.saved_at))
        return self.is_reconfigured or now != saved


def restore(
    stage: type[Stage],
    place: Place,
    checkpoints: Mapping[bytes, bytes],
    first_offset: int,
    logs: Logs,
    kept: Partition | None,
) -> Partition:
    """Restores the partition from its checkpoint, or reuses the state that was `kept` in memory.

    State depends only on the log, so kept state is still valid if another worker owned the partition in between.
    """

    def load(checkpoint: Checkpoint) -> Partition:
        offset, snapshot, slot, before = checkpoint
        is_remade = before.input not in (None, logs.input)
        offset = first_offset if is_remade else offset
        if kept and kept.next_offset >= offset:
            kept.saved_offset, kept.slot = offset, slot
            return kept
        return Partition(
            place.partition,
            stage(place, snapshot),
            offset,
            offset,
            slot,
            logs.model_copy(update={"remade": before.remade + is_remade}),
            has_lost_input=is_remade,
            has_lost_output=before.alerts not in (None, logs.alerts),
            saved_bytes=len(snapshot),
        )

    restored = restore_latest(f"{stage.name}/{place.partition}", checkpoints, load)
    return (
        restored
        or kept
        or Partition(place.partition, stage(place, None), first_offset, first_offset, 1, logs, has_lost_input=True)
    )
