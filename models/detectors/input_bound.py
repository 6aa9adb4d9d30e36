"""A job that ran flat out and now mostly waits.

One that was slow from its start cannot be told from a server with little traffic, and is left alone.
"""

import numpy as np

from gpuvigil.models.arrays import blend, known, only
from gpuvigil.models.baselines import Expected
from gpuvigil.models.baselines.job import ACTIVE_PCT
from gpuvigil.models.detectors.base import At, Detector, Patience, Verdict
from gpuvigil.models.diagnosis import Diagnosis, measured
from gpuvigil.models.memory import Memory, Remember
from gpuvigil.models.window import Window
from gpuvigil.schemas.kinds import Action, Kind, Severity

STARVED_PCT = 60.0
FED_PCT = 80.0
SMOOTHING_SAMPLES = 12
SMOOTHING_S = 90.0
# Training works flat out nearly always, and a server only at its peaks.
TRAINING_SHARE = 0.75
WORKED_S = 120.0
WORKED_SAMPLES = 12
SETTLED_S = 600.0
# Training is starved from one minute to the next. A server's traffic ebbs.
SUDDEN_S = 300.0


class InputBound(Detector):
    kind = Kind.INPUT_BOUND
    needs = ("utilization_pct", "power_w")
    patience = Patience(fire_s=780, fire_samples=12, clear_s=300)
    remembers = {
        "utilization": Remember(),
        "warm_up_s": Remember(),
        "since_flat_out_s": Remember(),
        "is_starving": Remember(0),
    }

    def judge(self, window: Window, expected: Expected, memory: Memory) -> Verdict:
        job, now = expected.job, window.mean["utilization_pct"]
        weight = np.minimum(window.samples / SMOOTHING_SAMPLES, window.seconds / SMOOTHING_S)
        # A pause is no starvation, and says nothing about it.
        active = only(now >= ACTIVE_PCT, now)
        memory["utilization"] = utilization = blend(only(~job.is_new, memory["utilization"]), active, weight)

        # What a job does before it first gets going, such as compiling, is not held against it.
        warm_up_s = np.where(job.worked_s > 0, np.fmin(memory["warm_up_s"], job.dabbled_s), np.nan)
        memory["warm_up_s"] = warm_up_s = only(~job.is_new, warm_up_s)
        share = job.worked_s / (job.worked_s + job.dabbled_s - np.minimum(warm_up_s, SETTLED_S))
        trains = (job.worked_s >= np.maximum(WORKED_S, WORKED_SAMPLES * window.interval)) & (share >= TRAINING_SHARE)
        flat_out = trains & expected.power.steady & (utilization >= 90)
        since_flat_out_s = np.where(flat_out, 0, memory["since_flat_out_s"] + known(active) * window.seconds)
        memory["since_flat_out_s"] = since_flat_out_s = only(~job.is_new, since_flat_out_s)

        sudden = since_flat_out_s <= np.maximum(SUDDEN_S, 8 * window.seconds)
        goes_on = (memory["is_starving"] > 0) & (utilization < FED_PCT) & ~job.is_new
        memory["is_starving"] = starving = goes_on | (sudden & (utilization < STARVED_PCT))
        score = np.where(starving, only(known(active), (100 - utilization) / (100 - STARVED_PCT)), 0)

        def explain(at: At) -> Diagnosis:
            text = f"mostly waits: its job ran flat out, and now keeps it {utilization[at]:.0f} % busy"
            evidence = measured(
                utilization_pct=utilization[at], power_w=window.mean["power_w"][at], working_power_w=job.working_w[at]
            )
            return Diagnosis(Severity.INFO, Action.CHECK_JOB, text, evidence)

        return Verdict(only(known(now), score), explain)
