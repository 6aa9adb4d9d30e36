"""Runs the engine as it is shipped, and with a part of the online models taken away or replaced."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from unittest.mock import patch

import numpy as np

from benchmarks.evaluation.added_metrics import SITE_METRICS
from gpuvigil.models.anomaly import cohort, job_past, online_model
from gpuvigil.models.core.arrays import Floats
from gpuvigil.models.detectors.registry import Registry
from gpuvigil.models.fleet.stage import FleetStage
from gpuvigil.models.node.stage import Logged, NodeStage
from gpuvigil.models.settings import DetectionSettings
from gpuvigil.schemas.alerts import Alert
from gpuvigil.schemas.telemetry import Telemetry
from gpuvigil.schemas.timeline import as_recording

Variants = dict[str, Callable[[], AbstractContextManager[object]]]


def _robust_z_score(settings: object, names: object, reference: Floats) -> online_model.Scorer:
    middle = np.median(reference, 0)
    deviation = np.maximum(1.4826 * np.median(np.abs(reference - middle), 0), 0.01)
    return lambda points: np.abs((points - middle) / deviation).max(-1)


def _untrained(settings, names, reference: Floats, fit=online_model.fit) -> online_model.Scorer:
    return fit(settings, names, reference[:0])


SHIPPED = "As shipped"
OF_JOBS: Variants = {
    SHIPPED: nullcontext,
    "Trees that learn nothing": lambda: patch.object(online_model, "fit", _untrained),
    "A robust z-score in place of the trees": lambda: patch.object(online_model, "fit", _robust_z_score),
    "No model: every state counts as new": lambda: patch.object(job_past.Model, "rarity", lambda *_: 9.0),
}
OF_SIGNALS: Variants = {
    SHIPPED: nullcontext,
    "The cohort learns nothing": lambda: patch.object(cohort.Cohort, "learn", lambda *_, **__: None),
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
        with (OF_JOBS | OF_SIGNALS)[name]():
            for alert in FleetStage(registry=registry, ranks_at_end_only=True).process(summaries):
                own[int(alert.cluster)].append(alert)
    return alerts
