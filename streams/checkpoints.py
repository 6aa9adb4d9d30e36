"""A stage's snapshot and its input offset, as records of the compacted checkpoints topic.

A snapshot is cut into chunks that fit Kafka's record limit, and a manifest is written last. Two slots
take turns, so a worker that dies half way through leaves the checkpoint before it whole.
"""

import logging
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeVar

from pydantic import Field, ValidationError

from gpuvigil.models.core.snapshot import DamagedSnapshotError
from gpuvigil.schemas.base import Model
from gpuvigil.schemas.errors import GpuvigilError

log = logging.getLogger(__name__)

MANIFEST_VERSION = 1
CHUNK_BYTES = 512 * 1024
SLOTS = (0, 1)

Restored = TypeVar("Restored")


class Logs(Model):
    """The ids of the topics that a stage was reading and writing."""

    input: str | None = None
    alerts: str | None = None
    remade: int = 0  # how often its input has been, which orders checkpoints whose offsets cannot be compared


class Manifest(Model):
    version: int = MANIFEST_VERSION
    next_offset: int = Field(ge=0)
    chunks: int = Field(ge=1)
    crc32: int
    logs: Logs = Logs()


class Checkpoint(NamedTuple):
    next_offset: int
    snapshot: bytes
    slot: int
    logs: Logs = Logs()


def checkpoint_records(name: str, checkpoint: Checkpoint) -> Iterator[tuple[str, bytes]]:
    """Keys and values, in the order in which they must be written."""
    snapshot = checkpoint.snapshot
    starts = range(0, len(snapshot), CHUNK_BYTES)
    for number, start in enumerate(starts):
        yield f"{name}/{checkpoint.slot}/{number}", snapshot[start : start + CHUNK_BYTES]
    manifest = Manifest(
        next_offset=checkpoint.next_offset, chunks=len(starts), crc32=zlib.crc32(snapshot), logs=checkpoint.logs
    )
    yield f"{name}/{checkpoint.slot}", manifest.model_dump_json().encode()


def restore_latest(
    name: str, records: Mapping[bytes, bytes], load: Callable[[Checkpoint], Restored]
) -> Restored | None:
    """What `load` makes of the newest checkpoint that is whole."""
    written = [_read_slot(name, slot, records) for slot in SLOTS if f"{name}/{slot}".encode() in records]
    is_damaged = None in written
    for checkpoint in sorted(
        filter(None, written), key=lambda checkpoint: (checkpoint.logs.remade, checkpoint.next_offset), reverse=True
    ):
        try:
            restored = load(checkpoint)
        except DamagedSnapshotError:
            is_damaged = True
            continue
        if is_damaged:
            log.warning("A checkpoint of %s is incomplete or damaged. Using the one before.", name)
        return restored
    if is_damaged:
        log.warning("No checkpoint of %s is whole. Learning again from the oldest records that Kafka has.", name)
    return None


def _read_slot(name: str, slot: int, records: Mapping[bytes, bytes]) -> Checkpoint | None:
    try:
        manifest = Manifest.model_validate_json(records[f"{name}/{slot}".encode()])
        if manifest.version != MANIFEST_VERSION:
            raise GpuvigilError(f"The checkpoint of {name} is from a newer release. Upgrade this worker.")
        snapshot = b"".join(records[f"{name}/{slot}/{number}".encode()] for number in range(manifest.chunks))
    except (KeyError, ValidationError):
        return None
    return (
        Checkpoint(manifest.next_offset, snapshot, slot, manifest.logs)
        if zlib.crc32(snapshot) == manifest.crc32
        else None
    )
