"""A fan whose speed oscillates: a peak in the spectrum of its speed, with none in the power that heats the GPU.

It sees periods from a quarter of a window to four windows: 8 s to 2 min with dense samples.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, centred, known, lowest, only, otherwise
from gpuvigil.models.core.diagnosis import Diagnosis, duration, measured
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.settings import HoldSettings, Percent, Seconds
from gpuvigil.schemas.kinds import Action, Kind, Severity

POINTS_PER_WINDOW = 8
POINTS = 12 * POINTS_PER_WINDOW
FEWEST_CYCLES = 3
PURITY = 0.5  # the share of the fan's movement that the peak must hold
# A fan crosses its whole range as power does, so a smaller swing of power cannot be the cause.
EXPLAINING_SWING = 0.5
STOPPED_PCT, FAN_STOPS_BELOW_C = 15.0, 70.0
_TAPER = np.hanning(POINTS)


class FanUnstableSettings(HoldSettings):
    kind = Kind.FAN_UNSTABLE

    fire_after_s: Seconds = 240
    resolve_after_s: Seconds = 600
    amplitude_pct: Percent = 4


class FanUnstable(NodeDetector[FanUnstableSettings]):
    settings = FanUnstableSettings
    needs = ("fan_pct", "power_w")
    fire_samples = 24
    columns = {"fan_pct": Column(width=POINTS), "power_w": Column(width=POINTS)}

    def evaluate(self, window: Window, baselines: Baselines, state: GpuState, settings: FanUnstableSettings) -> Verdict:
        has_fan = window.has("fan_pct")
        if not has_fan.any():
            return Verdict.nothing(window)
        speeds = _extend("fan_pct", window, state)
        fan = _spectrum(speeds)
        load = _spectrum(_extend("power_w", window, state)) * (100 / baselines.power.ceiling[..., None])

        peak = otherwise(fan, 0).argmax(-1)
        near_peak = np.abs(np.arange(fan.shape[-1]) - peak[..., None]) <= 1
        amplitude, load_amplitude = (fan * near_peak).max(-1), (load * near_peak).max(-1)
        purity = otherwise((fan**2 * near_peak).sum(-1) / (fan**2).sum(-1), 0)
        score = amplitude / settings.amplitude_pct * (purity >= PURITY)
        explained = (score >= 0.5) & ~(load_amplitude < EXPLAINING_SWING * amplitude)
        score = only(has_fan & ~explained & ~stops_by_design(lowest(speeds), window), score)

        def explain(at: At) -> Diagnosis:
            period_s = POINTS / POINTS_PER_WINDOW * window.seconds[at] / (peak[at] + FEWEST_CYCLES)
            text = (
                f"has a fan that hunts: {window.mean['fan_pct'][at]:.0f} ± {amplitude[at]:.0f} % "
                f"every {duration(period_s)}, which its load does not explain"
            )
            evidence = measured(fan_pct=window.mean["fan_pct"][at], amplitude_pct=amplitude[at], period_s=period_s)
            return Diagnosis(Severity.WARNING, Action.INSPECT, text, evidence)

        return Verdict(score, explain, blind=(~known(amplitude), "is still learning"))


def stops_by_design(fan_pct: Floats, window: Window) -> Mask:
    """Desktop cards stop their fans when they are cool, and start them again a few degrees higher."""
    return (fan_pct < STOPPED_PCT) & ~(window.highest["temperature_c"] > FAN_STOPS_BELOW_C)


def _extend(metric: str, window: Window, state: GpuState) -> Floats:
    """The recent history, with this window resampled onto its end. Kept only for GPUs that have a fan."""
    starts = np.arange(POINTS_PER_WINDOW) * window.samples // POINTS_PER_WINDOW
    lengths = np.maximum(np.diff(starts, append=window.samples), 1)
    samples = otherwise(window.series[metric], window.mean[metric][..., None])
    earlier = only(~window.after_gap[..., None], state[metric][..., POINTS_PER_WINDOW:])
    history = np.concatenate([earlier, np.add.reduceat(samples, starts, -1) / lengths], -1)
    state[metric] = np.where(window.has("fan_pct")[..., None], history, state[metric])
    return history


def _spectrum(history: Floats) -> Floats:
    """The amplitude at each frequency that fits often enough to be called an oscillation."""
    amplitudes: Floats = np.abs(np.fft.rfft(centred(history) * _TAPER)) * 2 / _TAPER.sum()
    return amplitudes[..., FEWEST_CYCLES:]
