"""Judges closed windows, many nodes at a time: the cost of a numpy call is shared by all of them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial

import numpy as np

from gpuvigil.models import baselines
from gpuvigil.models.anomaly.signals import load_adjusted_signals
from gpuvigil.models.arrays import Floats, Mask, known, only
from gpuvigil.models.detectors import DETECTORS
from gpuvigil.models.detectors.base import Detector, Verdict
from gpuvigil.models.detectors.latch import latch
from gpuvigil.models.features import rolling_features
from gpuvigil.models.findings import update_findings
from gpuvigil.models.learned import LAYOUT
from gpuvigil.models.memory import Memory
from gpuvigil.models.node import ClosedWindow
from gpuvigil.models.policy import Policy
from gpuvigil.models.steps import per_process
from gpuvigil.models.trends import follow_trends
from gpuvigil.models.window import Window
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.telemetry import Readings


def judge(closed: Sequence[ClosedWindow], policy: Policy) -> list[Summary]:
    """Takes each node's windows in order, and in each round those of one shape together."""
    batches: dict[tuple[int, int, int], list[ClosedWindow]] = defaultdict(list)
    rounds: Counter[int] = Counter()
    for each in closed:
        rounds[id(each.node)] += 1
        batches[rounds[id(each.node)], len(each.buffer.gpus), len(each.buffer.times)].append(each)
    with np.errstate(all="ignore"):
        return [summary for _, batch in sorted(batches.items()) for summary in _judge_alike(batch, policy)]


def _judge_alike(batch: list[ClosedWindow], policy: Policy) -> list[Summary]:
    rows = np.stack([each.node.learned.rows_for(list(each.buffer.gpus)) for each in batch])
    memory_of = partial(Memory, LAYOUT, rows)
    lost = np.array([[(Kind.GPU_LOST, key) in each.facts for key in each.buffer.gpus] for each in batch])
    window = Window([each.buffer for each in batch], lost, memory_of("window"))
    expected = baselines.expect(window, memory_of)

    blind: list[dict[str, str]] = [{} for _ in batch]
    suspected: dict[Kind, Mask] = {}
    spoken_for = np.zeros(window.shape, dtype=bool)
    for detector in DETECTORS:
        kind = detector.kind
        verdict = detector.judge(window, expected, memory_of(kind))
        sensitivity = _sensitivity(kind, batch, policy)
        score = only(sensitivity > 0, verdict.score * sensitivity)
        latched = latch(score, detector.patience, window, memory_of(f"{kind}.latch"))
        latched = latched._replace(cleared=latched.cleared | (sensitivity == 0))
        update_findings(batch, kind, verdict, latched, suspected)
        suspected[kind] = latched.suspected
        spoken_for |= latched.tolerated | (known(latched.since) & known(score))
        _note_blindness(detector, verdict, window, blind)

    # What a named detector is weighing, or an operator has accepted, is no anomaly.
    signals = {name: only(~spoken_for, values) for name, values in load_adjusted_signals(window, expected).items()}
    trends = follow_trends(window, expected, memory_of("trends"))
    features = _per_node(
        rolling_features(window, expected) | signals | trends | {"spoken_for": only(spoken_for, 1.0)}, len(batch)
    )
    for place, each in enumerate(batch):
        each.node.learned.rows = rows[place].copy()
        if features[place].keys().isdisjoint(signals):
            blind[place][Kind.ANOMALY] = "has no steady load to judge"
    return [
        _summarise(each, float(window.seconds[place, 0]), features[place], blind[place])
        for place, each in enumerate(batch)
    ]


def _sensitivity(kind: Kind, batch: list[ClosedWindow], policy: Policy) -> Floats:
    """Zero where the kind is switched off."""
    if not policy.has_rules:
        return np.ones(1)
    tunings = [
        [policy.tuning(kind, each.node.name, gpu.model, each.about.labels) for gpu in each.buffer.gpus.values()]
        for each in batch
    ]
    return np.array([[tuning.sensitivity * tuning.enabled for tuning in node] for node in tunings])


def _note_blindness(detector: Detector, verdict: Verdict, window: Window, blind: list[dict[str, str]]) -> None:
    spots = []
    for choices in detector.choices():
        present = np.logical_or.reduce([window.has(metric) for metric in choices])
        spots.append((~present, f"needs {choices[0]}{' or the like' * (len(choices) > 1)}"))
    for unseen, reason in [*spots, verdict.blind] if verdict.blind else spots:
        for place in np.flatnonzero(unseen.all(-1)).tolist():
            blind[place].setdefault(detector.kind, reason)


def _per_node(features: dict[str, Floats], nodes: int) -> list[Readings]:
    per_node: list[Readings] = [{} for _ in range(nodes)]
    for name, values in features.items():
        rounded = only(np.isfinite(values), values.round(3))
        present = known(rounded)
        lists = (rounded if present.all() else np.where(present, rounded, np.array(None))).tolist()
        for place in np.flatnonzero(present.any(-1)).tolist():
            per_node[place][name] = lists[place]
    return per_node


def _summarise(closed: ClosedWindow, seconds: float, features: Readings, blind: dict[str, str]) -> Summary:
    return Summary(
        **closed.node.heading(closed.origin, closed.time, closed.about),
        gpus=list(closed.buffer.gpus.values()),
        findings=list(closed.node.learned.findings.values()),
        start=utc(closed.buffer.times[0]),
        seconds=seconds,
        samples=len(closed.buffer.times),
        driver_version=closed.about.driver_version,
        host=closed.buffer.host,
        steps=per_process(closed.buffer.steps) or None,
        features=features,
        blind=blind,
    )
