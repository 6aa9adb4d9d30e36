"""The detectors that judge a node's windows."""

from gpuvigil.models.detectors.base import Detector
from gpuvigil.models.detectors.node.cooling_degraded import CoolingDegraded
from gpuvigil.models.detectors.node.fan_unstable import FanUnstable
from gpuvigil.models.detectors.node.idle_allocated import IdleAllocated
from gpuvigil.models.detectors.node.input_bound import InputBound
from gpuvigil.models.detectors.node.job_hung import JobHung
from gpuvigil.models.detectors.node.link_degraded import LinkDegraded
from gpuvigil.models.detectors.node.memory_errors import MemoryErrors
from gpuvigil.models.detectors.node.oom_risk import OomRisk
from gpuvigil.models.detectors.node.overheating import Overheating
from gpuvigil.models.detectors.node.power_unstable import PowerUnstable
from gpuvigil.models.detectors.node.slow_gpu import SlowGpu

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
