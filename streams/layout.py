"""Where checkpoints, summaries and alerts go. It is fixed when the first worker starts, and kept with the checkpoints.

A key's partition would change if its topic grew. So only telemetry uses partitions that are added later.
"""

from collections.abc import Mapping

from pydantic import Field, ValidationError

from gpuvigil.broker.topics import Topics
from gpuvigil.broker.watch import TopicState
from gpuvigil.schemas.base import Model
from gpuvigil.schemas.errors import GpuvigilError

LAYOUT_KEY = "layout"  # in partition 0


class Layout(Model):
    version: int = 1
    partitions: int = Field(ge=1)  # of summaries and checkpoints
    alert_partitions: int = Field(ge=1)


def layout_of(records: Mapping[bytes, bytes], topics: Topics, found: Mapping[str, TopicState]) -> Layout:
    """`records` are those of the checkpoints' partition 0."""
    fewest = min((topics.summaries, topics.checkpoints), key=lambda name: found[name].partitions)
    available, of_alerts = found[fewest].partitions, found[topics.alerts].partitions
    try:
        layout = Layout.model_validate_json(records.get(LAYOUT_KEY.encode(), b""))
    except ValidationError:
        return Layout(partitions=available, alert_partitions=of_alerts)
    if layout.partitions > available:
        raise GpuvigilError(f"{fewest} has {available} partitions, and had {layout.partitions}. Add the others.")
    return layout.model_copy(update={"alert_partitions": min(layout.alert_partitions, of_alerts)})
