"""What a window detector is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import numpy as np

from gpuvigil.models.core.arrays import Floats, Mask
from gpuvigil.models.core.diagnosis import Diagnosis
from gpuvigil.models.core.gpu_state import Declaration, Memory
from gpuvigil.models.core.window import Window
from gpuvigil.models.features.baselines import Expected
from gpuvigil.schemas.kinds import Kind

At = tuple[int, int]  # a GPU's place in a window's arrays


class Patience(NamedTuple):
    """How much evidence starts a finding, and how much ends it."""

    fire_s: float
    fire_samples: int
    clear_s: float
    # A lighter load may hide the fault, so only one like that under which it showed can clear it.
    needs_like_load: bool = False


class Verdict(NamedTuple):
    """A score of 1 or more is faulty, under 0.5 is sound, and NaN says nothing either way.

    A fault that shows only under load scores NaN at idle, and so resolves only under load.
    """

    score: Floats
    explain: Callable[[At], Diagnosis]
    blind: tuple[Mask, str] | None = None

    @classmethod
    def nothing(cls, window: Window) -> "Verdict":
        def explain(at: At) -> Diagnosis:
            raise AssertionError("a score of NaN is never explained")

        return cls(np.full(window.shape, np.nan), explain)


class Detector(ABC):
    """Keeps no state of its own: what it `remembers` is stored, restored and migrated for it."""

    kind: ClassVar[Kind]
    needs: ClassVar[tuple[str | tuple[str, ...], ...]]  # of a tuple of metrics, any one will do
    patience: ClassVar[Patience]
    remembers: ClassVar[Declaration] = {}
    relearns: ClassVar[tuple[str, ...]] = ()  # whose memory `resolve --relearn` wipes

    def choices(self) -> list[tuple[str, ...]]:
        """It needs one metric out of each."""
        return [(need,) if isinstance(need, str) else need for need in self.needs]

    @abstractmethod
    def judge(self, window: Window, expected: Expected, memory: Memory) -> Verdict: ...
