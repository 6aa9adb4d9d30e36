"""Power that swings on one GPU while the other ranks of its job hold steady."""

from gpuvigil.models.core.arrays import known
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import Memory
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, Detector, Patience, Verdict
from gpuvigil.models.features.baselines import Expected
from gpuvigil.schemas.kinds import Action, Kind, Severity


class PowerUnstable(Detector):
    kind = Kind.POWER_UNSTABLE
    needs = ("power_w", "utilization_pct")
    patience = Patience(fire_s=240, fire_samples=30, clear_s=600)

    def judge(self, window: Window, expected: Expected, memory: Memory) -> Verdict:
        power = expected.power

        def explain(at: At) -> Diagnosis:
            text = (
                f"draws unsteady power: it swings by {power.wobble[at]:.0f} W under a load "
                f"that moves its peers by {power.peers_wobble[at]:.0f} W"
            )
            evidence = measured(
                power_swing_w=power.wobble[at], peers_swing_w=power.peers_wobble[at], power_w=window.mean["power_w"][at]
            )
            return Diagnosis(Severity.WARNING, Action.INSPECT, text, evidence)

        return Verdict(
            power.unrest, explain, blind=(~known(power.unrest), "has no two GPUs under the same steady load")
        )
