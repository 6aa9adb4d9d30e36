"""Memory that is failing. Counts from before gpuvigil first saw a GPU are history, and raise nothing."""

import numpy as np

from gpuvigil.models.core.arrays import Floats, known, only
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, Detector, Patience, Verdict
from gpuvigil.models.detectors.node.conditions import Sign, gravest, recent
from gpuvigil.models.features.baselines import Expected
from gpuvigil.schemas.kinds import Action, Kind, Severity

HOUR_S, WEEK_S = 3600.0, 7 * 86_400.0
# Shorter than an Xid's alert lasts, so that the same error is not reported again when that one ends.
UNCORRECTED_HOLD_S = 1800.0
STORM_PER_HOUR = 1000
SURGE_PER_HOUR = 50
SURGE_TIMES_USUAL = 10
SURGE_WARM_UP_S = 6 * HOUR_S
_QUICKENING = "corrects memory errors ever faster: {hourly:.0f} in the last hour, up from {usual:.1f}"


class MemoryErrors(Detector):
    kind = Kind.MEMORY_ERRORS
    needs = (
        (
            "ecc_uncorrected_total",
            "ecc_corrected_total",
            "remap_failed",
            "remap_pending",
            "remapped_rows_uncorrected_total",
        ),
    )
    patience = Patience(fire_s=0, fire_samples=1, clear_s=600)
    remembers = {
        "uncorrected_at": Remember(),
        "corrected_in_hour": Remember(0),
        "corrected_in_week": Remember(0),
        "watched_s": Remember(0),
    }

    def judge(self, window: Window, expected: Expected, memory: Memory) -> Verdict:
        uncorrected = np.fmax(window.growth["ecc_uncorrected_total"], window.growth["remapped_rows_uncorrected_total"])
        memory["uncorrected_at"] = np.where(uncorrected > 0, window.end, memory["uncorrected_at"])
        has_uncorrected = only(
            known(uncorrected), (window.end - memory["uncorrected_at"] < UNCORRECTED_HOLD_S).astype(float)
        )

        corrected = window.growth["ecc_corrected_total"]
        hourly = recent("corrected_in_hour", corrected, HOUR_S, window, memory)
        weekly = recent("corrected_in_week", corrected, WEEK_S, window, memory)
        watched_s = recent("watched_s", only(known(corrected), window.elapsed), WEEK_S, window, memory)
        usual = np.maximum(weekly - hourly, 0) * HOUR_S / watched_s
        surge = only(watched_s >= SURGE_WARM_UP_S, hourly / np.maximum(SURGE_PER_HOUR, SURGE_TIMES_USUAL * usual))

        def sign(score: Floats, severity: Severity, action: Action, text: str) -> Sign:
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

            return Sign(score, explain)

        # The scores are steps apart, so that accepting one sign leaves the graver ones armed.
        failed, pending = window.latest["remap_failed"], window.latest["remap_pending"]
        storm = np.where(hourly >= STORM_PER_HOUR, 6, hourly / STORM_PER_HOUR)
        return gravest(
            sign(16 * failed, Severity.CRITICAL, Action.REPLACE, "failed to remap a bad memory row"),
            sign(12 * has_uncorrected, Severity.CRITICAL, Action.RESET_GPU, "had an uncorrectable memory error"),
            sign(8 * pending, Severity.WARNING, Action.RESET_GPU, "needs a reset to remap a bad memory row"),
            sign(storm, Severity.WARNING, Action.RESET_GPU, "corrected about {hourly:,.0f} memory errors in an hour"),
            sign(np.minimum(surge, 4), Severity.INFO, Action.WATCH, _QUICKENING),
        )
