"""What the deliveries topic holds: what each receiver was sent. It is compacted, and only `notify` reads it."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import Record


class Delivery(Record):
    """The last revision of an alert that a receiver was sent."""

    type: Literal["delivery"] = "delivery"
    sent_at: float
    alert: Alert


class Progress(Record):
    """How far the alerts topic has been read, for one receiver with one destination and one set of conditions."""

    type: Literal["progress"] = "progress"
    work_id: str
    destination: str
    began_at: float
    time: float = Field(description="When it had last read everything.")
    topic_id: str | None = None
    offsets: dict[int, int]


DELIVERY_ENTRY = TypeAdapter[Delivery | Progress](Annotated[Delivery | Progress, Field(discriminator="type")])
