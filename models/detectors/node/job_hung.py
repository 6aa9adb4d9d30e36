"""A GPU that is busy by utilisation and near idle by power: a kernel spins, waiting for another rank."""

import numpy as np

from gpuvigil.models.core.arrays import known, only
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.settings import HoldSettings, Seconds
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import MIB

SPINNING_PCT = 90.0
SHARE_OF_WORKING_POWER = 0.45
SHARE_OF_LIMIT = 0.35
FLAT = 0.08
MEMORY_TRAFFIC_PCT = 3.0


class JobHungSettings(HoldSettings):
    kind = Kind.JOB_HUNG
    has_bounded_score = True

    # Ranks also spin while one of them writes a checkpoint or evaluates, which takes minutes.
    fire_after_s: Seconds = 420
    resolve_after_s: Seconds = 60


class JobHung(NodeDetector[JobHungSettings]):
    settings = JobHungSettings
    needs = ("utilization_pct", "power_w")
    fire_samples = 6

    def evaluate(self, window: Window, baselines: Baselines, state: GpuState, settings: JobHungSettings) -> Verdict:
        utilization, draw = window.mean["utilization_pct"], window.mean["power_w"]
        traffic, working_w = window.mean["memory_utilization_pct"], baselines.job.working_w
        fell = (draw < SHARE_OF_WORKING_POWER * working_w) & (baselines.job.busy_s >= 60)
        # A job can hang before it ever worked. A light one looks the same, except that it moves memory.
        never_started = (traffic == 0) & (draw < SHARE_OF_LIMIT * window.latest["power_limit_w"])
        stands_still = (window.spread["power_w"] < FLAT * draw) & ~(window.spread["memory_used_bytes"] > 64 * MIB)
        hung = (utilization >= SPINNING_PCT) & (fell | never_started) & stands_still
        # Where memory traffic is reported, it rules out a hang unless power is down at its idle level.
        hung &= ~(traffic > MEMORY_TRAFFIC_PCT) | (draw < np.fmin(2 * baselines.power.idle, 0.25 * working_w))

        def explain(at: At) -> Diagnosis:
            text = f"looks hung: {utilization[at]:.0f} % busy, yet drawing only {draw[at]:.0f} W"
            if fell[at]:
                text += f" where its job drew {working_w[at]:.0f} W"
            evidence = measured(
                utilization_pct=utilization[at],
                power_w=draw[at],
                working_power_w=working_w[at],
                memory_utilization_pct=traffic[at],
            )
            return Diagnosis(Severity.WARNING, Action.RESTART_JOB, text, evidence)

        return Verdict(only(known(utilization) & known(draw), 2.0 * hung), explain)
