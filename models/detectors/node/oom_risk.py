"""Memory that a working job leaks, with the time until it is full.

Full memory is no fault: many jobs fill it on purpose. A caching allocator grows too, but in steps of any size
at any time, which level off. A leak loses the same amount in every iteration, so its rises are alike in size
and in pace, whether they come every second or every hour. A sequential test weighs each rise for one or the other.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, ewma, highest, known, only, otherwise
from gpuvigil.models.core.diagnosis import Diagnosis, duration, measured
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.settings import HoldSettings, Positive, Seconds
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.units import GIB, MIB

# The standard deviation of the logarithm of a rise, or of its pace, around the typical one.
LEAK_SCATTER, ALLOCATOR_SCATTER = 0.2, 1.2
# The share of a leaking job's rises that come from its allocator, which limits what one odd rise can cost.
ODD_SHARE = 0.15
# In log-likelihood. A perfectly regular rise adds about 3.3.
CERTAIN, MOST_EVIDENCE = 14.0, 20.0
# A trend is followed at most this many times as far ahead as it has lasted.
EXTRAPOLATION = 2.0
SHORTEST_LEAK_S = 240.0
HORIZON_RISES = 4


class OomRiskSettings(HoldSettings):
    kind = Kind.OOM_RISK

    fire_after_s: Seconds = 60
    resolve_after_s: Seconds = 300
    horizon_s: Positive = 3600


class OomRisk(NodeDetector[OomRiskSettings]):
    settings = OomRiskSettings
    needs = ("memory_used_bytes", "memory_total_bytes")
    fire_samples = 3
    columns = {
        "floor": Column(),
        "evidence": Column(0),
        "began_at": Column(),
        "rose_at": Column(),
        "typical_rise": Column(),
        "typical_pause": Column(),
        "released_from": Column(0),
    }

    def evaluate(self, window: Window, baselines: Baselines, state: GpuState, settings: OomRiskSettings) -> Verdict:
        evidence_of_leak = _weigh_rise(window, baselines.job.is_new | window.after_gap, state)
        used, total = window.highest["memory_used_bytes"], window.latest["memory_total_bytes"]
        growth = state["typical_rise"] / state["typical_pause"]
        left_s = np.maximum(total - used, 0) / growth
        horizon_s = np.maximum(settings.horizon_s, HORIZON_RISES * state["typical_pause"])
        score = only(known(used) & known(total), np.where(evidence_of_leak >= CERTAIN / 2, horizon_s / left_s, 0))
        lasted_s = window.end - state["began_at"]
        has_lasted = lasted_s >= np.maximum(SHORTEST_LEAK_S, left_s / EXTRAPOLATION)
        # Growth that this job has given back before, as a cache is emptied, is usual up to the same level.
        may_fire = (evidence_of_leak >= CERTAIN) & has_lasted & (used > state["released_from"])

        def explain(at: At) -> Diagnosis:
            text = (
                f"will be out of memory in about {duration(left_s[at])}: {used[at] / GIB:.1f} of "
                f"{total[at] / GIB:.1f} GiB used, and growing by {growth[at] * 60 / MIB:.0f} MiB a minute"
            )
            evidence = measured(
                seconds_left=left_s[at],
                memory_used_bytes=used[at],
                memory_total_bytes=total[at],
                growth_bytes_per_s=growth[at],
            )
            return Diagnosis(Severity.WARNING, Action.CHECK_JOB, text, evidence)

        return Verdict(score, explain, may_fire=may_fire)


def _weigh_rise(window: Window, is_new: Mask, state: GpuState) -> Floats:
    """The evidence of a leak, after this window's change in the lowest use of memory."""
    floor, before = window.derive(_floor), state["evidence"] * ~is_new
    rise, pause = floor - state["floor"], window.end - state["rose_at"]
    typical_rise, typical_pause = only(~is_new, state["typical_rise"]), only(~is_new, state["typical_pause"])
    # A model that is being loaded fills memory steadily too, but computes nothing.
    rose, fell = (rise >= MIB) & ~(window.mean["utilization_pct"] < 10), rise <= -MIB

    # Where every window rises, so must the samples within it. Otherwise the pauses must be alike.
    is_continuous = typical_pause < 1.5 * window.seconds
    pace = np.where(
        is_continuous, window.slope["memory_used_bytes"] / (typical_rise / typical_pause), pause / typical_pause
    )
    by_size = _log_likelihood_ratio(np.where(is_continuous, rise / pause * typical_pause, rise) / typical_rise)
    weight = by_size + _log_likelihood_ratio(pace)
    is_overdue = pause > 1.25 * typical_pause + 0.5 * window.seconds
    # A leak gives nothing back, so a fall cancels as many rises as it undoes.
    odd_rises = np.fmax(fell | is_overdue, -rise / typical_rise * fell)
    change = np.where(rose, weight, 2 * np.log(ODD_SHARE) * odd_rises)
    state["evidence"] = evidence = np.clip(before + change, 0, MOST_EVIDENCE)

    # With no evidence, each rise may be the first of a leak. With some, only a like one refines the typical one.
    learning_rate = np.where(evidence > 0, 0.3 * (by_size > 0), 1)
    state["typical_rise"] = ewma(typical_rise, only(rose, rise), learning_rate)
    state["typical_pause"] = ewma(typical_pause, only(rose, pause), learning_rate)
    state["began_at"] = only(evidence > 0, otherwise(state["began_at"], state["rose_at"] - typical_pause))
    state["rose_at"] = np.where(rose | fell | is_new, window.end, otherwise(state["rose_at"], window.end))
    is_released = (before >= CERTAIN / 2) & (rise < -3 * typical_rise)
    state["released_from"] = np.where(is_released, state["floor"] + 2 * typical_rise, state["released_from"] * ~is_new)
    state["floor"] = np.where((np.abs(rise) < MIB) | np.isnan(floor), state["floor"], floor)
    return evidence


def _floor(samples: Samples) -> Floats:
    """The second lowest sample, so that a cache that is emptied for a moment does not count."""
    return highest(np.sort(samples.series["memory_used_bytes"])[..., :2])


def _log_likelihood_ratio(multiple: Floats) -> Floats:
    """Of a leak against an allocator, for a value that is this multiple of the typical one."""
    squared = otherwise(np.log(multiple) ** 2, np.inf)
    ratio = ALLOCATOR_SCATTER / LEAK_SCATTER * np.exp(squared / 2 * (ALLOCATOR_SCATTER**-2 - LEAK_SCATTER**-2))
    weight: Floats = np.log(ODD_SHARE + (1 - ODD_SHARE) * ratio)
    return weight
