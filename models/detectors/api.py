"""The public API for a detector in another package. docs/reference/extending.md shows its use."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import ClassVar

from gpuvigil.models.settings import Category, HoldSettings, Seconds
from gpuvigil.schemas.kinds import Severity


@dataclass(frozen=True, kw_only=True)
class GpuWindow:
    """One GPU over one window: 30 s, or three samples if they are further apart than that."""

    node: str
    index: int
    uuid: str | None
    model: str | None
    jobs: tuple[str, ...]
    seconds: float
    # For each metric that the detector needs, the valid samples, oldest first. There is at least one.
    samples: Mapping[str, list[float]]
    # The node's other GPUs that have the same model and job.
    peers: list["GpuWindow"] = field(repr=False, compare=False)
    # The detector's own numbers for this GPU, which it may change. They are kept in checkpoints.
    state: dict[str, float]

    def mean(self, metric: str) -> float:
        return fmean(self.samples[metric])


@dataclass(frozen=True)
class Score:
    """1 or more is faulty, and under 0.5 is healthy."""

    value: float
    text: str  # completes "GPU 3 on n17 ..."
    evidence: Mapping[str, float] = field(default_factory=dict)


class Detector(HoldSettings):
    """Subclass it, and name the subclass in the entry point group `gpuvigil.detectors`.

    Its annotated fields are its settings. Each needs a default, which a site can change under
    `[detectors.KIND]` or in a rule.
    """

    kind: ClassVar[str]
    needs: ClassVar[tuple[str, ...]]
    runbook: ClassVar[str]
    category: ClassVar[Category] = "site"
    severity: ClassVar[Severity] = Severity.WARNING
    action: ClassVar[str] = "inspect"
    initial_state: ClassVar[Mapping[str, float]] = {}

    fire_after_s: Seconds = 120
    resolve_after_s: Seconds = 300

    @abstractmethod
    def evaluate(self, gpu: GpuWindow) -> Score | None:
        """Returns None if this window says nothing either way. The result may depend only on `gpu` and the settings."""
