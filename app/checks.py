"""The checks that every detector must pass. The built-in ones are tested with the same functions."""

import random
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import TypeVar

from gpuvigil.models.detectors.api import Detector
from gpuvigil.models.detectors.node.plugin import Plugin
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.engine import Engine
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.models.settings import DetectionSettings
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.base import utc
from gpuvigil.schemas.metrics import METRICS
from gpuvigil.schemas.site_metrics import SiteMetric
from gpuvigil.schemas.summaries import SUMMARY_ENTRY
from gpuvigil.schemas.telemetry import Gpu, Telemetry, by_metric
from gpuvigil.schemas.timeline import as_recording

GPUS, FAULTY_GPU = 4, 1
START_S = 1.8e9
SAMPLES_PER_PHASE = 120

Item = TypeVar("Item")
Values = Mapping[str, float]


def check_detector(detector: Detector, *, sound: Values, faulty: Values) -> None:
    """Raises `AssertionError` unless the detector behaves as the engine needs it to.

    `sound` has a healthy GPU's reading for each metric that it needs, and `faulty` those that differ on a faulty one.
    """
    kind = detector.kind
    site_metrics = {name: SiteMetric() for name in detector.needs if name not in METRICS}
    config = DetectionSettings(metrics=site_metrics, detectors={kind: detector.model_dump()})
    registry = Registry(config, [Plugin(type(detector))])
    step_s = max(10, detector.fire_after_s / 30, detector.resolve_after_s / 30)
    phases = (sound, {**sound, **faulty}, sound)
    records = list(_node(lambda n, gpu: phases[n // SAMPLES_PER_PHASE] if gpu == FAULTY_GPU else sound, step_s))

    alerts = _alerts_without_errors(kind, registry, records)
    story = [(alert.state, [subject.gpu for subject in alert.subjects]) for alert in alerts]
    _require(alerts, f"{kind} does not fire on the faulty GPU")
    _require(alerts[0].time > records[SAMPLES_PER_PHASE].time, f"{kind} fires while all GPUs are sound")
    _require(all(gpus == [FAULTY_GPU] for _, gpus in story), f"{kind} names a sound GPU")
    _require(story[-1][0] == "resolved", f"{kind} does not resolve when the GPU is sound again")

    check_batches_and_restores(log_of(records), registry)
    for metric in detector.needs:
        check_blind_without({metric}, kind, records, registry)
    for odd in _odd_readings(sound):
        _alerts_without_errors(kind, registry, odd)


def log_of(records: Sequence[Telemetry]) -> list[Logged]:
    return [Logged(offset, entry) for offset, entry in enumerate(as_recording(records, "checks"))]


def cut(items: Sequence[Item], seed: int, pieces: int) -> list[Sequence[Item]]:
    edges = [0, *sorted(random.Random(seed).sample(range(len(items)), pieces - 1)), len(items)]
    return [items[start:stop] for start, stop in pairwise(edges)]


def check_batches_and_restores(log: Sequence[Logged], registry: Registry) -> None:
    """A worker may be restarted after any record, and must then send the same bytes."""

    def outputs(batches: Sequence[Sequence[Logged]]) -> tuple[list[bytes], list[bytes], list[str]]:
        node_snapshot = fleet_snapshot = None
        summaries, alerts, scores = [], [], []
        for batch in batches:
            node_stage = NodeStage(snapshot=node_snapshot, registry=registry)
            fleet_stage = FleetStage(fleet_snapshot, registry)
            sent = [each.encode() for each in node_stage.process(batch)]
            summaries += sent
            alerts += [alert.encode() for alert in fleet_stage.process(map(SUMMARY_ENTRY.validate_json, sent))]
            scores += [node for page in fleet_stage.scores() for node in page.nodes]
            node_snapshot, fleet_snapshot = node_stage.snapshot(), fleet_stage.snapshot()
        return summaries, alerts, sorted(node.model_dump_json() for node in scores)

    _require(
        outputs(cut(log, seed=0, pieces=25)) == outputs([log]),
        "the output changes when a worker restarts: a result depends on something that is not in the stored state",
    )


def check_blind_without(metrics: Collection[str], kind: str, records: Sequence[Telemetry], registry: Registry) -> None:
    engine = Engine(registry)
    stripped = (
        record.model_copy(
            update={"metrics": {name: record.metrics[name] for name in record.metrics if name not in metrics}}
        )
        for record in records
    )
    fired = {alert.kind for alert in engine.process(as_recording(stripped, "checks"))}
    is_blind = all(blind.get(kind, "").startswith("needs ") for blind in engine.blind.values())
    _require(is_blind and kind not in fired, f"{kind} is not blind without {', '.join(metrics)}")


def _alerts_without_errors(kind: str, registry: Registry, records: Sequence[Telemetry]) -> list[Alert]:
    engine = Engine(registry)
    alerts = engine.process(as_recording(records, "checks"))
    for summary in engine.summaries:
        reason = summary.blind.get(kind, "")
        _require(not reason.startswith("raised "), f"{kind} {reason}")
    return [alert for alert in alerts if alert.kind == kind]


def _odd_readings(sound: Values) -> Iterator[list[Telemetry]]:
    """What real fleets send: a GPU with no peers, zeros, gaps and extremes."""
    rng = random.Random(0)

    def odd(name: str) -> float:
        low, high = (METRICS[name].low, METRICS[name].high) if name in METRICS else (-1e18, 1e18)
        return rng.choice([low, high, 0, sound[name]])

    yield list(_node(lambda n, gpu: sound, 10, gpus=1))
    yield list(_node(lambda n, gpu: {name: odd(name) for name in sound if rng.random() < 0.7}, 10))
    yield list(_node(lambda n, gpu: {name: METRICS[name].low if name in METRICS else 0 for name in sound}, 600))


def _node(readings: Callable[[int, int], Values], step_s: float, gpus: int = GPUS) -> Iterator[Telemetry]:
    described = [Gpu(index=index, uuid=f"GPU-{index}", model="Any GPU", jobs=["1"]) for index in range(gpus)]
    for number in range(3 * SAMPLES_PER_PHASE):
        metrics = by_metric([dict(readings(number, gpu)) for gpu in range(gpus)])
        yield Telemetry(node="node", time=utc(START_S + number * step_s), gpus=described, metrics=metrics)


def _require(holds: object, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)
