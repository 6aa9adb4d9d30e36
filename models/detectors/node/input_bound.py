"""A job that ran flat out and now mostly waits.

One that was slow from its start cannot be told from a server with little traffic, and is left alone.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, among, blend, known, mean, only
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, Detector, Patience, Verdict
from gpuvigil.models.features.baselines import Expected
from gpuvigil.models.features.baselines.job import ACTIVE_PCT, JobBaseline
from gpuvigil.models.features.host import bottleneck
from gpuvigil.schemas.kinds import Action, Kind, Severity

STARVED_PCT = 60.0
FED_PCT = 80.0
FLAT_OUT_PCT = 90.0
SMOOTHING_SAMPLES = 12
SMOOTHING_S = 90.0
# Training works flat out nearly always, and a server only at its peaks.
TRAINING_SHARE = 0.75
WORKED_S = 120.0
WORKED_SAMPLES = 24
LONGEST_WARM_UP_S = 600.0
# Training is starved from one minute to the next. A server's traffic ebbs.
SUDDEN_S = 240.0


class InputBound(Detector):
    kind = Kind.INPUT_BOUND
    needs = ("utilization_pct", "power_w")
    patience = Patience(fire_s=780, fire_samples=12, clear_s=300)
    remembers = {
        "own": Remember(),
        "pooled": Remember(),
        "warm_up_s": Remember(),
        "since_flat_out_s": Remember(),
        "is_starving": Remember(0),
    }

    def judge(self, window: Window, expected: Expected, memory: Memory) -> Verdict:
        job, now = expected.job, window.mean["utilization_pct"]
        # A pause is no starvation, and says nothing about it.
        active = only(now >= ACTIVE_PCT, now)
        ranks = window.same_job | ~window.others
        pooled_samples = window.samples * ranks.sum(-1)
        utilization = _smooth("own", active, window.samples, window, job, memory)
        # Together a job's ranks give a far sharper picture than the sparse samples of one.
        of_all = mean(only(ranks, now[:, None, :]))
        pooled = _smooth("pooled", only(of_all >= ACTIVE_PCT, of_all), pooled_samples, window, job, memory)

        flat_out = _trains(window, job, memory) & (pooled >= FLAT_OUT_PCT)
        since_flat_out_s = np.where(flat_out, 0, memory["since_flat_out_s"] + known(active) * window.seconds)
        memory["since_flat_out_s"] = since_flat_out_s = only(~job.is_new, since_flat_out_s)
        sudden = since_flat_out_s <= np.maximum(SUDDEN_S, 2 * SMOOTHING_SAMPLES / pooled_samples * window.seconds)
        # One slow loader starves one rank, while the others spin at full utilisation.
        alone = (utilization < STARVED_PCT) & (among(window.same_job, utilization, 0.25) >= FLAT_OUT_PCT)
        starts = sudden & ((pooled < STARVED_PCT) | alone)
        goes_on = (memory["is_starving"] > 0) & (utilization < FED_PCT) & ~job.is_new
        memory["is_starving"] = starving = starts | goes_on
        score = np.where(starving, only(known(active), (100 - utilization) / (100 - STARVED_PCT)), 0)

        def explain(at: At) -> Diagnosis:
            text = f"mostly waits: its job ran flat out, and now keeps it {utilization[at]:.0f} % busy"
            host = window.hosts[at[0]]
            if short_of := bottleneck([host]):
                text += f"; {short_of[1]}"
            evidence = measured(
                utilization_pct=utilization[at],
                power_w=window.mean["power_w"][at],
                working_power_w=job.working_w[at],
                host_cpu_pct=host.cpu_pct,
                host_iowait_pct=host.iowait_pct,
                host_network_drops_per_s=host.network_drops_per_s,
            )
            return Diagnosis(Severity.INFO, Action.CHECK_JOB, text, evidence)

        return Verdict(only(known(now), score), explain)


def _smooth(name: str, now: Floats, samples: Floats | int, window: Window, job: JobBaseline, memory: Memory) -> Floats:
    weight = np.minimum(samples / SMOOTHING_SAMPLES, window.seconds / SMOOTHING_S)
    # It starts with the job's first full window of work, or minutes of compiling would weigh it down.
    memory[name] = blend(only(job.worked_s > 1.5 * window.seconds, memory[name]), now, weight)
    return memory[name]


def _trains(window: Window, job: JobBaseline, memory: Memory) -> Mask:
    """What a job does before it first gets going, such as compiling, is not held against it."""
    warm_up_s = only((job.worked_s > 0) & ~job.is_new, np.fmin(memory["warm_up_s"], job.dabbled_s))
    memory["warm_up_s"] = warm_up_s
    share = job.worked_s / (job.worked_s + job.dabbled_s - np.minimum(warm_up_s, LONGEST_WARM_UP_S))
    trains: Mask = (job.worked_s >= np.maximum(WORKED_S, WORKED_SAMPLES * window.interval)) & (share >= TRAINING_SHARE)
    return trains
