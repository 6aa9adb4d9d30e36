"""River's half-space trees, counted and scored on arrays.

River draws the splits. A point's score is how early its paths leave the mass that the trees have learned. River's own
score adds up the masses on those paths, and so cannot tell a rare state from one that was never seen.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpuvigil.models.core.arrays import Floats

Places = NDArray[np.intp]


class Splits(NamedTuple):
    """The branches of all trees in a row, each tree's level by level: the children of n are 2n + 1 and 2n + 2."""

    columns: Places
    thresholds: Floats
    roots: Places
    height: int

    @classmethod
    def of(cls, model: Any, names: tuple[str, ...]) -> "Splits":
        """`model` is River's, and has learned a point with these names."""
        nodes = [node for tree in model.trees for node in tree.iter_bfs()]
        return cls(
            np.array([names.index(getattr(node, "feature", names[0])) for node in nodes]),
            np.array([getattr(node, "threshold", 0.0) for node in nodes]),
            np.arange(model.n_trees) * (len(nodes) // model.n_trees),
            model.height,
        )

    def paths(self, points: Floats) -> Places:
        """The node that each point reaches in each tree, by depth, point and tree. The roots are left out."""
        rows, values = np.arange(len(points))[:, None] * points.shape[1], points.ravel()
        node, step = self.roots, 1 - self.roots
        paths = np.empty((self.height, len(points), len(node)), np.intp)
        for depth in range(self.height):
            paths[depth] = node = 2 * node + step + (values[rows + self.columns[node]] >= self.thresholds[node])
        return paths


class Trees:
    def __init__(self, splits: Splits, reference: Floats, least_mass: int) -> None:
        """A node is learned if it holds at least `least_mass` points of the reference."""
        self._splits = splits
        mass = np.bincount(splits.paths(reference).ravel(), minlength=len(splits.columns))
        # As bits, since a fleet has trees for every job.
        self._is_learned = np.packbits(mass >= least_mass)

    def __call__(self, points: Floats) -> Floats:
        """The mean number of levels that are left when a path leaves the learned nodes."""
        is_learned = np.unpackbits(self._is_learned)[self._splits.paths(points)]
        scores: Floats = self._splits.height - is_learned.sum((0, 2)) / len(self._splits.roots)
        return scores
