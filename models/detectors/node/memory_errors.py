"""Memory that is failing. Counts from before gpuvigil first saw a GPU are history, and raise nothing."""

import numpy as np

from gpuvigil.models.core.arrays import Floats, known, only
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.detectors.node.conditions import Condition, most_severe, recent
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.features.limits import STORM_PER_HOUR
from gpuvigil.models.settings import HoldSettings, Positive, Seconds
from gpuvigil.schemas.kinds import Action, Kind, Severity

HOUR_S, WEEK_S = 3600.0, 7 * 86_400.0
# Shorter than an Xid's alert lasts, so that the same error is not reported again when that one ends.
UNCORRECTED_HOLD_S = 1800.0
SURGE_TIMES_USUAL = 10
SURGE_WARM_UP_S = 6 * HOUR_S
_SURGE_TEXT = "corrects memory errors ever faster: {hourly:.0f} in the last hour, up from {usual:.1f}"


class MemoryErrorsSettings(HoldSettings):
    kind = Kind.MEMORY_ERRORS

    fire_after_s: Seconds = 0
    resolve_after_s: Seconds = 600
    corrected_per_hour: Positive = STORM_PER_HOUR
    surge_per_hour: Positive = 50


class MemoryErrors(NodeDetector[MemoryErrorsSettings]):
    settings = MemoryErrorsSettings
    needs = (
        (
            "ecc_uncorrected_total",
            "ecc_corrected_total",
            "remap_failed",
            "remap_pending",
            "remapped_rows_uncorrected_total",
        ),
    )
    columns = {
        "uncorrected_at": Column(),
        "corrected_in_hour": Column(0),
        "corrected_in_week": Column(0),
        "watched_s": Column(0),
    }

    def evaluate(
        self, window: Window, baselines: Baselines, state: GpuState, settings: MemoryErrorsSettings
    ) -> Verdict:
        uncorrected = np.fmax(window.growth["ecc_uncorrected_total"], window.growth["remapped_rows_uncorrected_total"])
        state["uncorrected_at"] = np.where(uncorrected > 0, window.end, state["uncorrected_at"])
        has_uncorrected = only(
            known(uncorrected), (window.end - state["uncorrected_at"] < UNCORRECTED_HOLD_S).astype(float)
        )

        corrected = window.growth["ecc_corrected_total"]
        hourly = recent("corrected_in_hour", corrected, HOUR_S, window, state)
        weekly = recent("corrected_in_week", corrected, WEEK_S, window, state)
        watched_s = recent("watched_s", only(known(corrected), window.elapsed), WEEK_S, window, state)
        usual = np.maximum(weekly - hourly, 0) * HOUR_S / watched_s
        surge = only(
            watched_s >= SURGE_WARM_UP_S, hourly / np.maximum(settings.surge_per_hour, SURGE_TIMES_USUAL * usual)
        )

        def condition(score: Floats, severity: Severity, action: Action, text: str) -> Condition:
            def explain(at: At) -> Diagnosis:
                evidence = measured(
                    uncorrected_errors=window.latest["ecc_uncorrected_total"][at],
                    corrected_per_hour=hourly[at],
                    usual_corrected_per_hour=usual[at],
                    rows_remapped_for_uncorrected=window.latest["remapped_rows_uncorrected_total"][at],
                    remap_pending=pending[at],
                    remap_failed=failed[at],
                )
                return Diagnosis(severity, action, text.format(hourly=hourly[at], usual=usual[at]), evidence)

            return Condition(score, explain)

        # The scores are far apart, so that a more severe condition still fires after a milder one was closed by hand.
        failed, pending = window.latest["remap_failed"], window.latest["remap_pending"]
        storm = np.where(hourly >= settings.corrected_per_hour, 6, hourly / settings.corrected_per_hour)
        return most_severe(
            condition(16 * failed, Severity.CRITICAL, Action.REPLACE, "failed to remap a bad memory row"),
            condition(12 * has_uncorrected, Severity.CRITICAL, Action.RESET_GPU, "had an uncorrectable memory error"),
            condition(8 * pending, Severity.WARNING, Action.RESET_GPU, "needs a reset to remap a bad memory row"),
            condition(
                storm, Severity.WARNING, Action.RESET_GPU, "corrected about {hourly:,.0f} memory errors in an hour"
            ),
            condition(np.minimum(surge, 4), Severity.INFO, Action.WATCH, _SURGE_TEXT),
        )
