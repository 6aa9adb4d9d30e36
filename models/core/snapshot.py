"""A stage's state as bytes: plain data and arrays in compressed MessagePack, never a pickle."""

import zlib
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import msgpack
import zstandard
from pydantic import TypeAdapter

from gpuvigil.schemas.errors import GpuvigilError

SNAPSHOT_VERSION = 2
_DECOMPRESSORS: dict[int, Callable[[bytes], bytes]] = {1: zlib.decompress, 2: zstandard.decompress}

State = TypeVar("State")


class DamagedSnapshotError(Exception):
    pass


class SnapshotCodec(Generic[State]):
    """Fields are stored by name, so a field added with a default reads from older snapshots."""

    def __init__(self, state_type: type[State], upgrade_from_1: Callable[[Any], None] = lambda plain: None) -> None:
        self._adapter = TypeAdapter(state_type)
        self._upgrade_from_1 = upgrade_from_1

    def dump(self, state: State) -> bytes:
        plain = self._adapter.dump_python(state)
        return bytes([SNAPSHOT_VERSION]) + zstandard.compress(msgpack.packb(plain, datetime=True), level=1)

    def load(self, snapshot: bytes) -> State:
        version = snapshot[0]
        if version > SNAPSHOT_VERSION:
            raise GpuvigilError(
                f"A checkpoint has format {version}, and this release reads up to {SNAPSHOT_VERSION}. "
                "Upgrade this worker."
            )
        try:
            packed = _DECOMPRESSORS[version](snapshot[1:])
            plain = msgpack.unpackb(packed, timestamp=3, use_list=False, strict_map_key=False)
            if version == 1:
                self._upgrade_from_1(plain)
            return self._adapter.validate_python(plain)
        except (KeyError, TypeError, ValueError, zlib.error, zstandard.ZstdError) as error:
            raise DamagedSnapshotError from error
