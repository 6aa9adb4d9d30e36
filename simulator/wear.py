"""A fleet that wears out over months. Some failures announce themselves, and some such signs lead nowhere.

These are not in `SCENARIOS`, whose faults each have one alert that must follow. All sizes are judgement:

- **Memory that decays.** Corrected errors start at one an hour and double every 4 to 12 h. Each has the same small
  chance of meeting a second flipped bit, so the uncorrectable one comes after an exponentially distributed number.
- **A weak cell** starts the same way, but levels off, is always correctable, and is remapped within days.
- **A burst** of corrected errors comes at once and lasts some hours, while a program happens to use a stuck bit.
- **Cooling that fails.** Thermal resistance climbs for 2 to 5 days, and then the GPU falls off the bus.
- **Dust** raises it as fast but less far, until it is cleaned.
- **Sudden failures** give no sign, and a quarter of them take a whole node.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gpuvigil.schemas.units import DAY_S, HOUR_S
from gpuvigil.simulator.condition import Condition
from gpuvigil.simulator.hardware import GPUS_PER_NODE, Hardware

MEAN_ERRORS_TO_FAILURE = 20_000
REPAIR_S = 6 * HOUR_S
# For each failure, of any kind. There are as many signs that lead nowhere as signs that end in a failure.
SHARES = {"decay": 0.4, "cooling": 0.2, "sudden": 0.4, "weak_cell": 0.25, "burst": 0.15, "dust": 0.2}


class Course(NamedTuple):
    """Errors an hour, and the factor of thermal resistance, both by the seconds since it began."""

    seconds: float
    errors: Callable[[float], float] = lambda _: 0.0
    resistance: Callable[[float], float] = lambda _: 1.0
    xid: int | None = None  # of the failure that ends it


@dataclass(frozen=True)
class Defect:
    name: str
    node: int
    gpus: list[int]
    start_s: float
    course: Course

    @property
    def end_s(self) -> float:
        return self.start_s + self.course.seconds

    @property
    def fails(self) -> bool:
        return self.course.xid is not None

    def apply(self, condition: Condition, now_s: float, step_s: float) -> None:
        """A GPU that fails is lost until it is replaced."""
        at, course = (self.node, self.gpus), self.course
        if self.start_s <= now_s < self.end_s:
            age_s = max(now_s - self.start_s - step_s / 2, 0)
            condition.corrected_errors[at] += course.errors(age_s) / HOUR_S
            condition.resistance[at] *= course.resistance(age_s)
        elif course.xid and 0 <= (after_s := now_s - self.end_s) < REPAIR_S + step_s:
            if after_s < step_s:
                condition.xids += [(self.node, gpu, course.xid) for gpu in self.gpus]
            if after_s >= REPAIR_S:
                condition.swaps += [(self.node, gpu) for gpu in self.gpus]
                condition.resets[at] = True
            elif course.xid == 79:
                condition.status[at] = "lost"


def draw_defects(hardware: Hardware, seconds: float, gpu_days_per_failure: float, seed: int) -> list[Defect]:
    """They fall on servers at random, and a GPU has one at a time."""
    rng = np.random.default_rng([seed, 7])
    servers = np.flatnonzero(~hardware.is_desktop[:, 0])
    rate = len(servers) * GPUS_PER_NODE / (gpu_days_per_failure * DAY_S) * sum(SHARES.values())
    free_from, defects = np.zeros(hardware.shape), []
    for start_s in np.sort(rng.uniform(0, seconds, rng.poisson(rate * seconds))).tolist():
        name = str(rng.choice(list(SHARES), p=np.array(list(SHARES.values())) / sum(SHARES.values())))
        whole_node = name == "sudden" and rng.random() < 0.25
        gpus = list(range(GPUS_PER_NODE)) if whole_node else [int(rng.integers(GPUS_PER_NODE))]
        defect = Defect(name, int(rng.choice(servers)), gpus, start_s, _course(name, rng))
        if (free_from[defect.node, gpus] <= start_s).all():
            free_from[defect.node, gpus] = defect.end_s + 2 * REPAIR_S
            defects.append(defect)
    return defects


def _course(name: str, rng: np.random.Generator) -> Course:
    growth_s = rng.uniform(4, 12) * HOUR_S / np.log(2)
    level = rng.lognormal(np.log(30), 1.2)
    climb_s, worst = rng.uniform(2, 5) * DAY_S, rng.uniform(0.5, 0.9)
    match name:
        case "decay":
            seconds = growth_s * np.log1p(rng.exponential(MEAN_ERRORS_TO_FAILURE) * HOUR_S / growth_s)
            return Course(seconds, errors=lambda age_s: np.exp(age_s / growth_s), xid=48)
        case "weak_cell":
            seconds = growth_s * np.log1p(level) + rng.uniform(0.5, 3) * DAY_S
            return Course(seconds, errors=lambda age_s: min(np.exp(age_s / growth_s), level))
        case "burst":
            return Course(rng.uniform(1, 8) * HOUR_S, errors=lambda _: level)
        case "cooling":
            return Course(climb_s, resistance=lambda age_s: 1 + worst * age_s / climb_s, xid=79)
        case "dust":
            most = rng.uniform(0.1, 0.35)
            return Course(rng.uniform(3, 7) * DAY_S, resistance=lambda age_s: 1 + min(worst * age_s / climb_s, most))
        case _:
            return Course(0, xid=79)
