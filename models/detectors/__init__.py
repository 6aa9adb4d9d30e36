"""The detectors that judge a node's windows."""

from gpuvigil.models.detectors.base import Detector
from gpuvigil.models.detectors.oom_risk import OomRisk
from gpuvigil.models.detectors.overheating import Overheating
from gpuvigil.models.detectors.slow_gpu import SlowGpu

# Causes come before their symptoms.
DETECTORS: tuple[Detector, ...] = (Overheating(), SlowGpu(), OomRisk())
