"""The simulations as the learner sees them: standardised, grouped, and weighted towards the posterior."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from lensloop.learners.data.groups import NoiseGroups, label_equal_rows
from lensloop.learners.data.standardisation import Standardiser
from lensloop.learners.numerics.gaussian import GaussianApproximation

MAX_VALUES = 2 * 10**7
MAX_ROWS = 40_000
"""Further realisations of a simulation only sharpen its mean once either limit is passed."""


@dataclass(frozen=True)
class TrainingSet:
    """Successful simulations, each with one or more rows of data. Rows are in the order of their simulations."""

    row_points: np.ndarray
    """(row, parameter), in learning coordinates. The rows of one simulation differ only in fast parameters."""
    data: np.ndarray
    """(row, feature), standardised."""
    owner: np.ndarray
    """(row,): the simulation of each row."""
    realisation: np.ndarray
    """(row,): each row's index within its simulation. With one seed, rows of equal index share their fast seed."""
    indices: np.ndarray
    """(simulation,): each one's index in the store."""
    groups: NoiseGroups
    fold_count: int
    standardiser: Standardiser
    posterior_gaussian: GaussianApproximation
    """Where the posterior was last seen."""
    radius: float
    """The distance from that posterior, in σ, at which a simulation's weight halves."""

    @cached_property
    def fold(self) -> np.ndarray:
        """(simulation,). Realisations of one simulation share its cosmic variance, so they share its fold."""
        return self.groups.assign_folds(self.fold_count)

    @cached_property
    def first_row(self) -> np.ndarray:
        """(simulation,): the index of each one's first row."""
        return np.searchsorted(self.owner, np.arange(len(self.indices)))

    @cached_property
    def checked_row(self) -> np.ndarray:
        """(simulation,): the row that stands for each in a test. It rotates, since a suite's first may be special."""
        return self.first_row + np.arange(len(self.indices)) % self.row_counts

    @cached_property
    def row_counts(self) -> np.ndarray:
        """(simulation,)."""
        return np.bincount(self.owner)

    @cached_property
    def is_fast(self) -> np.ndarray:
        """(parameter,) of bool: whether it varies between the rows of a simulation."""
        return np.any(self.row_points != self.row_points[self.first_row[self.owner]], axis=0)

    @cached_property
    def points(self) -> np.ndarray:
        """(simulation, parameter), in learning coordinates; a fast parameter has its mean over the rows."""
        return np.where(self.is_fast, self.average_rows(self.row_points), self.row_points[self.first_row])

    @cached_property
    def scale(self) -> np.ndarray:
        """(parameter,): about the spread of the rows."""
        return self.row_points.std(0) + np.sqrt(np.diag(self.posterior_gaussian.covariance)) / 10

    def compute_distance(self, points: np.ndarray, gaussian: GaussianApproximation | None = None) -> np.ndarray:
        """Compute the distance from the last posterior in the slow parameters, in σ per parameter.

        Args:
            points: (point, parameter), in learning coordinates.
            gaussian: Another posterior to measure from.
        """
        slow = np.flatnonzero(~self.is_fast) if not self.is_fast.all() else np.arange(len(self.is_fast))
        gaussian = gaussian or self.posterior_gaussian
        marginal = GaussianApproximation(gaussian.mean[slow], gaussian.covariance[np.ix_(slow, slow)])
        return marginal.compute_distance(points[:, slow])

    @cached_property
    def distance(self) -> np.ndarray:
        """(simulation,): see `compute_distance`."""
        return self.compute_distance(self.points)

    @cached_property
    def weight(self) -> np.ndarray:
        """(simulation,). It depends on the parameters alone: a weight that saw the data would bias the likelihood."""
        # However narrow the posterior, a third of the simulations count as near it.
        radius = max(self.radius, float(np.quantile(self.distance, 1 / 3)))
        return 1 / (1 + (self.distance / radius) ** 4)

    @cached_property
    def row_weight(self) -> np.ndarray:
        """(row,): each simulation's weight, divided among its rows."""
        return self.expand_to_rows(self.weight / self.row_counts)

    def expand_to_rows(self, values: np.ndarray) -> np.ndarray:
        """Repeat each simulation's value for its rows.

        Args:
            values: (simulation, ...).
        """
        return values if len(self.owner) == len(self.indices) else values[self.owner]

    def average_rows(self, values: np.ndarray) -> np.ndarray:
        """Average over each simulation's rows.

        Args:
            values: (row, column).

        Returns:
            (simulation, column).
        """
        if len(self.owner) == len(self.indices):
            return values
        return np.add.reduceat(values, self.first_row) / self.row_counts[:, None]

    def list_independent(self, distance: np.ndarray) -> np.ndarray:
        """List simulations whose held-out residuals are independent, as statistical tests need, the nearest first.

        Args:
            distance: (simulation,).
        """
        order = np.argsort(distance, kind="stable")
        # A fold that holds out a whole point gives all its simulations one error of the mean.
        for labels in (self.groups.seed, self.groups.label_blocks(self.fold_count)):
            order = order[np.sort(np.unique(labels[order], return_index=True)[1])]
        return order

    def select_rows(self, mask: np.ndarray) -> TrainingSet:
        """Return the training set of some rows. A simulation with none of them is dropped.

        Args:
            mask: (row,) of bool.
        """
        kept, owner = np.unique(self.owner[mask], return_inverse=True)
        groups = NoiseGroups(label_equal_rows(self.groups.seed[kept]), label_equal_rows(self.groups.point[kept]))
        return replace(
            self,
            row_points=self.row_points[mask],
            data=self.data[mask],
            owner=owner,
            realisation=self.realisation[mask],
            indices=self.indices[kept],
            groups=groups,
        )
