"""Memory that a working job leaks, with the time until it is full.

Full memory is no fault: many jobs fill it on purpose. Nor is a jump, which is an allocation. A leak is
a long run of like rises in the floor of memory, at a like pace, whether they come every second or
every hour.
"""

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask, blend, known, only
from gpuvigil.models.core.diagnosis import Diagnosis, duration, measured
from gpuvigil.models.core.gpu_state import Memory, Remember
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, Detector, Patience, Verdict
from gpuvigil.models.features.baselines import Expected
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import GIB, MIB

RISES = 5
UNLIKE = 4.0  # a rise or a pause this many times the typical one ends the run
HORIZON_S = 3600.0
HORIZON_RISES = 4


class OomRisk(Detector):
    kind = Kind.OOM_RISK
    needs = ("memory_used_bytes", "memory_total_bytes")
    patience = Patience(fire_s=60, fire_samples=3, clear_s=300)
    remembers = {
        "floor": Remember(),
        "rises": Remember(0),
        "rose_at": Remember(),
        "typical_rise": Remember(),
        "typical_pause": Remember(),
    }

    def judge(self, window: Window, expected: Expected, memory: Memory) -> Verdict:
        leaking, growth = _follow_rises(window, memory)
        used, total = window.highest["memory_used_bytes"], window.latest["memory_total_bytes"]
        left_s = np.maximum(total - used, 0) / growth
        horizon_s = np.maximum(HORIZON_S, HORIZON_RISES * memory["typical_pause"])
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


def _follow_rises(window: Window, memory: Memory) -> tuple[Mask, Floats]:
    """Whether memory is leaking, and how many bytes a second."""
    floor = window.lowest["memory_used_bytes"]
    rise, pause = floor - memory["floor"], window.end - memory["rose_at"]
    typical_rise, typical_pause = memory["typical_rise"], memory["typical_pause"]
    # A model that is being loaded fills memory steadily too, but computes nothing.
    rose = (rise >= MIB) & ~(window.mean["utilization_pct"] < 10)
    ends = (rise <= -MIB) | (rise > UNLIKE * typical_rise) | (pause > UNLIKE * typical_pause) | window.after_gap
    dwindles = rose & (UNLIKE * rise < typical_rise)

    rises = np.where(ends | dwindles, 0, memory["rises"]) + rose
    goes_on = rises > rose
    weight = np.maximum(1 / rises, 0.25)
    typical_rise = blend(only(goes_on, typical_rise), only(rose, rise), weight)
    typical_pause = blend(only(goes_on, typical_pause), only(rose & goes_on, pause), weight)

    memory["floor"] = np.where((np.abs(rise) < MIB) | np.isnan(floor), memory["floor"], floor)
    memory["rises"] = rises
    memory["rose_at"] = np.where(rose, window.end, only(goes_on, memory["rose_at"]))
    memory["typical_rise"], memory["typical_pause"] = typical_rise, typical_pause
    return (rises >= RISES) & (rose | (pause < 2 * typical_pause)), typical_rise / typical_pause
