"""Judges closed windows, many nodes at a time: the cost of a numpy call is shared by all of them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from itertools import compress

import numpy as np

from gpuvigil.models.core.arrays import Floats, any_of, known, only
from gpuvigil.models.core.debounce import latch
from gpuvigil.models.core.gpu_state import Memory
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.registry import DETECTORS
from gpuvigil.models.features import baselines
from gpuvigil.models.features.rolling import rolling_features
from gpuvigil.models.features.signals import load_adjusted_signals
from gpuvigil.models.features.trends import follow_trends
from gpuvigil.models.node.blindness import blind_spots
from gpuvigil.models.node.findings import update_findings
from gpuvigil.models.node.node import ClosedWindow
from gpuvigil.models.node.steps import per_process
from gpuvigil.models.node.window_state import LAYOUT, all_latches
from gpuvigil.models.policy import Policy
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.kinds import Kind
from gpuvigil.schemas.summaries import Summary
from gpuvigil.schemas.telemetry import Readings

Shape = tuple[int, int]  # GPUs and samples

_PATIENCES = [detector.patience for detector in DETECTORS]


def judge(closed: Sequence[ClosedWindow], policy: Policy) -> list[Summary]:
    """Takes each node's windows in order, and in each round those of one shape together."""
    batches: dict[tuple[int, Shape], list[ClosedWindow]] = defaultdict(list)
    rounds: Counter[int] = Counter()
    for each in closed:
        rounds[id(each.node)] += 1
        batches[rounds[id(each.node)], (len(each.buffer.gpus), len(each.buffer.times))].append(each)
    shapes: dict[Shape, list[ClosedWindow]] = defaultdict(list)
    parts: list[tuple[Shape, slice]] = []
    for (_, shape), batch in sorted(batches.items()):
        parts.append((shape, slice(len(shapes[shape]), len(shapes[shape]) + len(batch))))
        shapes[shape] += batch
    with np.errstate(all="ignore"):
        samples = {shape: _samples_of(alike) for shape, alike in shapes.items()}
        return [
            each for shape, part in parts for each in _judge_alike(shapes[shape][part], samples[shape], part, policy)
        ]


def _samples_of(alike: list[ClosedWindow]) -> Samples:
    lost = np.array([[(Kind.GPU_LOST, key) in each.facts for key in each.buffer.gpus] for each in alike])
    return Samples([each.buffer for each in alike], lost)


def _judge_alike(batch: list[ClosedWindow], samples: Samples, part: slice, policy: Policy) -> list[Summary]:
    rows = np.array([each.node.learned.rows_for(list(each.buffer.gpus)) for each in batch])
    memory_of = partial(Memory, LAYOUT, rows)
    window = Window(samples, part, memory_of("window"))
    expected = baselines.expect(window, memory_of)

    verdicts = [detector.judge(window, expected, memory_of(detector.kind)) for detector in DETECTORS]
    sensitivity = _sensitivities(batch, policy)
    scores = only(sensitivity > 0, np.array([verdict.score for verdict in verdicts]) * sensitivity)
    latched = latch(scores, _PATIENCES, window, all_latches(rows))
    update_findings(batch, verdicts, latched._replace(cleared=latched.cleared | (sensitivity == 0)))
    spoken_for = any_of(latched.tolerated | (known(latched.since) & known(scores)), 0)
    blind = blind_spots(window, verdicts)

    # What a named detector is weighing, or an operator has accepted, is no anomaly.
    signals = {name: only(~spoken_for, values) for name, values in load_adjusted_signals(window, expected).items()}
    trends = follow_trends(window, expected, memory_of("trends"))
    features = _per_node(rolling_features(window, expected) | signals | trends | {"spoken_for": only(spoken_for, 1.0)})
    for place, each in enumerate(batch):
        each.node.learned.rows = rows[place].copy()
        if features[place].keys().isdisjoint(signals):
            blind[place][Kind.ANOMALY] = "has no steady load to judge"
    return [
        _summarise(each, float(window.seconds[place, 0]), features[place], blind[place])
        for place, each in enumerate(batch)
    ]


def _sensitivities(batch: list[ClosedWindow], policy: Policy) -> Floats:
    """By detector, node and GPU. Zero where the kind is switched off."""
    if not policy.has_rules:
        return np.ones(1)

    def of_node(kind: Kind, each: ClosedWindow) -> list[float]:
        tunings = (
            policy.tuning(kind, each.node.name, gpu.model, each.about.labels) for gpu in each.buffer.gpus.values()
        )
        return [tuning.sensitivity * tuning.enabled for tuning in tunings]

    return np.array([[of_node(detector.kind, each) for each in batch] for detector in DETECTORS])


def _per_node(features: dict[str, Floats]) -> list[Readings]:
    values = np.array(list(features.values())).transpose(1, 0, 2)
    rounded = only(np.isfinite(values), values.round(3))
    present = known(rounded)
    lists = np.where(present, rounded, np.array(None)).tolist()
    return [
        dict(compress(zip(features, own, strict=True), has_any))
        for own, has_any in zip(lists, any_of(present).tolist(), strict=True)
    ]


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
        ports=closed.buffer.ports,
        processes=closed.buffer.processes,
        steps=per_process(closed.buffer.steps) or None,
        features=features,
        blind=blind,
    )
