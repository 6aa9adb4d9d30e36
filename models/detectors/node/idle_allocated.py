"""A GPU that a job holds and has not used for a long time.

An inference server holds its memory and waits by design. It gives itself away by working in bursts, or
by claiming nearly all of the memory as a pool.
"""

import numpy as np

from gpuvigil.models.core.arrays import known, only
from gpuvigil.models.core.diagnosis import Diagnosis, duration, measured
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, Detector, Patience, Verdict
from gpuvigil.models.features.baselines import Expected
from gpuvigil.models.features.baselines.job import ACTIVE_PCT
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import GIB

IDLE_S = 3600.0
# Sparse samples can miss short bursts for a long time.
IDLE_SAMPLES = 24
POOL_SHARE = 0.85
SERVER_BURSTS = 3


class IdleAllocated(Detector):
    kind = Kind.IDLE_ALLOCATED
    needs = ("utilization_pct", "memory_used_bytes")
    patience = Patience(fire_s=0, fire_samples=1, clear_s=120)
    remembers = {"idle_s": Remember(0), "bursts": Remember(0)}

    def judge(self, window: Window, expected: Expected, memory: Memory) -> Verdict:
        job, used = expected.job, window.mean["memory_used_bytes"]
        peak = window.highest["utilization_pct"]
        idle = job.present & (peak < ACTIVE_PCT)
        memory["idle_s"] = idle_s = (memory["idle_s"] * ~(job.is_new | window.after_gap) + window.seconds) * idle
        bursts = (peak >= ACTIVE_PCT) & ~expected.power.steady
        memory["bursts"] = memory["bursts"] * ~job.is_new + bursts

        works_in_bursts = memory["bursts"] >= SERVER_BURSTS
        has_pool = used >= POOL_SHARE * window.latest["memory_total_bytes"]
        serves = (works_in_bursts | has_pool) & (job.worked_s <= 3 * job.dabbled_s)
        # Requests are not spread evenly, so any of a job's GPUs can speak for the rest.
        serves |= (window.same_job & serves[:, None, :]).any(-1)
        patience_s = np.maximum(IDLE_S, IDLE_SAMPLES * window.interval)
        score = np.minimum(idle_s / patience_s, 1.5) * ~serves

        def explain(at: At) -> Diagnosis:
            holding = f"{used[at] / GIB:.0f} GiB of its memory" if used[at] >= GIB else "it"
            text = f"has been idle for {duration(idle_s[at])}, while a job holds {holding}"
            evidence = measured(idle_s=idle_s[at], memory_used_bytes=used[at], power_w=window.mean["power_w"][at])
            return Diagnosis(Severity.INFO, Action.CHECK_JOB, text, evidence, onset=window.end[at] - idle_s[at])

        return Verdict(only(known(peak) & known(used), score), explain)
