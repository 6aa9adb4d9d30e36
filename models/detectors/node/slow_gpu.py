"""A busy GPU whose clock is held well below what its peers, or it itself, reach."""

import numpy as np

from gpuvigil.models.core.arrays import known, of_peers, only
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.detectors.node.overheating import THERMAL_SLOWDOWN
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.settings import HoldSettings, Percent, Seconds
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import ClockEvent

LOWERED_LIMIT = 0.15


class SlowGpuSettings(HoldSettings):
    kind = Kind.SLOW_GPU

    fire_after_s: Seconds = 120
    resolve_after_s: Seconds = 300
    # Sound chips at one power cap differ by up to about 8 %.
    slower_by_pct: Percent = 13


class SlowGpu(NodeDetector[SlowGpuSettings]):
    settings = SlowGpuSettings
    needs = ("sm_clock_mhz", "utilization_pct")
    fire_samples = 12
    needs_like_load = True
    columns = {"usual_limit": Column()}
    relearns = ("clock", Kind.SLOW_GPU)

    def evaluate(self, window: Window, baselines: Baselines, state: GpuState, settings: SlowGpuSettings) -> Verdict:
        clock = baselines.clock
        busy = known(clock.actual)
        braked = only(busy, window.share_with(ClockEvent.POWER_BRAKE))

        limit = window.latest["power_limit_w"]
        state["usual_limit"] = np.fmax(state["usual_limit"], limit)
        usual_limit = np.fmax(state["usual_limit"], of_peers(window.same_model, limit, 0.75))
        # A limit matters only while the GPU runs into it.
        lowered = only(busy & (window.mean["power_w"] > 0.9 * limit), 1 - limit / usual_limit)

        allowed, reported = settings.slower_by_pct / 100, np.fmax(2 * braked, lowered / LOWERED_LIMIT)
        score = np.fmax(clock.shortfall / allowed, reported)
        # What the driver reports is exact.
        error = np.where(reported >= 1, 0, clock.shortfall_error / allowed)
        # A clock that heat holds down belongs on the thermal alert.
        score = only(~(window.share_with(THERMAL_SLOWDOWN) >= 0.5), score)

        def explain(at: At) -> Diagnosis:
            text = f"runs at {clock.actual[at]:.0f} MHz under load"
            if clock.shortfall[at] > 0.02:
                whose = "its peers'" if clock.expected[at] == clock.peers[at] else "its usual"
                below = 1 - clock.actual[at] / clock.expected[at]
                text += f", {below * 100:.0f} % below {whose} {clock.expected[at]:.0f} MHz"
            if braked[at] >= 0.5:
                text += ": the power brake is on"
            elif lowered[at] >= LOWERED_LIMIT / 2:
                text += f": its power limit is {limit[at]:.0f} W, not {usual_limit[at]:.0f} W"
            evidence = measured(
                sm_clock_mhz=clock.actual[at],
                expected_clock_mhz=clock.expected[at],
                power_w=window.mean["power_w"][at],
                power_limit_w=limit[at],
                power_brake_share=braked[at],
                temperature_c=window.mean["temperature_c"][at],
            )
            return Diagnosis(Severity.WARNING, Action.INSPECT, text, evidence)

        blind = ~known(score), "has no load to judge, or nothing yet to compare it with"
        return Verdict(score, explain, blind, standard_error=error)
