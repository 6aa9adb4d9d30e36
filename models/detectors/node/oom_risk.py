"""Memory that a working job leaks, with the time until it is full.

Full memory is no fault: many jobs fill it on purpose. Nor is a jump, which is an allocation. A leak is
a long run of like rises in the floor of memory, at a like pace, whether they come every second or
every hour.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, ewma, known, only
from gpuvigil.models.core.diagnosis import Diagnosis, duration, measured
from gpuvigil.models.core.gpu_state import Column, GpuState
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, NodeDetector, Verdict
from gpuvigil.models.features.baselines import Baselines
from gpuvigil.models.settings import HoldSettings, Positive, Seconds
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import GIB, MIB

RISES = 5
UNLIKE = 4.0  # a rise or a pause this many times the typical one ends the run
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
        "rises": Column(0),
        "rose_at": Column(),
        "typical_rise": Column(),
        "typical_pause": Column(),
    }

    def evaluate(self, window: Window, baselines: Baselines, state: GpuState, settings: OomRiskSettings) -> Verdict:
        leaking, growth = _follow_rises(window, state)
        used, total = window.highest["memory_used_bytes"], window.latest["memory_total_bytes"]
        left_s = np.maximum(total - used, 0) / growth
        horizon_s = np.maximum(settings.horizon_s, HORIZON_RISES * state["typical_pause"])
        score = only(known(used) & known(total), np.where(leaking, horizon_s / left_s, 0))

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

        return Verdict(score, explain)


def _follow_rises(window: Window, state: GpuState) -> tuple[Mask, Floats]:
    """Whether memory is leaking, and how many bytes a second."""
    floor = window.lowest["memory_used_bytes"]
    rise, pause = floor - state["floor"], window.end - state["rose_at"]
    typical_rise, typical_pause = state["typical_rise"], state["typical_pause"]
    # A model that is being loaded fills memory steadily too, but computes nothing.
    rose = (rise >= MIB) & ~(window.mean["utilization_pct"] < 10)
    ends = (rise <= -MIB) | (rise > UNLIKE * typical_rise) | (pause > UNLIKE * typical_pause) | window.after_gap
    dwindles = rose & (UNLIKE * rise < typical_rise)

    rises = np.where(ends | dwindles, 0, state["rises"]) + rose
    goes_on = rises > rose
    weight = np.maximum(1 / rises, 0.25)
    typical_rise = ewma(only(goes_on, typical_rise), only(rose, rise), weight)
    typical_pause = ewma(only(goes_on, typical_pause), only(rose & goes_on, pause), weight)

    state["floor"] = np.where((np.abs(rise) < MIB) | np.isnan(floor), state["floor"], floor)
    state["rises"] = rises
    state["rose_at"] = np.where(rose, window.end, only(goes_on, state["rose_at"]))
    state["typical_rise"], state["typical_pause"] = typical_rise, typical_pause
    return (rises >= RISES) & (rose | (pause < 2 * typical_pause)), typical_rise / typical_pause
