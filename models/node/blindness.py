"""Which kinds cannot be judged on a node, and why."""

from collections.abc import Sequence

import numpy as np

from gpuvigil.models.core.arrays import Floats, any_of
from gpuvigil.models.core.samples import Samples
from gpuvigil.models.core.window import Window
from gpuvigil.models.detectors.base import Verdict
from gpuvigil.models.detectors.registry import DETECTORS

_NEEDS = [(detector.kind, choices) for detector in DETECTORS for choices in detector.choices()]


def blind_spots(window: Window, verdicts: Sequence[Verdict]) -> list[dict[str, str]]:
    """For each node. A metric that is missing comes before any reason of the detector's own."""
    spots: list[dict[str, str]] = [{} for _ in range(window.shape[0])]
    for place, need in np.argwhere(window.derive(_unmet_needs)).tolist():
        kind, choices = _NEEDS[need]
        spots[place].setdefault(kind, f"needs {choices[0]}{' or the like' * (len(choices) > 1)}")
    for detector, verdict in zip(DETECTORS, verdicts, strict=True):
        if verdict.blind:
            unseen, reason = verdict.blind
            for own, sees in zip(spots, any_of(~unseen).tolist(), strict=True):
                if not sees:
                    own.setdefault(detector.kind, reason)
    return [{each.kind: own[each.kind] for each in DETECTORS if each.kind in own} for own in spots]


def _unmet_needs(samples: Samples) -> Floats:
    met = [np.any([samples.has[metric] for metric in choices], (0, 2)) for _, choices in _NEEDS]
    return np.logical_not(met).T.astype(float)
