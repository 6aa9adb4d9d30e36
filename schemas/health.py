"""What the health topic holds."""

from collections.abc import Collection
from typing import Annotated, Literal

from pydantic import Field, TypeAdapter

from gpuvigil.schemas.alerts import Subject
from gpuvigil.schemas.base import Model, Name, Record, Time

HORIZON_H = 72

Share = Annotated[float, Field(ge=0, le=1)]


class Trend(Model):
    """When a signal meets its limit, if it goes on as it has. Hours count from the ranking's time."""

    signal: str
    soonest_h: float
    likely_h: float
    latest_h: float


class Risk(Model):
    subject: Subject
    score: float = Field(description="Its `probability`, as a multiple of that of a GPU with a clean history.")
    reasons: list[str]
    trends: list[Trend] = []
    probability: Share | None = Field(None, description="Of a hard fault within 72 h of the ranking's time.")


class Forecast(Model):
    subject: Subject
    probability: Share = Field(description="Of a hard fault within 72 h.")
    reasons: list[str] = Field([], description="What raises it, the strongest first. Empty for an ordinary GPU.")


class ForecastPage(Model):
    """Some of a cluster's forecasts. The pages that share a ranking's time hold every GPU that is in service."""

    page: int = Field(ge=0)
    pages: int = Field(ge=1)
    gpus: list[Forecast] = Field(description="The likeliest first, through all pages.")


class CalibrationBin(Model):
    """The scored forecasts whose probability lay in one range."""

    low: Share
    high: Share
    forecasts: int
    predicted: Share = Field(description="Their mean probability.")
    observed: Share = Field(description="The share of them that a hard fault followed.")


class TrackRecord(Model):
    """How a cluster's forecasts have turned out. Each was scored before it was learned from.

    A warning is a forecast of `warns_from` or more, whether or not it raised an alert. Warnings and faults are
    counted by incident, so the GPUs of one node that fail together count once. What is not yet known is null.
    """

    forecasts: int = Field(description="Those whose outcome is known.")
    faults: int
    warns_from: Share
    warnings: int = Field(description="Those whose outcome is known.")
    precision: Share | None = Field(None, description="The share of warnings that a hard fault followed in time.")
    precision_low: Share | None = Field(None, description="Its lower 95 % confidence bound.")
    recall: Share | None = Field(None, description="The share of hard faults that had a warning.")
    base_rate: Share | None = Field(None, description="The share of all forecasts that a hard fault followed.")
    lift: float | None = Field(None, description="Precision over the base rate.")
    calibration: list[CalibrationBin] = Field([], description="The ranges that have any forecasts, the lowest first.")
    needs_precision: Share = Field(description="What `precision_low` must reach before warnings raise alerts.")
    alerting: bool = Field(description="Whether they now do.")


class Ranking(Record):
    """The GPUs of one cluster that are likeliest to have a hard fault, the worst first.

    Once an hour it also carries the forecast of every GPU. If those need several pages, it is sent once for each.
    """

    type: Literal["ranking"] = "ranking"
    cluster: Name
    recording: Name | None = None
    time: Time
    gpus: list[Risk]
    track_record: TrackRecord | None = None
    forecasts: ForecastPage | None = None


class Heartbeat(Record):
    """Ticks of every telemetry partition have passed through both stages. Each partition sends one every 30 s."""

    type: Literal["heartbeat"] = "heartbeat"
    time: Time = Field(description="All live telemetry before this time has been judged.")
    partition: int = Field(ge=0, description="The partition of summaries that sent it.")
    partitions: int = Field(ge=1, description="The pipeline is whole only while all of them send.")


def slowest(latest: Collection[Heartbeat]) -> Heartbeat | None:
    """Takes each partition's last heartbeat, and gives the oldest. None until every partition has sent one."""
    # Topics that were made anew may have fewer partitions.
    count = max(latest, key=lambda beat: beat.time).partitions if latest else 1
    beats = [beat for beat in latest if beat.partition < count]
    return min(beats, key=lambda beat: beat.time) if len(beats) >= count else None


HealthEntry = Ranking | Heartbeat

HEALTH_ENTRY = TypeAdapter[HealthEntry](Annotated[HealthEntry, Field(discriminator="type")])
