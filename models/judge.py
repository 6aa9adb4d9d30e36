"""Judges closed windows, many nodes at a time: the cost of a numpy call is shared by all of them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import NamedTuple

import numpy as np

from gpuvigil.models import baselines, window
from gpuvigil.models.anomaly.signals import REMEMBERS as SIGNALS_REMEMBER
from gpuvigil.models.anomaly.signals import load_adjusted_signals
from gpuvigil.models.arrays import Floats, Mask, known
from gpuvigil.models.causes import causes_of
from gpuvigil.models.detectors import DETECTORS, latch
from gpuvigil.models.detectors.base import Detector, Verdict
from gpuvigil.models.features import rolling_features
from gpuvigil.models.memory import Declaration, Layout, Memory
from gpuvigil.models.node import Findings, Learned, Node
from gpuvigil.models.window import Window
from gpuvigil.models.window_buffer import WindowBuffer
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Origin, Summary
from gpuvigil.schemas.telemetry import Readings

OWNERS: dict[str, Declaration] = {
    "window": window.REMEMBERS,
    "signals": SIGNALS_REMEMBER,
    **baselines.REMEMBERS,
    **{detector.kind: detector.remembers for detector in DETECTORS},
    **{f"{detector.kind}.latch": latch.REMEMBERS for detector in DETECTORS},
}
LAYOUT = Layout(OWNERS)


class ClosedWindow(NamedTuple):
    """A window, and the node's facts as they stood when it closed."""

    node: Node
    buffer: WindowBuffer
    facts: Findings
    driver_version: str | None
    origin: Origin
    time: datetime


def judge(closed: Sequence[ClosedWindow]) -> list[Summary]:
    """Takes each node's windows in order, and in each round those of one shape together."""
    batches: dict[tuple[int, int, int], list[ClosedWindow]] = defaultdict(list)
    rounds: Counter[int] = Counter()
    for each in closed:
        rounds[id(each.node)] += 1
        batches[rounds[id(each.node)], len(each.buffer.gpus), len(each.buffer.times)].append(each)
    with np.errstate(all="ignore"):
        return [summary for _, batch in sorted(batches.items()) for summary in _judge_alike(batch)]


def _judge_alike(batch: list[ClosedWindow]) -> list[Summary]:
    rows = np.stack([_rows_for(each.node.learned, list(each.buffer.gpus)) for each in batch])
    memory_of = partial(Memory, LAYOUT, rows)
    lost = np.array([[(Kind.GPU_LOST, key) in each.facts for key in each.buffer.gpus] for each in batch])
    window = Window([each.buffer for each in batch], lost, memory_of("window"))
    expected = baselines.expect(window, memory_of)

    blind: list[dict[str, str]] = [{} for _ in batch]
    for detector in DETECTORS:
        verdict = detector.judge(window, expected, memory_of(detector.kind))
        latched = latch.latch(verdict.score, detector.patience, window, memory_of(f"{detector.kind}.latch"))
        _update_findings(batch, detector.kind, verdict, latched)
        for unseen, reason in _blind_spots(detector, verdict, window):
            for place in np.flatnonzero(unseen.all(-1)).tolist():
                blind[place].setdefault(detector.kind, reason)

    signals = load_adjusted_signals(window, expected, memory_of("signals"))
    features = _per_node(rolling_features(window, expected) | signals, len(batch))
    for place, each in enumerate(batch):
        each.node.learned.rows = rows[place].copy()
    return [
        _summarise(each, float(window.seconds[place, 0]), features[place], blind[place])
        for place, each in enumerate(batch)
    ]


def _rows_for(learned: Learned, keys: list[str]) -> Floats:
    """A new GPU starts with a blank memory, and one that was replaced takes its findings with it."""
    if keys == learned.keys:
        return learned.rows
    rows = LAYOUT.blank(len(keys))
    for place, key in enumerate(keys):
        if key in learned.keys:
            rows[place] = learned.rows[learned.keys.index(key)]
    learned.keys = keys
    learned.findings = {(kind, key): found for (kind, key), found in learned.findings.items() if key in keys}
    return rows


def _update_findings(batch: list[ClosedWindow], kind: Kind, verdict: Verdict, latched: latch.Latched) -> None:
    for place, each in enumerate(batch):
        learned = each.node.learned
        for found_kind, key in list(learned.findings):
            if found_kind is kind and latched.cleared[place, learned.keys.index(key)]:
                del learned.findings[kind, key]

    for place, slot in np.argwhere(latched.confirmed).tolist():
        each = batch[place]
        findings, key = each.node.learned.findings, each.node.learned.keys[slot]
        earlier = findings.get((kind, key))
        if not earlier and any((cause, key) in findings or (cause, key) in each.facts for cause in causes_of(kind)):
            continue
        diagnosis = verdict.explain((place, slot))
        if not earlier or diagnosis.severity.rank > earlier.severity.rank:
            finding = diagnosis.as_finding(kind, each.node.name, each.buffer.gpus[key], latched.since[place, slot])
            kept = {"since": earlier.since, "jobs": earlier.jobs} if earlier else {}
            findings[kind, key] = finding.model_copy(update=kept)


def _blind_spots(detector: Detector, verdict: Verdict, window: Window) -> list[tuple[Mask, str]]:
    spots = []
    for need in detector.needs:
        choices = (need,) if isinstance(need, str) else need
        present = np.logical_or.reduce([window.has(metric) for metric in choices])
        spots.append((~present, f"needs {' or '.join(choices)}"))
    return [*spots, verdict.blind] if verdict.blind else spots


def _per_node(features: dict[str, Floats], nodes: int) -> list[Readings]:
    per_node: list[Readings] = [{} for _ in range(nodes)]
    for name, values in features.items():
        rounded = np.where(np.isfinite(values), values.round(3), np.nan)
        present = known(rounded)
        lists = np.where(present, rounded.astype(object), np.array(None)).tolist()
        for place in np.flatnonzero(present.any(-1)).tolist():
            per_node[place][name] = lists[place]
    return per_node


def _summarise(closed: ClosedWindow, seconds: float, features: Readings, blind: dict[str, str]) -> Summary:
    node = closed.node
    return Summary(
        origin=closed.origin,
        cluster=node.cluster,
        recording=node.recording,
        node=node.name,
        time=closed.time,
        gpus=list(closed.buffer.gpus.values()),
        findings=list(node.learned.findings.values()),
        start=utc(closed.buffer.times[0]),
        seconds=seconds,
        samples=len(closed.buffer.times),
        driver_version=closed.driver_version,
        features=features,
        blind=blind,
    )
