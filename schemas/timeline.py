"""The grid of windows that both stages, and whoever publishes a recording, agree on."""

import math
from collections.abc import Iterable, Iterator

from gpuvigil.schemas.telemetry import Telemetry, Tick

WINDOW_S = 30.0

# A node's window closes with its first sample after a boundary. Fleet windows end this much later,
# so that they hold those summaries rather than leave them waiting for a whole window.
FLEET_SHIFT_S = 5.0

# A recording whose publisher died sends no end marker.
ABANDONED_RECORDING_S = 86_400.0


def node_window(time: float) -> int:
    return math.floor(time / WINDOW_S)


def fleet_window(time: float) -> int:
    return math.floor((time - FLEET_SHIFT_S) / WINDOW_S)


def fleet_window_start(window: int) -> float:
    return window * WINDOW_S + FLEET_SHIFT_S


def as_recording(records: Iterable[Telemetry], recording: str) -> Iterator[Telemetry | Tick]:
    """Records in time order as a playback of its own: with ticks in event time, and an end marker.

    A playback is one cluster, that of its first record.
    """
    cluster = None
    window = -math.inf
    for record in records:
        cluster = cluster or record.cluster
        if (passed := fleet_window(record.time.timestamp())) > window:
            window = passed
            yield Tick(time=record.time, cluster=cluster, recording=recording)
        yield record.model_copy(update={"cluster": cluster, "recording": recording, "sent_at": None})
    if cluster:
        yield Tick(time=record.time, cluster=cluster, recording=recording, end=True)
