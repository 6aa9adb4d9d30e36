"""Which kinds cannot be evaluated on a node, and why."""

from collections.abc import Sequence

import numpy as np

from gpuvigil.models.core.arrays import Floats, any_of
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import Verdict
from gpuvigil.models.detectors.registry import Registry


class Blindness:
    def __init__(self, registry: Registry) -> None:
        self._kinds, self._broken = [detector.kind for detector in registry.node_detectors], dict(registry.broken)
        self._needs = [(each.kind, choices) for each in registry.node_detectors for choices in each.choices()]

    def by_node(self, window: Window, verdicts: Sequence[Verdict]) -> list[dict[str, str]]:
        """A metric that is missing comes before any reason of the detector's own."""
        spots: list[dict[str, str]] = [{} for _ in range(window.shape[0])]
        for place, need in np.argwhere(window.derive(self._unmet_needs)).tolist():
            kind, choices = self._needs[need]
            spots[place].setdefault(kind, f"needs {choices[0]}{' or the like' * (len(choices) > 1)}")
        for kind, verdict in zip(self._kinds, verdicts, strict=True):
            for (place, _), error in sorted(verdict.errors.items()):
                spots[place].setdefault(kind, error)
            if verdict.blind:
                unseen, reason = verdict.blind
                for own, sees in zip(spots, any_of(~unseen).tolist(), strict=True):
                    if not sees:
                        own.setdefault(kind, reason)
        return [{kind: own[kind] for kind in self._kinds if kind in own} | self._broken for own in spots]

    def _unmet_needs(self, samples: Samples) -> Floats:
        met = [np.any([samples.has[metric] for metric in choices], (0, 2)) for _, choices in self._needs]
        return np.logical_not(met).T.astype(float)
