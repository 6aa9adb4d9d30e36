"""Decodes a stream of telemetry for less than pydantic alone would, with the same results.

Most of a record repeats its node's last one. msgspec cuts it into its fields and reads the numbers, and pydantic
validates only the fields whose bytes have changed. Whatever is at all unusual is left to pydantic as a whole.
"""

from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Raw
from pydantic import TypeAdapter

from gpuvigil.schemas.telemetry import (
    MAX_METRICS,
    Readings,
    Telemetry,
    TelemetryEntry,
    decode_telemetry,
    require_distinct_indices,
    require_one_value_per_gpu,
)

REMEMBERED_BYTES = 8 << 20

_FIELDS = {name: field for name, field in Telemetry.model_fields.items() if name != "metrics"}
_VALIDATORS = {name: TypeAdapter[Any](field.rebuild_annotation()).validator for name, field in _FIELDS.items()}
_ABSENT = Raw()
_PARTS = msgspec.defstruct(
    "Parts",
    [
        *((name, Raw) if field.is_required() else (name, Raw, _ABSENT) for name, field in _FIELDS.items()),
        ("metrics", Annotated[Readings, msgspec.Meta(max_length=MAX_METRICS)]),
    ],
    kw_only=True,
    gc=False,
)


class _Last(NamedTuple):
    parts: list[Raw]
    record: Telemetry
    size: int


_DEFAULTS = Telemetry.model_construct()  # type: ignore[call-arg]
_NOTHING_YET = _Last([_ABSENT] * len(_FIELDS), _DEFAULTS, 0)


class TelemetryDecoder:
    """A field that has not changed is the very same object as before, which makes comparing it free too."""

    def __init__(self) -> None:
        self._split = msgspec.json.Decoder[Any](_PARTS).decode
        self._last: dict[bytes, _Last] = {}
        self._size = 0

    def decode(self, raw: bytes) -> TelemetryEntry:
        """Raises `ValidationError`."""
        try:
            return self._decode_changes(raw)
        except (ValueError, RecursionError):
            return decode_telemetry(raw)

    def _decode_changes(self, raw: bytes) -> Telemetry:
        split = self._split(raw)
        *parts, metrics = msgspec.structs.astuple(split)
        node = bytes(split.node)
        last = self._last.get(node, _NOTHING_YET)
        changes = {
            name: _VALIDATORS[name].validate_json(bytes(part)) if part else getattr(_DEFAULTS, name)
            for name, part, before in zip(_FIELDS, parts, last.parts, strict=True)
            if part != before
        }
        changes["metrics"] = metrics
        record = last.record.model_copy(update=changes)
        require_one_value_per_gpu(metrics, len(record.gpus))
        if "gpus" in changes:
            require_distinct_indices(record.gpus)
        self._last[node] = _Last(parts, record, len(raw))
        self._size += len(raw) - last.size
        if self._size > REMEMBERED_BYTES:
            self._last, self._size = {}, 0
        return record
