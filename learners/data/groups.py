"""Which simulations share a seed or a point, and the folds that keep them together."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

MIN_GROUPS_PER_FOLD = 2
"""A group is kept within one fold only if a fold has room for this many of its size."""


def label_equal_rows(values: np.ndarray) -> np.ndarray:
    """Number the distinct rows, in the order of their first appearance.

    Args:
        values: (row,) or (row, column).

    Returns:
        (row,) of int.
    """
    _, first, labels = np.unique(values.reshape(len(values), -1), axis=0, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[labels]


def assign_folds(count: int, fold_count: int, seed: int = 0) -> np.ndarray:
    """Assign items to folds of equal size. An item keeps its fold when more are appended.

    Args:
        count: The number of items.
        fold_count: The number of folds.
        seed: Of the shuffle.

    Returns:
        (count,) of int.
    """
    # Shuffled within runs of `fold_count`, since a plain cycle would line up with a Sobol design or a grid.
    return np.random.default_rng(seed).random((count // fold_count + 1, fold_count)).argsort(1).ravel()[:count]


@dataclass(frozen=True)
class NoiseGroups:
    """Simulations that share a seed share noise. Those that share a point share the error of the mean."""

    seed: np.ndarray
    """(simulation,): a label from 0 for each distinct seed."""
    point: np.ndarray
    """(simulation,): a label from 0 for each distinct point."""

    @classmethod
    def from_rows(cls, points: np.ndarray, seeds: np.ndarray) -> NoiseGroups:
        """Group simulations.

        Args:
            points: (simulation, parameter).
            seeds: (simulation,); negative where the seed is unknown, which counts as a seed of its own.
        """
        seeds = np.where(seeds < 0, -1 - np.arange(len(seeds)), seeds)
        return cls(label_equal_rows(seeds), label_equal_rows(points))

    @cached_property
    def seed_sizes(self) -> np.ndarray:
        """(simulation,): how many simulations have each one's seed."""
        return np.bincount(self.seed)[self.seed]

    @cached_property
    def point_sizes(self) -> np.ndarray:
        """(simulation,): how many simulations have each one's point."""
        return np.bincount(self.point)[self.point]

    @property
    def seed_count(self) -> int:
        """The number of independent draws of the noise."""
        return int(self.seed.max()) + 1

    def label_blocks(self, fold_count: int) -> np.ndarray:
        """Label the blocks that a fold keeps together: a seed's simulations or, failing that, a point's.

        A group too large for a fold is no block: the regression models what its members share.

        Args:
            fold_count: The number of folds.

        Returns:
            (simulation,) of int.
        """
        count = len(self.seed)
        max_size = count / (MIN_GROUPS_PER_FOLD * fold_count)
        by_seed, by_point = ((sizes > 1) & (sizes <= max_size) for sizes in (self.seed_sizes, self.point_sizes))
        keys = np.select([by_seed, by_point], [count + self.seed, 2 * count + self.point], np.arange(count))
        return label_equal_rows(keys)

    def assign_folds(self, fold_count: int) -> np.ndarray:
        """Assign each block to a fold.

        Args:
            fold_count: The number of folds.

        Returns:
            (simulation,) of int.
        """
        blocks = self.label_blocks(fold_count)
        # Independent simulations are dealt out first, so that each fold gets its share of them.
        is_independent = np.bincount(blocks, self.seed_sizes == 1) > 0
        ranks = np.argsort(np.argsort(~is_independent, kind="stable"))
        return assign_folds(len(ranks), fold_count)[ranks][blocks]
