"""Each GPU's forecast of a hard fault, and a verdict on the predictor's track record."""

from collections.abc import Iterator
from datetime import datetime

from pydantic import BaseModel, Field

from gpuvigil.schemas.health import HORIZON_H, Ranking, TrackRecord

# With fewer, a share is uncertain by more than 20 points either way.
ENOUGH_OUTCOMES = 20


class Predictor(BaseModel):
    cluster: str
    time: datetime | None = Field(description="That of its last ranking. Null before the first.")
    too_short: bool = Field(description="It has under 20 scored faults or warnings, so its figures say little.")
    verdict: str = Field(description="How far to trust it, in words.")
    track_record: TrackRecord | None


def predictor_of(cluster: str, ranking: Ranking | None) -> Predictor:
    record = ranking.track_record if ranking else None
    too_short = not record or min(record.faults, record.warnings) < ENOUGH_OUTCOMES
    return Predictor(
        cluster=cluster,
        time=ranking.time if ranking else None,
        too_short=too_short,
        verdict=" ".join(_verdict(record, too_short=too_short)),
        track_record=record,
    )


def _verdict(record: TrackRecord | None, *, too_short: bool) -> Iterator[str]:
    if not record or not record.forecasts:
        yield f"These forecasts are unproven: none has been scored yet, which takes {HORIZON_H} h."
    elif too_short:
        yield f"These forecasts are unproven: judging them takes {ENOUGH_OUTCOMES} warnings and as many hard faults."
    else:
        yield f"A hard fault followed {100 * (record.precision or 0):.0f} % of {record.warnings:,} warnings,"
        yield f"and {100 * (record.recall or 0):.0f} % of {record.faults:,} hard faults had one."
    if record and record.alerting:
        yield "Warnings raise alerts."
    elif record:
        yield f"Warnings raise no alerts until they are surely right {100 * record.needs_precision:.0f} % of the time."
