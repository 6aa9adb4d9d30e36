"""The detectors that judge a node's windows."""

from gpuvigil.models.detectors.base import Detector
from gpuvigil.models.detectors.cooling_degraded import CoolingDegraded
from gpuvigil.models.detectors.fan_unstable import FanUnstable
from gpuvigil.models.detectors.idle_allocated import IdleAllocated
from gpuvigil.models.detectors.input_bound import InputBound
from gpuvigil.models.detectors.job_hung import JobHung
from gpuvigil.models.detectors.link_degraded import LinkDegraded
from gpuvigil.models.detectors.memory_errors import MemoryErrors
from gpuvigil.models.detectors.oom_risk import OomRisk
from gpuvigil.models.detectors.overheating import Overheating
from gpuvigil.models.detectors.power_unstable import PowerUnstable
from gpuvigil.models.detectors.slow_gpu import SlowGpu

# Causes come before their symptoms.
DETECTORS: tuple[Detector, ...] = (
    MemoryErrors(),
    LinkDegraded(),
    Overheating(),
    CoolingDegraded(),
    SlowGpu(),
    PowerUnstable(),
    FanUnstable(),
    OomRisk(),
    JobHung(),
    InputBound(),
    IdleAllocated(),
)
