"""Runs the node detectors on one batch of windows, each GPU with the settings that apply to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, only, otherwise
from gpuvigil.models.core.debounce import Hold
from gpuvigil.models.core.gpu_state import GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import NodeDetector, Verdict
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.node.debouncing import Outcome, debounce_all, weigh_evidence
from gpuvigil.models.node.node import ClosedWindow
from gpuvigil.models.node.window_state import Rows, owner_of
from gpuvigil.models.policy import Policy
from gpuvigil.models.settings import DetectorSettings


class Scored(NamedTuple):
    """By detector."""

    verdicts: list[Verdict]
    scores: Floats
    outcome: Outcome


class Scorer:
    def __init__(self, layout: Rows, policy: Policy) -> None:
        self._layout, self._policy = layout, policy
        self._detectors = detectors = list(layout.detectors.values())
        self._settings = [policy.default_tuning(each.kind).settings for each in detectors]
        holds = np.array([each.hold(own) for each, own in zip(detectors, self._settings, strict=True)])
        self._holds = holds[:, None, None, :]
        self._max_scores = np.array([each.max_score for each in detectors])[:, None, None]
        self._needs_like_load = np.array([each.needs_like_load for each in detectors])[:, None, None]

    def score(self, batch: Sequence[ClosedWindow], window: Window, baselines: Baselines, rows: Floats) -> Scored:
        if self._policy.has_rules:
            tuned = [self._run_with_rules(each, batch, window, baselines, rows) for each in self._detectors]
            verdicts = [verdict for verdict, _, _ in tuned]
            gains, holds = np.array([gain for _, gain, _ in tuned]), np.array([hold for _, _, hold in tuned])
        else:
            pairs = zip(self._detectors, self._settings, strict=True)
            verdicts = [self._run(each, settings, window, baselines, rows) for each, settings in pairs]
            gains, holds = np.ones(1), self._holds
        scores = np.minimum(only(gains > 0, np.array([each.score for each in verdicts]) * gains), self._max_scores)
        errors, may_fire = np.full(scores.shape, np.nan), np.ones(scores.shape, bool)
        is_standing = np.zeros(scores.shape, bool)
        for number, each in enumerate(verdicts):
            if each.is_standing is not None:
                is_standing[number] = each.is_standing
            if each.standard_error is not None:
                errors[number] = otherwise(each.standard_error, 0)
            if each.may_fire is not None:
                may_fire[number] = each.may_fire
        state = self._layout.debouncers(rows)
        steadied, is_certain = weigh_evidence(scores, errors * gains, state)
        outcome = debounce_all(steadied, Hold(*holds.transpose(3, 0, 1, 2)), self._needs_like_load, window, state)
        fires, resolves = outcome.fires & is_certain & may_fire, outcome.resolves | (gains == 0)
        fires |= is_standing & (scores >= 1) & np.array([each.buffer.is_snapshot for each in batch])[:, None]
        return Scored(verdicts, scores, outcome._replace(fires=fires, resolves=resolves))

    def _run(
        self,
        detector: NodeDetector[Any],
        settings: DetectorSettings,
        window: Window,
        baselines: Baselines,
        rows: Floats,
    ) -> Verdict:
        return detector.evaluate(window, baselines, GpuState(self._layout, rows, owner_of(detector.kind)), settings)

    def _run_with_rules(
        self,
        detector: NodeDetector[Any],
        batch: Sequence[ClosedWindow],
        window: Window,
        baselines: Baselines,
        rows: Floats,
    ) -> tuple[Verdict, Floats, Floats]:
        """Its verdict, and each GPU's gain and hold. It runs once for each set of settings that is in use."""
        tunings = [
            [self._policy.tuning(detector.kind, each, gpu) for gpu in each.buffer.gpus.values()] for each in batch
        ]
        variants: list[DetectorSettings] = []
        for settings in {id(each.settings): each.settings for own in tunings for each in own}.values():
            variants += [settings] * (settings not in variants)
        chosen = np.array([[variants.index(each.settings) for each in own] for own in tunings])
        gains = np.array([[each.gain for each in own] for own in tunings])
        holds = np.array([detector.hold(settings) for settings in variants])[chosen]

        verdicts = []
        for number, settings in enumerate(variants):
            # A copy, so that the GPUs with other settings keep their state for their own run.
            own_rows = rows.copy() if len(variants) > 1 else rows
            verdicts.append(self._run(detector, settings, window, baselines, own_rows))
            np.copyto(rows, own_rows, where=(chosen == number)[..., None])
        return _merged(verdicts, chosen) if len(verdicts) > 1 else verdicts[0], gains, holds


def _merged(verdicts: list[Verdict], chosen: Any) -> Verdict:
    """For each GPU, the verdict whose number `chosen` has."""

    def pick(arrays: list[Any]) -> Any:
        return None if arrays[0] is None else np.take_along_axis(np.array(arrays), chosen[None], 0)[0]

    blind = [each.blind for each in verdicts if each.blind]
    return Verdict(
        score=pick([each.score for each in verdicts]),
        explain=lambda at: verdicts[chosen[at]].explain(at),
        blind=(pick([mask for mask, _ in blind]), blind[0][1]) if len(blind) == len(verdicts) else None,
        errors={at: why for n, each in enumerate(verdicts) for at, why in each.errors.items() if chosen[at] == n},
        standard_error=pick([each.standard_error for each in verdicts]),
        may_fire=pick([each.may_fire for each in verdicts]),
        is_standing=pick([each.is_standing for each in verdicts]),
    )
