"""Decides which seconds of a window are new, so that each second of a GPU is stored once, however it arrives."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from gpuvigil.history.database import Database
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.units import HOUR_S

Span = tuple[float, float]
Key = tuple[str | int, ...]

# Times are exact to a microsecond, and sums of them are not.
_SHORTEST_S = 1e-3

_NEAR = f"cluster = $cluster AND time >= $first - 2 * {HOUR_S} AND time < $last AND node IN (FROM wanted)"
# An expired hour tells only when a GPU was first and last seen in it. Windows of format 3 have no `last_at`.
_STORED = f"""
    WITH known AS (
        FROM sightings WHERE cluster = $cluster AND last_at >= $first AND first_at < $last
            AND uuid IN (SELECT unnest($uuids::TEXT[]))
    ), wanted AS (
        SELECT unnest($nodes::TEXT[]) UNION SELECT node FROM known
    ), near AS (
        SELECT node, gpu, time AS first_at, coalesce(max(last_at), time + sum(seconds)) AS last_at FROM windows
        WHERE {_NEAR} AND coalesce(last_at, $first) >= $first GROUP BY node, gpu, time
        UNION ALL
        SELECT node, gpu, min(first_at), greatest(max(last_at), min(first_at) + sum(seconds)) FROM hours
        WHERE {_NEAR} AND time < (SELECT max(time) FROM expired WHERE cluster = $cluster) GROUP BY node, gpu, time
    ), spaced AS (
        SELECT near.*, uuid, near.first_at - lag(near.last_at) OVER (
            PARTITION BY near.node, near.gpu, uuid ORDER BY near.first_at
        ) AS pause
        FROM near LEFT JOIN known ON near.node = known.node AND near.gpu = known.gpu
            AND (near.first_at + near.last_at) / 2 BETWEEN known.first_at AND known.last_at
    ), numbered AS (
        SELECT *, count() FILTER (pause > {_SHORTEST_S}) OVER (PARTITION BY node, gpu, uuid ORDER BY first_at) AS run
        FROM spaced
    )
    SELECT node, gpu, uuid, min(first_at) AS first_at, max(last_at) AS last_at
    FROM numbered GROUP BY node, gpu, uuid, run
"""


class Piece(NamedTuple):
    """A part of one GPU's window, within one hour."""

    position: int  # in the summary's arrays
    start: float
    end: float


class Ledger:
    """A window that follows all that is known of its GPUs needs no query. Any other is compared with the history."""

    def __init__(self, database: Database) -> None:
        rows = database.rows(
            """SELECT cluster, max(last_at) AS last_at FROM (
                SELECT cluster, last_at FROM hours UNION ALL
                SELECT cluster, coalesce(last_at, time + seconds) FROM windows
                WHERE time >= (SELECT min(time) FROM unrolled)
            ) GROUP BY cluster"""
        )
        self.ends: dict[str, float] = {row["cluster"]: row["last_at"] for row in rows}  # of each cluster's data
        self.forget_gpus()

    def forget_gpus(self) -> None:
        """Drops the cached times of all GPUs, so that those which have left take no memory."""
        self._unknown_before = dict(self.ends)
        self._stored_until: dict[Key, float] = {}

    def enter(self, change: Database, summaries: Sequence[Summary]) -> Iterator[tuple[Summary, list[Piece]]]:
        """Yields the windows that have anything new. The caller must store them."""
        ordered = [(summary, _keys_of(summary)) for summary in sorted(summaries, key=lambda summary: summary.start)]
        late = {id(summary): summary for summary, keys in ordered if self._is_late(summary, keys)}
        stored = _stored_spans(change, [*late.values()])
        entered: dict[Key, float] = {}  # as they are in order, each GPU's are covered from here to that time
        for summary, keys in ordered:
            start, pieces = summary.start.timestamp(), []
            end, slack_s = start + summary.seconds, _interval_s(summary)
            until = entered if id(summary) in late else self._stored_until
            for position, (slot, identity) in enumerate(keys):
                covered = [(-math.inf, max(until.get(slot, -math.inf), until.get(identity, -math.inf)))]
                if id(summary) in late:
                    covered += sorted({*stored[slot], *stored[identity]})
                pieces += [Piece(position, *each) for each in _uncovered(start, end, slack_s, covered)]
                for ends in (entered, self._stored_until):
                    ends[slot], ends[identity] = max(ends.get(slot, end), end), max(ends.get(identity, end), end)
            if pieces:
                self.ends[summary.cluster] = max(self.ends.get(summary.cluster, end), end)
                yield summary, pieces

    def _is_late(self, summary: Summary, keys: Sequence[tuple[Key, Key]]) -> bool:
        start, slack_s = summary.start.timestamp(), _interval_s(summary)
        return start - slack_s < self._unknown_before.get(summary.cluster, -math.inf) or any(
            self._stored_until.get(key, start) > start + slack_s for pair in keys for key in pair
        )


def _keys_of(summary: Summary) -> list[tuple[Key, Key]]:
    """A GPU is the same if its slot is, or its UUID: two sources may name one node differently."""
    cluster, gpus = summary.cluster, summary.gpus
    slots: list[Key] = [(cluster, summary.node, gpu.index) for gpu in gpus]
    # Anonymised recordings give all GPUs one UUID.
    are_distinct = len({gpu.uuid for gpu in gpus}) == len(gpus)
    return [
        (slot, (cluster, gpu.uuid) if gpu.uuid and are_distinct else slot)
        for slot, gpu in zip(slots, gpus, strict=True)
    ]


def _interval_s(summary: Summary) -> float:
    return summary.seconds / max(summary.samples, 1)


def _stored_spans(change: Database, summaries: Sequence[Summary]) -> dict[Key, list[Span]]:
    spans: dict[Key, list[Span]] = defaultdict(list)
    # By day, so that two windows that are weeks apart do not cause a scan of all between them.
    groups: dict[tuple[str, object], list[Summary]] = defaultdict(list)
    for summary in summaries:
        groups[summary.cluster, summary.start.date()].append(summary)
    for (cluster, _), own in groups.items():
        rows = change.rows(
            _STORED,
            cluster=cluster,
            first=min(summary.start.timestamp() - _interval_s(summary) for summary in own),
            last=max(summary.start.timestamp() + summary.seconds for summary in own),
            nodes=[*{summary.node for summary in own}],
            uuids=[*{gpu.uuid for summary in own for gpu in summary.gpus if gpu.uuid}],
        )
        for row in rows:
            for key in ((cluster, row["node"], row["gpu"]), (cluster, row["uuid"])):
                spans[key].append((row["first_at"], row["last_at"]))
    return spans


def _uncovered(start: float, end: float, slack_s: float, covered: Sequence[Span]) -> Iterator[Span]:
    """`covered` is in order. A gap of under `slack_s` before the window is a clock's jitter, and is closed."""
    at = max((last for _, last in covered if start - slack_s + _SHORTEST_S < last <= start), default=start)
    for first, last in (*covered, (end, end)):
        if (until := min(first, end)) - at > _SHORTEST_S:
            hours = range(int(at // HOUR_S + 1) * HOUR_S, math.ceil(until), HOUR_S)
            yield from pairwise((at, *hours, until))
        at = max(at, last)
