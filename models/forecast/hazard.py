"""How much a past fault raises the rate of further faults. It is fitted on a public record of 400 servers."""

from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats
from gpuvigil.schemas.health import HORIZON_H
from gpuvigil.schemas.units import DAY_S, HOUR_S

HORIZON_S = HORIZON_H * HOUR_S
GPUS_PER_SERVER = 8


class Hazard(NamedTuple):
    """`lasting` and `recent` are multiples of `per_day`, the rate of a server that has had no fault."""

    per_day: float
    lasting: float
    recent: float
    fades_in_days: float

    def added_within_horizon(self, age_s: Floats) -> Floats:
        """The expected number of further faults for each past one, all attributed to the same GPU."""
        fades_in_s = self.fades_in_days * DAY_S
        fading_s = -fades_in_s * np.expm1(-HORIZON_S / fades_in_s) * np.exp(-age_s / fades_in_s)
        added: Floats = self.per_day * (self.lasting * HORIZON_S + self.recent * fading_s) / DAY_S
        return added

    @property
    def of_a_clean_gpu(self) -> float:
        """The faults to expect within the horizon."""
        return self.per_day / GPUS_PER_SERVER * HORIZON_S / DAY_S


FITTED = Hazard(per_day=0.00285, lasting=0.19, recent=30.6, fades_in_days=3.76)
