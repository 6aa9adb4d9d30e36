"""Runs the node detectors on one batch of windows, and starts, escalates and ends findings by their scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuvigil.models.alerts.causes import causes_of, still_explains
from gpuvigil.models.core.arrays import Floats, Mask, any_of, only, otherwise
from gpuvigil.models.core.debounce import Hold
from gpuvigil.models.core.diagnosis import Diagnosis, with_present_subjects
from gpuvigil.models.core.gpu_state import GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import NodeDetector, Verdict
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.node.debouncing import Outcome, debounce_all, weigh_evidence
from gpuvigil.models.node.node import ClosedWindow
from gpuvigil.models.node.window_state import Rows, owner_of
from gpuvigil.models.policy import Policy
from gpuvigil.models.settings import DetectorSettings
from gpuvigil.schemas.kinds import Action, Severity
from gpuvigil.schemas.summaries import Finding


class Scored(NamedTuple):
    """The verdicts and debounced outcomes of one batch, by detector."""

    verdicts: list[Verdict]
    scores: Floats
    outcome: Outcome


class Scorer:
    def __init__(self, layout: Rows, policy: Policy) -> None:
        self._layout, self._policy = layout, policy
        self._detectors = detectors = list(layout.detectors.values())
        self._settings = [policy.default_tuning(detector.kind).settings for detector in detectors]
        holds = np.array([detector.hold(own) for detector, own in zip(detectors, self._settings, strict=True)])
        self._holds = holds[:, None, None, :]
        self._max_scores = np.array([detector.max_score for detector in detectors])[:, None, None]
        self._needs_like_load = np.array([detector.needs_like_load for detector in detectors])[:, None, None]

    def score(self, batch: Sequence[ClosedWindow], window: Window, baselines: Baselines, rows: Floats) -> Scored:
        if self._policy.has_rules:
            tuned = [self._run_with_rules(detector, batch, window, baselines, rows) for detector in self._detectors]
            verdicts = [verdict for verdict, _, _ in tuned]
            gains, holds = np.array([gain for _, gain, _ in tuned]), np.array([hold for _, _, hold in tuned])
        else:
            pairs = zip(self._detectors, self._settings, strict=True)
            verdicts = [self._run(detector, settings, window, baselines, rows) for detector, settings in pairs]
            gains, holds = np.ones(1), self._holds
        scores = np.minimum(
            only(gains > 0, np.array([verdict.score for verdict in verdicts]) * gains), self._max_scores
        )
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
        fires |= is_standing & (scores >= 1) & np.array([window.buffer.is_snapshot for window in batch])[:, None]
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
        """Runs a detector once for each set of settings in use. Returns its verdict, and each GPU's gain and hold."""
        tunings = [
            [self._policy.tuning(detector.kind, window, gpu) for gpu in window.buffer.gpus.values()] for window in batch
        ]
        variants: list[DetectorSettings] = []
        for settings in {id(tuning.settings): tuning.settings for own in tunings for tuning in own}.values():
            variants += [settings] * (settings not in variants)
        chosen = np.array([[variants.index(tuning.settings) for tuning in own] for own in tunings])
        gains = np.array([[tuning.gain for tuning in own] for own in tunings])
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

    blind = [verdict.blind for verdict in verdicts if verdict.blind]
    return Verdict(
        score=pick([verdict.score for verdict in verdicts]),
        explain=lambda at: verdicts[chosen[at]].explain(at),
        blind=(pick([mask for mask, _ in blind]), blind[0][1]) if len(blind) == len(verdicts) else None,
        errors={at: why for n, verdict in enumerate(verdicts) for at, why in verdict.errors.items() if chosen[at] == n},
        standard_error=pick([verdict.standard_error for verdict in verdicts]),
        may_fire=pick([verdict.may_fire for verdict in verdicts]),
        is_standing=pick([verdict.is_standing for verdict in verdicts]),
    )


def update_findings(batch: list[ClosedWindow], kinds: list[str], scored: Scored) -> None:
    for window in batch:
        if window.owner.windows.findings:
            window.owner.windows.findings = with_present_subjects(window.owner.windows.findings, window.buffer.gpus)
    held = {kind for window in batch for kind, _ in window.owner.windows.findings}
    for number, fires in enumerate(any_of(scored.outcome.fires, (1, 2)).tolist()):
        if fires or kinds[number] in held:
            suspected = dict(zip(kinds[:number], scored.outcome.faulty, strict=False))
            own = Outcome(*(field[number] for field in scored.outcome))
            _update_kind(batch, kinds[number], scored.verdicts[number], own, suspected)


def _update_kind(
    batch: list[ClosedWindow], kind: str, verdict: Verdict, outcome: Outcome, suspected: dict[str, Mask]
) -> None:
    """`suspected` has the GPUs that the detectors before this one found faulty in this window."""
    for place, each in enumerate(batch):
        windows = each.owner.windows
        if windows.findings:
            for slot in np.flatnonzero(outcome.resolves[place]).tolist():
                key = windows.keys[slot]
                # A symptom that ends while its cause still holds is probably only masked, so it stays.
                if not any((cause, key) in windows.findings for cause in causes_of(kind).on_the_gpu):
                    windows.findings.pop((kind, key), None)

    for place in np.flatnonzero(outcome.fires.any(-1)).tolist():
        closed = batch[place]
        findings, keys = closed.owner.windows.findings, closed.owner.windows.keys
        diagnoses = {slot: verdict.explain((place, slot)) for slot in np.flatnonzero(outcome.fires[place]).tolist()}
        own_suspected = {cause: mask[place] for cause, mask in suspected.items()}
        # A symptom starts no alert of its own. It is still added if its node has an alert of that kind.
        if any(found == kind for found, _ in findings) or not all(
            _is_symptom(kind, diagnosis, closed, slot, own_suspected) for slot, diagnosis in diagnoses.items()
        ):
            for slot, diagnosis in diagnoses.items():
                earlier = findings.get((kind, keys[slot]))
                if not earlier or _is_worse(diagnosis, earlier):
                    since = diagnosis.onset or np.fmin(outcome.since[place, slot], closed.buffer.times[0])
                    finding = diagnosis.as_finding(kind, closed.node, closed.buffer.gpus[keys[slot]], since)
                    kept = {"since": earlier.since, "jobs": earlier.jobs} if earlier else {}
                    findings[kind, keys[slot]] = finding.model_copy(update=kept)


def _is_worse(diagnosis: Diagnosis, earlier: Finding) -> bool:
    now, before = ((each.severity.rank, each.action == Action.REPLACE) for each in (diagnosis, earlier))
    return now > before


def _is_symptom(kind: str, diagnosis: Diagnosis, closed: ClosedWindow, slot: int, suspected: dict[str, Mask]) -> bool:
    """A cause never inhibits a symptom that is more severe than itself."""
    causes, own_key = causes_of(kind), closed.owner.windows.keys[slot]
    for (cause, key), finding in (closed.facts | closed.owner.windows.findings).items():
        applies = cause in causes.on_the_node or (cause in causes.on_the_gpu and key == own_key)
        applies &= still_explains(finding, diagnosis.action, closed.time, on_its_gpu=key == own_key)
        if applies and finding.severity.rank >= diagnosis.severity.rank:
            return True
    return diagnosis.severity is not Severity.CRITICAL and any(
        (cause in causes.on_the_gpu and mask[slot]) or (cause in causes.on_the_node and mask.any())
        for cause, mask in suspected.items()
    )
