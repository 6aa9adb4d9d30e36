"""River's half-space trees, one forest for each group of signals, counted and scored on arrays.

River draws the splits. Its own `learn_one` and `score_one` give the same scores, a point at a time.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuvigil.models.core.arrays import Floats

Places = NDArray[np.intp]


class Splits(NamedTuple):
    """The splits of each tree's branches, level by level: the children of branch n are 2n + 1 and 2n + 2."""

    signals: Places
    thresholds: Floats
    size_limit: float

    @classmethod
    def of(cls, model: Any) -> "Splits":
        """`model` has learned a point whose signals are named by their places."""
        branches = [[node for node in tree.iter_bfs() if hasattr(node, "children")] for tree in model.trees]
        return cls(
            np.array([[node.feature for node in tree] for tree in branches]),
            np.array([[node.threshold for node in tree] for tree in branches]),
            model.size_limit,
        )


class Forests:
    def __init__(self, groups: Sequence[tuple[Sequence[int], Splits]], reference: Floats) -> None:
        """A group is the columns that it takes from a point, and its trees."""
        signals = np.concatenate([np.array(columns)[splits.signals] for columns, splits in groups])
        thresholds = np.concatenate([splits.thresholds for _, splits in groups])
        trees, branches = signals.shape
        self._shape, self._height = (len(groups), trees // len(groups)), branches.bit_length()
        leaves = ((0, 0), (0, branches + 1))
        self._signals, self._thresholds = np.pad(signals, leaves).ravel(), np.pad(thresholds, leaves).ravel()
        self._roots = np.arange(trees) * (2 * branches + 1)

        mass = np.bincount(np.ravel(self._walk(reference)), minlength=self._signals.size).reshape(trees, -1)
        self._leaf_scores = _path_scores(mass, self._height, groups[0][1].size_limit).ravel()
        self._highest = self._shape[1] * len(reference) * (2 * branches + 1)

    def score(self, points: Floats) -> Floats:
        """For each point and group, River's score: from 0 where the reference is densest, to nearly 1."""
        masses = self._leaf_scores[self._walk(points)[-1]].reshape(len(points), *self._shape)
        scores: Floats = 1 - masses.sum(-1) / self._highest
        return scores

    def _walk(self, points: Floats) -> list[Places]:
        """The node that each point reaches in each tree, at each depth."""
        rows, values = np.arange(len(points))[:, None] * points.shape[1], points.ravel()
        path = [np.broadcast_to(self._roots, (len(points), len(self._roots)))]
        for _ in range(self._height):
            node = path[-1]
            path.append(2 * node - self._roots + 1 + (values[rows + self._signals[node]] >= self._thresholds[node]))
        return path


def _path_scores(mass: Places, height: int, size_limit: float) -> Floats:
    """For each node, the masses on its path, weighted by depth, down to the first that holds too few points."""
    scores, goes_on = mass.astype(float), mass >= size_limit
    for depth in range(1, height + 1):
        level = np.arange(2**depth - 1, 2 ** (depth + 1) - 1)
        parents = (level - 1) // 2
        scores[:, level] = scores[:, parents] + goes_on[:, parents] * mass[:, level] * 2**depth
        goes_on[:, level] &= goes_on[:, parents]
    return scores
