"""A GPU that a job holds and has not used for a long time.

An inference server holds its memory and waits by design. It is recognised by working in bursts, or
by claiming nearly all of the memory as a pool.
"""

import numpy as np

from gpuvigil.models.core.arrays import known, only
from gpuvigil.models.core.debounce import Hold
from gpuvigil.models.core.diagnosis import Diagnosis, duration, measured
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.features.baselines.job import ACTIVE_PCT
from gpuvigil.models.settings import HoldSettings, Positive, Seconds
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import GIB

# Sparse samples can miss short bursts for a long time.
IDLE_SAMPLES = 24
POOL_SHARE = 0.85
SERVER_BURSTS = 3


class IdleAllocatedSettings(HoldSettings):
    kind = Kind.IDLE_ALLOCATED
    has_bounded_score = True

    fire_after_s: Positive = 3600
    resolve_after_s: Seconds = 120


class IdleAllocated(NodeDetector[IdleAllocatedSettings]):
    settings = IdleAllocatedSettings
    needs = ("utilization_pct", "memory_used_bytes")
    columns = {"idle_s": Column(0), "bursts": Column(0)}
    # Staying idle for longer is no new fault, and must not reopen an alert that was closed by hand.
    max_score = 1.5

    def hold(self, settings: IdleAllocatedSettings) -> Hold:
        """The score already measures time."""
        return super().hold(settings)._replace(fire_s=0)

    def evaluate(
        self, window: Window, baselines: Baselines, state: GpuState, settings: IdleAllocatedSettings
    ) -> Verdict:
        job, used = baselines.job, window.mean["memory_used_bytes"]
        peak = window.highest["utilization_pct"]
        idle = job.present & (peak < ACTIVE_PCT)
        state["idle_s"] = idle_s = (state["idle_s"] * ~(job.is_new | window.after_gap) + window.seconds) * idle
        bursts = (peak >= ACTIVE_PCT) & ~baselines.power.steady
        state["bursts"] = state["bursts"] * ~job.is_new + bursts

        works_in_bursts = state["bursts"] >= SERVER_BURSTS
        has_pool = used >= POOL_SHARE * window.latest["memory_total_bytes"]
        serves = (works_in_bursts | has_pool) & (job.busy_s <= 3 * job.partly_busy_s)
        # Requests are not spread evenly, so if one of a job's GPUs looks like a server, all count as one.
        serves |= (window.same_job & serves[:, None, :]).any(-1)
        limit_s = np.maximum(settings.fire_after_s, IDLE_SAMPLES * window.interval)
        score = idle_s / limit_s * ~serves

        def explain(at: At) -> Diagnosis:
            holding = f"{used[at] / GIB:.0f} GiB of its memory" if used[at] >= GIB else "it"
            text = f"has been idle for {duration(idle_s[at])}, while a job holds {holding}"
            evidence = measured(idle_s=idle_s[at], memory_used_bytes=used[at], power_w=window.mean["power_w"][at])
            return Diagnosis(Severity.INFO, Action.CHECK_JOB, text, evidence, onset=window.end[at] - idle_s[at])

        return Verdict(only(known(peak) & known(used), score), explain)
