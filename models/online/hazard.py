"""How much likelier a fault is for having had one. The evaluation fits this on a public record of 400 servers."""

import math
from typing import NamedTuple


class Hazard(NamedTuple):
    """In multiples of the rate of hardware that has had no fault."""

    lasting: float
    recent: float
    fades_in_days: float

    def added_by(self, age_days: float) -> float:
        return self.lasting + self.recent * math.exp(-max(age_days, 0) / self.fades_in_days)


FITTED = Hazard(lasting=0.19, recent=30.6, fades_in_days=3.76)
