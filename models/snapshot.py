"""A stage's state as bytes: plain data and arrays in compressed MessagePack, never a pickle."""

import zlib
from typing import Generic, TypeVar

import msgpack
from pydantic import TypeAdapter

from gpuvigil.schemas.errors import GpuvigilError

SNAPSHOT_VERSION = 1

State = TypeVar("State")


class SnapshotCodec(Generic[State]):
    """Fields are stored by name, so a field added with a default reads from older snapshots."""

    def __init__(self, state_type: type[State]) -> None:
        self._adapter = TypeAdapter(state_type)

    def dump(self, state: State) -> bytes:
        plain = self._adapter.dump_python(state)
        return bytes([SNAPSHOT_VERSION]) + zlib.compress(msgpack.packb(plain, datetime=True), level=1)

    def load(self, snapshot: bytes) -> State:
        if snapshot[0] != SNAPSHOT_VERSION:
            raise GpuvigilError(
                f"A checkpoint has format {snapshot[0]}, and this release reads {SNAPSHOT_VERSION}. "
                "Upgrade this worker."
            )
        packed = zlib.decompress(snapshot[1:])
        return self._adapter.validate_python(msgpack.unpackb(packed, timestamp=3, use_list=False, strict_map_key=False))
