"""Power that swings on one GPU while the other ranks of its job hold steady."""

import numpy as np

from gpuvigil.models.core.arrays import known
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.features.baselines.power import SWING_OVER_PEERS
from gpuvigil.models.settings import HoldSettings, Seconds
from gpuvigil.schemas.kinds import Action, Kind, Severity


class PowerUnstableSettings(HoldSettings):
    kind = Kind.POWER_UNSTABLE

    fire_after_s: Seconds = 240
    resolve_after_s: Seconds = 600


class PowerUnstable(NodeDetector[PowerUnstableSettings]):
    settings = PowerUnstableSettings
    needs = ("power_w", "utilization_pct")
    fire_samples = 30

    def evaluate(
        self, window: Window, baselines: Baselines, state: GpuState, settings: PowerUnstableSettings
    ) -> Verdict:
        power = baselines.power

        def explain(at: At) -> Diagnosis:
            text = (
                f"draws unsteady power: it swings by {power.swing[at]:.0f} W under a load "
                f"that moves its peers by {power.peers_swing[at]:.0f} W"
            )
            evidence = measured(
                power_swing_w=power.swing[at], peers_swing_w=power.peers_swing[at], power_w=window.mean["power_w"][at]
            )
            return Diagnosis(Severity.WARNING, Action.INSPECT, text, evidence)

        # A normal sample's interquartile range has a standard error of 1.17 times itself, over root n.
        # This is that error for a swing at the threshold.
        error = 1.17 / np.sqrt(window.samples) * (1 + 1 / SWING_OVER_PEERS) * np.ones(window.shape)
        blind = ~known(power.excess_swing), "has no two GPUs under the same steady load"
        return Verdict(power.excess_swing, explain, blind, standard_error=error)
