"""A site's `[[thresholds]]`: a metric that is past a limit in every sample for a while, like Prometheus's `for`."""

from collections.abc import Sequence

import numpy as np

from gpuvigil.models.core.arrays import Floats, any_of, highest, known, only, otherwise
from gpuvigil.models.core.debounce import Hold
from gpuvigil.models.core.diagnosis import Diagnosis, duration, measured
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.detectors.node.conditions import Condition, most_severe
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.settings import DetectorSettings, Threshold
from gpuvigil.schemas.alerts import Evidence


class Thresholds(NodeDetector[DetectorSettings]):
    """All the thresholds of one kind."""

    settings = DetectorSettings

    def __init__(self, thresholds: Sequence[Threshold]) -> None:
        self._thresholds = sorted(thresholds, key=lambda threshold: -threshold.severity.rank)
        self.needs = (tuple(dict.fromkeys(threshold.metric for threshold in thresholds)),)
        self.columns = {_column(threshold): Column() for threshold in thresholds}

    @property
    def kind(self) -> str:
        return self._thresholds[0].kind

    @property
    def category(self) -> str:
        return self._thresholds[0].category

    def hold(self, settings: DetectorSettings) -> Hold:
        """`for_s` is measured from sample to sample, which is finer than the debouncer's windows."""
        return Hold(0, 1, max(threshold.resolve_after_s for threshold in self._thresholds), resolve_samples=1)

    def evaluate(self, window: Window, baselines: Baselines, state: GpuState, settings: DetectorSettings) -> Verdict:
        before = {name: only(~window.after_gap, state[name]) for name in self.columns}
        return most_severe(
            *(self._check(threshold, window, before[_column(threshold)], state) for threshold in self._thresholds)
        )

    def _check(self, threshold: Threshold, window: Window, since_before: Floats, state: GpuState) -> Condition:
        values = window.series[threshold.metric]
        low = -np.inf if threshold.below is None else threshold.below
        high = np.inf if threshold.above is None else threshold.above
        is_past = (values < low) | (values > high)
        # For each sample, the time of the first one past the limit since the last one within it.
        next_past = np.minimum.accumulate(np.where(is_past, window.times, np.inf)[..., ::-1], -1)[..., ::-1]
        restarts = np.where(known(values) & ~is_past, next_past, otherwise(since_before, next_past[..., 0])[..., None])
        since = np.maximum.accumulate(restarts, -1)
        state[_column(threshold)] = only(np.isfinite(since[..., -1]), since[..., -1])

        lasted_s = only(is_past, window.times - since)
        # While it is pending it is neither faulty nor healthy.
        score = np.where(
            highest(lasted_s) >= threshold.for_s,
            # Steps apart, so that a more severe threshold still fires after a milder one was closed by hand.
            10 + 4 * threshold.severity.rank,
            only(any_of(known(values)) & ~any_of(is_past), 0),
        )

        def explain(at: At) -> Diagnosis:
            sample = np.nanargmax(lasted_s[at])
            value, for_s = values[at][sample], lasted_s[at][sample]
            side, limit = ("below", low) if value < low else ("above", high)
            text = f"has {threshold.metric} at {value:g}, {side} {limit:g}" + f" for {duration(for_s)}" * bool(for_s)
            evidence: Evidence = {"metric": threshold.metric, "value": float(value), side: limit}
            runbook = threshold.runbook or f"Find out why {threshold.metric} is {side} {limit:g}, this site's limit."
            return Diagnosis(
                threshold.severity,
                threshold.action,
                text,
                evidence | measured(for_s=for_s),
                since[at][sample],
                self.category,
                runbook,
            )

        return Condition(score, explain)


def _column(threshold: Threshold) -> str:
    """Named for the limits, so that the time starts again when they are changed."""
    return f"since.{threshold.metric}.{threshold.below}.{threshold.above}"
