"""Runs the engine with each of the anomaly ensemble's models left out in turn, and with each alone."""

from collections.abc import Iterable, Sequence
from itertools import chain
from unittest.mock import patch

from benchmarks.evaluation.added_metrics import SITE_METRICS
from gpuvigil.models.anomaly import ensemble
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.models.settings import DetectionSettings
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.timeline import as_recording

MODELS = ("z-score", "covariance", "trees")
SHIPPED = "all three"
VARIANTS = {
    SHIPPED: MODELS,
    **{f"without the {name}": tuple(each for each in MODELS if each != name) for name in MODELS},
    **{f"the {name} alone": (name,) for name in MODELS},
}


def replay_variants(recordings: Sequence[Iterable[Telemetry]], variants: Iterable[str]) -> dict[str, list[list[Alert]]]:
    """By variant, the alerts of each recording, as if it were replayed alone."""
    registry = Registry(DetectionSettings(metrics=SITE_METRICS))
    playbacks = (
        as_recording((record.model_copy(update={"cluster": str(number)}) for record in records), "evaluation")
        for number, records in enumerate(recordings)
    )
    summaries = NodeStage(registry=registry).process(
        Logged(*each) for each in enumerate(chain.from_iterable(playbacks))
    )
    alerts = {name: [[] for _ in recordings] for name in variants}
    for name, own in alerts.items():
        with _only(VARIANTS[name]):
            for alert in FleetStage(registry=registry).process(summaries):
                own[int(alert.cluster)].append(alert)
    return alerts


def _only(models: Sequence[str]):
    build = ensemble.build_models
    return patch.object(
        ensemble, "build_models", lambda *given: {name: each for name, each in build(*given).items() if name in models}
    )
