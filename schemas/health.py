"""What the health topic holds."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from gpuvigil.schemas.alerts import Subject
from gpuvigil.schemas.base import Model, Name, Record, Time


class Trend(Model):
    """When a signal meets its limit, if it goes on as it has. Hours count from the ranking's time."""

    signal: str
    soonest_h: float
    likely_h: float
    latest_h: float


class Risk(Model):
    subject: Subject
    score: float = Field(description="1 for a GPU with a clean history. It ranks, and is no probability.")
    reasons: list[str]
    trends: list[Trend] = []


class Ranking(Record):
    """The GPUs of one cluster whose history speaks against them, the worst first."""

    type: Literal["ranking"] = "ranking"
    cluster: Name
    recording: Name | None = None
    time: Time
    gpus: list[Risk]


class Heartbeat(Record):
    """Ticks of every telemetry partition have passed through both stages. Each partition sends one every 30 s."""

    type: Literal["heartbeat"] = "heartbeat"
    time: Time = Field(description="All live telemetry before this time has been judged.")
    partition: int = Field(ge=0, description="The partition of summaries that sent it.")
    partitions: int = Field(ge=1, description="The pipeline is whole only while all of them send.")


HealthEntry = Ranking | Heartbeat

HEALTH_ENTRY = TypeAdapter[HealthEntry](Annotated[HealthEntry, Field(discriminator="type")])
