"""Memory that is failing. What the GPU reports of its present state counts from the first sample.

A lifetime count is history, so only its growth counts.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, known, only, otherwise
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.detectors.node.conditions import Condition, most_severe, recent
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.features.limits import STORM_PER_HOUR
from gpuvigil.models.settings import HoldSettings, Positive, Seconds
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.units import HOUR_S, WEEK_S

# For this long an uncorrectable error is critical. After that, it is a warning until the GPU is reset.
UNCORRECTED_HOLD_S = 1800.0
# NVIDIA takes a GPU back at 60 retired pages, and it can retire only 64.
NEARLY_ALL_PAGES = 55
SURGE_TIMES_USUAL = 10
SURGE_WARM_UP_S = 6 * HOUR_S
_UNCORRECTED = ("ecc_uncorrected_total", "ecc_uncorrected_lifetime_total", "remapped_rows_uncorrected_total")
_SRAM_TEXT = "has had more uncorrectable errors in its SRAM than NVIDIA allows"
_PAGES_TEXT = "has retired {pages:.0f} bad memory pages, of the 64 that it can"
_RETIRING_TEXT = "needs a reset to retire a bad memory page"
_NOT_RESET_TEXT = "has had an uncorrectable memory error, and no reset since"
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
            "ecc_uncorrected_lifetime_total",
            "ecc_corrected_lifetime_total",
            "retired_pages",
            "retirement_pending",
            "sram_threshold_exceeded",
        ),
    )
    also_uses = ("ecc_uncorrected_total", "ecc_corrected_total", "remap_failed", "remap_pending")
    columns = {
        "uncorrected_at": Column(),
        "corrected_in_hour": Column(0),
        "corrected_in_week": Column(0),
        "watched_s": Column(0),
    }

    def evaluate(
        self, window: Window, baselines: Baselines, state: GpuState, settings: MemoryErrorsSettings
    ) -> Verdict:
        uncorrected = np.fmax.reduce([window.growth[name] for name in _UNCORRECTED])
        before = only(~window.was_reset, state["uncorrected_at"])
        state["uncorrected_at"] = np.where(uncorrected > 0, window.end, before)
        has_uncorrected = only(
            known(uncorrected), (window.end - state["uncorrected_at"] < UNCORRECTED_HOLD_S).astype(float)
        )

        corrected = window.corrected_errors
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
                    retired_pages=pages[at],
                )
                words = text.format(hourly=hourly[at], usual=usual[at], pages=pages[at])
                return Diagnosis(severity, action, words, evidence)

            return Condition(score, explain, is_standing=True)

        # The scores are far apart, so that a more severe condition still fires after a milder one was closed by hand.
        failed, pending = window.latest["remap_failed"], window.latest["remap_pending"]
        pages = window.latest["retired_pages"]
        # A source with lifetime counts alone may still tell whether the remapping waits for a reset.
        unrepaired = only(known(uncorrected), (known(state["uncorrected_at"]) & (pending != 0)).astype(float))
        since_reset = otherwise(window.latest["ecc_uncorrected_total"], unrepaired)
        storm = np.where(hourly >= settings.corrected_per_hour, 6, hourly / settings.corrected_per_hour)
        return most_severe(
            condition(16 * failed, Severity.CRITICAL, Action.REPLACE, "failed to remap a bad memory row"),
            condition(16 * window.latest["sram_threshold_exceeded"], Severity.CRITICAL, Action.REPLACE, _SRAM_TEXT),
            condition(14 * has_uncorrected, Severity.CRITICAL, Action.RESET_GPU, "had an uncorrectable memory error"),
            condition(12 * np.sign(pages // NEARLY_ALL_PAGES), Severity.WARNING, Action.REPLACE, _PAGES_TEXT),
            condition(10 * pending, Severity.WARNING, Action.RESET_GPU, "needs a reset to remap a bad memory row"),
            condition(10 * window.latest["retirement_pending"], Severity.WARNING, Action.RESET_GPU, _RETIRING_TEXT),
            condition(8 * np.sign(since_reset), Severity.WARNING, Action.RESET_GPU, _NOT_RESET_TEXT),
            condition(
                storm, Severity.WARNING, Action.RESET_GPU, "corrected about {hourly:,.0f} memory errors in an hour"
            ),
            condition(np.minimum(surge, 4), Severity.INFO, Action.WATCH, _SURGE_TEXT),
        )
