"""What could not be read or passed on, and why."""

import base64
from typing import Self

from pydantic import Field

from gpuvigil.schemas.base import Record

# Leaves room for base64 and for the text copy under Kafka's default limit of 1 MB a record.
KEPT_BYTES = 512 * 1024
PREVIEW_BYTES = 1024


class DeadLetter(Record):
    topic: str
    partition: int
    offset: int
    reason: str
    size: int = Field(description="The length of the original value in bytes.")
    preview: str = Field(description="The start of the value, as text.")
    value_base64: str = Field(description=f"The value, cut off after {KEPT_BYTES} bytes.")

    @classmethod
    def of(cls, value: bytes, reason: str, topic: str, partition: int, offset: int) -> Self:
        return cls(
            topic=topic,
            partition=partition,
            offset=offset,
            reason=reason,
            size=len(value),
            preview=value[:PREVIEW_BYTES].decode(errors="replace"),
            value_base64=base64.b64encode(value[:KEPT_BYTES]).decode(),
        )
