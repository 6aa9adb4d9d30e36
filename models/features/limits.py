"""The limits of each GPU: those that it reports, or else those of its model."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, otherwise
from gpuvigil.models.core.samples import Samples
from gpuvigil.schemas.telemetry import Gpu

# Corrected memory errors at a rate that calls for a reset.
STORM_PER_HOUR = 1000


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


def memory_limit(samples: Samples) -> Floats:
    typical = samples.per_gpu(lambda gpu: _MEMORY_LIMIT_C.get(_family(gpu.model), np.nan))
    return otherwise(samples.latest["max_memory_temperature_c"], typical)


def operating_limit(samples: Samples) -> Floats:
    reported = otherwise(_limit_from_headroom(samples), samples.latest["max_operating_temperature_c"])
    return otherwise(reported, samples.per_gpu(lambda gpu: _typical_limits(gpu).operating))


def slowdown_limit(samples: Samples) -> Floats:
    from_headroom = _limit_from_headroom(samples) - samples.latest["slowdown_margin_c"]
    typical_gap = samples.per_gpu(lambda gpu: _typical_limits(gpu).slowdown - _typical_limits(gpu).operating)
    reported = otherwise(from_headroom, samples.latest["slowdown_temperature_c"])
    return otherwise(reported, samples.derived[operating_limit] + typical_gap)


def _limit_from_headroom(samples: Samples) -> Floats:
    """Ada and later GPUs report their headroom in place of a fixed limit."""
    return samples.mean["temperature_c"] + samples.mean["temperature_margin_c"]


def _typical_limits(gpu: Gpu) -> Limits:
    return _LIMITS_BY_MODEL.get(_family(gpu.model), _UNKNOWN_MODEL)
