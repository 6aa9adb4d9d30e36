"""A job that ran flat out and now mostly waits.

One that was slow from its start cannot be told from a server with little traffic, and is left alone.
"""

import numpy as np
from pydantic import Field

from gpuvigil.models.core.arrays import Floats, Mask, ewma, known, mean, of_peers, only
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.features.baselines.job import ACTIVE_PCT, WORKING_PCT, JobBaseline
from gpuvigil.models.features.host import bottleneck
from gpuvigil.models.settings import HoldSettings, Seconds
from gpuvigil.schemas.kinds import Action, Kind, Severity

FED_PCT = 80.0
FLAT_OUT_PCT = 90.0
SMOOTHING_SAMPLES = 12
SMOOTHING_S = 90.0
# Training works flat out nearly always, and a server only at its peaks.
TRAINING_SHARE = 0.75
BUSY_S = 120.0
BUSY_SAMPLES = 24
LONGEST_WARM_UP_S = 600.0
# Training is starved from one minute to the next. A server's traffic falls gradually.
SUDDEN_S = 240.0
# Busy ranks that draw less than this share of their working power only wait.
SPINNING_SHARE = 0.45


class InputBoundSettings(HoldSettings):
    kind = Kind.INPUT_BOUND
    has_bounded_score = True

    fire_after_s: Seconds = 780
    resolve_after_s: Seconds = 300
    below_pct: float = Field(60, gt=0, le=FED_PCT)


class InputBound(NodeDetector[InputBoundSettings]):
    settings = InputBoundSettings
    needs = ("utilization_pct", "power_w")
    fire_samples = 12
    columns = {
        "own": Column(),
        "pooled": Column(),
        "warm_up_s": Column(),
        "since_flat_out_s": Column(),
        "is_starving": Column(0),
    }

    def evaluate(self, window: Window, baselines: Baselines, state: GpuState, settings: InputBoundSettings) -> Verdict:
        job, now = baselines.job, window.mean["utilization_pct"]
        # A pause is not starvation, so it neither raises nor lowers the score.
        spins = baselines.power.steady & (window.mean["power_w"] < SPINNING_SHARE * job.working_w)
        saves_the_model = (now < WORKING_PCT) & spins.any(-1, keepdims=True)
        active = only((now >= ACTIVE_PCT) & ~saves_the_model, now)
        ranks = window.same_job | ~window.others
        pooled_samples = window.samples * ranks.sum(-1)
        utilization = _smooth("own", active, window.samples, window, job, state)
        # Together a job's ranks give a far sharper picture than the sparse samples of one.
        of_all = mean(only(ranks, now[:, None, :]))
        pooled = _smooth("pooled", only(of_all >= ACTIVE_PCT, of_all), pooled_samples, window, job, state)

        flat_out = _trains(window, job, state) & (pooled >= FLAT_OUT_PCT)
        since_flat_out_s = np.where(flat_out, 0, state["since_flat_out_s"] + known(active) * window.seconds)
        state["since_flat_out_s"] = since_flat_out_s = only(~job.is_new, since_flat_out_s)
        sudden = since_flat_out_s <= np.maximum(SUDDEN_S, 2 * SMOOTHING_SAMPLES / pooled_samples * window.seconds)
        # One slow loader starves one rank, while the others spin at full utilisation.
        alone = (utilization < settings.below_pct) & (of_peers(window.same_job, utilization, 0.25) >= FLAT_OUT_PCT)
        starts = sudden & ((pooled < settings.below_pct) | alone)
        goes_on = (state["is_starving"] > 0) & (utilization < FED_PCT) & ~job.is_new
        state["is_starving"] = starving = starts | goes_on
        score = np.where(starving, only(known(active), (100 - utilization) / (100 - settings.below_pct)), 0)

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


def _smooth(name: str, now: Floats, samples: Floats | int, window: Window, job: JobBaseline, state: GpuState) -> Floats:
    weight = np.minimum(samples / SMOOTHING_SAMPLES, window.seconds / SMOOTHING_S)
    # It starts with the job's first full window of work, or minutes of compiling would weigh it down.
    state[name] = ewma(only(job.busy_s > 1.5 * window.seconds, state[name]), now, weight)
    return state[name]


def _trains(window: Window, job: JobBaseline, state: GpuState) -> Mask:
    """What a job does before it first gets going, such as compiling, is left out of the share."""
    warm_up_s = only((job.busy_s > 0) & ~job.is_new, np.fmin(state["warm_up_s"], job.partly_busy_s))
    state["warm_up_s"] = warm_up_s
    share = job.busy_s / (job.busy_s + job.partly_busy_s - np.minimum(warm_up_s, LONGEST_WARM_UP_S))
    trains: Mask = (job.busy_s >= np.maximum(BUSY_S, BUSY_SAMPLES * window.interval)) & (share >= TRAINING_SHARE)
    return trains
