"""Decodes a stream of telemetry faster than pydantic alone.

Most of a record repeats its node's last one. msgspec cuts it into its fields and metrics, and only those whose bytes
have changed are read: fields by pydantic, numbers by msgspec. Whatever is unusual is left to pydantic as a whole.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import compress
from operator import ne
from typing import Annotated, Any

import msgspec
from msgspec import Raw
from msgspec.structs import astuple
from pydantic import TypeAdapter

from gpuvigil.schemas.metrics import METRICS
from gpuvigil.schemas.telemetry import Readings, Telemetry, TelemetryEntry, decode_telemetry, require_distinct_indices

MAX_CACHED_BYTES = 8 << 20

_ABSENT = Raw()
_FIELDS = {name: field for name, field in Telemetry.model_fields.items() if name != "metrics"}
_VALIDATORS = {name: TypeAdapter[Any](field.rebuild_annotation()).validator for name, field in _FIELDS.items()}


@dataclass(slots=True)
class _Last:
    fields: Sequence[Raw]
    metrics: Sequence[Raw]
    values: dict[str, Any]
    size: int


_DEFAULTS = vars(Telemetry.model_construct(gpus=[]))  # type: ignore[call-arg]
_PICKLED = {
    "__pydantic_fields_set__": set(Telemetry.model_fields),
    "__pydantic_extra__": None,
    "__pydantic_private__": None,
}


def _unchecked(values: dict[str, Any]) -> Telemetry:
    """Builds it as unpickling would. `model_copy` and `model_construct` take several times as long."""
    record = Telemetry.__new__(Telemetry)
    record.__setstate__(_PICKLED | {"__dict__": values})
    return record


@cache
def _splitter(metrics: tuple[str, ...]) -> msgspec.json.Decoder[Any]:
    """Cuts a record into the raw bytes of each field, and of each of these metrics."""
    parts = msgspec.defstruct(
        "Parts",
        [
            *((name, Raw) if field.is_required() else (name, Raw, _ABSENT) for name, field in _FIELDS.items()),
            ("metrics", msgspec.defstruct("Metrics", [(name, Raw, _ABSENT) for name in metrics], gc=False)),
        ],
        kw_only=True,
        gc=False,
    )
    return msgspec.json.Decoder(parts)


@cache
def _array_reader(gpus: int) -> msgspec.json.Decoder[list[list[float | None]]]:
    return msgspec.json.Decoder(list[Annotated[list[float | None], msgspec.Meta(min_length=gpus, max_length=gpus)]])


class TelemetryDecoder:
    """Keeps the built-in metrics and the site's own, and may leave out any other.

    A value that has not changed is the same object as in the node's previous record, so callers must not edit it.
    """

    def __init__(self, site_metrics: Iterable[str] = ()) -> None:
        self._metrics = tuple(dict.fromkeys([*METRICS, *site_metrics]))
        self._split = _splitter(self._metrics).decode
        self._empty = _Last([_ABSENT] * len(_FIELDS), [_ABSENT] * len(self._metrics), _DEFAULTS, 0)
        self._last: dict[bytes, _Last] = {}
        self._size = 0

    def decode(self, raw: bytes) -> TelemetryEntry:
        """Raises `ValidationError`."""
        try:
            return self._decode_changes(raw)
        except (ValueError, RecursionError):
            return decode_telemetry(raw, self._metrics)

    def _decode_changes(self, raw: bytes) -> Telemetry:
        parts = self._split(raw)
        fields, metrics, node = astuple(parts), astuple(parts.metrics), bytes(parts.node)
        last = self._last.get(node, self._empty)
        values = last.values.copy()
        for name in compress(_FIELDS, map(ne, fields, last.fields)):
            part = getattr(parts, name)
            values[name] = _VALIDATORS[name].validate_json(bytes(part)) if part else _DEFAULTS[name]
        gpus, last_gpus = values["gpus"], last.values["gpus"]
        if gpus is not last_gpus:
            require_distinct_indices(gpus)
        values["metrics"] = self._readings(metrics, len(gpus), last if len(gpus) == len(last_gpus) else self._empty)

        self._last[node] = _Last(fields, metrics, values, len(raw))
        self._size += len(raw) - last.size
        if self._size > MAX_CACHED_BYTES:
            self._last, self._size = {}, 0
        return _unchecked(values)

    def _readings(self, parts: Sequence[Raw], gpus: int, last: _Last) -> Readings:
        has_changed = list(map(ne, parts, last.metrics))
        changed = list(compress(parts, has_changed))
        if not all(changed):
            # A metric of the previous record is missing from this one.
            return self._readings(parts, gpus, self._empty)
        arrays = _array_reader(gpus).decode(b"[%b]" % b",".join(changed))
        readings: Readings = last.values["metrics"].copy()
        readings.update(zip(compress(self._metrics, has_changed), arrays, strict=True))
        return readings
