"""A GPU at the limits that its maker set. Power capping is normal, and plays no part here."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, only, otherwise, quantile
from gpuvigil.models.core.diagnosis import Diagnosis, measured
from gpuvigil.models.core.gpu_state import Memory
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import At, Detector, Patience, Verdict
from gpuvigil.models.features.baselines import Expected
from gpuvigil.schemas.kinds import Action, Kind, Severity
from gpuvigil.schemas.metrics import ClockEvent
from gpuvigil.schemas.telemetry import Gpu

THERMAL_SLOWDOWN = ClockEvent.SOFTWARE_THERMAL | ClockEvent.HARDWARE_THERMAL

# The score climbs from 0 to 1 over the last degrees below the limit, so it clears at half of them.
APPROACH_C = 10.0
# A GPU that throttles holds itself at its limit, or just under.
REGULATION_C = 1.0


class Limits(NamedTuple):
    operating: float
    slowdown: float


# For sources that report no limits. A card that is sound at 85 °C must stay quiet when its model is unknown.
_LIMITS_BY_MODEL = {
    "A100": Limits(85, 89),
    "T4": Limits(85, 93),
    "H100": Limits(87, 89),
    "H200": Limits(87, 89),
    "B200": Limits(88, 91),
}
_UNKNOWN_MODEL = Limits(90, 95)
_MEMORY_LIMIT_C = {"A100": 95.0, "H100": 95.0, "H200": 95.0}


@lru_cache(maxsize=256)
def _family(model: str | None) -> str:
    words = (model or "").upper().replace("-", " ").split()
    return next((word for word in words if word in _LIMITS_BY_MODEL), "")


class Overheating(Detector):
    kind = Kind.OVERHEATING
    needs = (("temperature_c", "temperature_margin_c", "clock_event_reasons"),)
    patience = Patience(fire_s=60, fire_samples=6, clear_s=600, needs_like_load=True)

    def judge(self, window: Window, expected: Expected, memory: Memory) -> Verdict:
        temperature, memory_temperature = window.derive(_core_temperature), window.derive(_memory_temperature)
        limit, memory_limit = window.derive(operating_limit), window.derive(_memory_limit)
        slowed = only(window.mean["utilization_pct"] != 0, window.share_with(THERMAL_SLOWDOWN))
        in_hardware = window.share_with(ClockEvent.HARDWARE_THERMAL)

        over = np.fmax(temperature - limit, memory_temperature - memory_limit)
        score = np.fmax(1 + (over + REGULATION_C) / APPROACH_C, 2 * slowed)
        works = expected.power.loaded | ~window.has("power_w") | (window.busy_share > 0.5)

        def explain(at: At) -> Diagnosis:
            if over[at] == memory_temperature[at] - memory_limit[at] and over[at] >= -REGULATION_C:
                text = f"has memory at {memory_temperature[at]:.0f} °C, with a limit of {memory_limit[at]:.0f} °C"
            elif temperature[at] > 0:
                text = f"runs at {temperature[at]:.0f} °C, with a limit of {limit[at]:.0f} °C"
            else:
                text = "is too hot"
            if slowed[at] >= 0.5:
                text += ", and slows its clock to protect itself"
            critical = in_hardware[at] >= 0.5 or temperature[at] >= window.derive(_slowdown_limit)[at]
            evidence = measured(
                temperature_c=temperature[at],
                limit_c=limit[at],
                memory_temperature_c=memory_temperature[at],
                slowed_share=slowed[at],
                sm_clock_mhz=window.mean["sm_clock_mhz"][at],
                expected_clock_mhz=expected.clock.expected[at],
                power_w=window.mean["power_w"][at],
                inlet_temperature_c=window.hosts[at[0]].inlet_temperature_c,
            )
            return Diagnosis(Severity.CRITICAL if critical else Severity.WARNING, Action.INSPECT, text, evidence)

        return Verdict(only(works | (score >= 1), score), explain)


def _core_temperature(samples: Samples) -> Floats:
    return quantile(samples.series["temperature_c"], 0.5)


def _memory_temperature(samples: Samples) -> Floats:
    return quantile(samples.series["memory_temperature_c"], 0.5)


def _memory_limit(samples: Samples) -> Floats:
    typical = samples.per_gpu(lambda gpu: _MEMORY_LIMIT_C.get(_family(gpu.model), np.nan))
    return otherwise(samples.latest["max_memory_temperature_c"], typical)


def operating_limit(samples: Samples) -> Floats:
    reported = otherwise(_limit_from_headroom(samples), samples.latest["max_operating_temperature_c"])
    return otherwise(reported, samples.per_gpu(lambda gpu: _typical_limits(gpu).operating))


def _slowdown_limit(samples: Samples) -> Floats:
    from_headroom = _limit_from_headroom(samples) - samples.latest["slowdown_margin_c"]
    typical_gap = samples.per_gpu(lambda gpu: _typical_limits(gpu).slowdown - _typical_limits(gpu).operating)
    reported = otherwise(from_headroom, samples.latest["slowdown_temperature_c"])
    return otherwise(reported, samples.derived[operating_limit] + typical_gap)


def _limit_from_headroom(samples: Samples) -> Floats:
    """Ada and later GPUs report their headroom in place of a fixed limit."""
    return samples.mean["temperature_c"] + samples.mean["temperature_margin_c"]


def _typical_limits(gpu: Gpu) -> Limits:
    return _LIMITS_BY_MODEL.get(_family(gpu.model), _UNKNOWN_MODEL)
