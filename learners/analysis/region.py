"""The region that a sample of simulations covers, in their summaries or in their parameters."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lensloop.learners.numerics.gaussian import GaussianApproximation

ELLIPSOID_MARGIN = 1.6
"""The limit of the squared Mahalanobis distance, over the largest leave-one-out value in the sample."""


@dataclass(frozen=True)
class Region:
    """The intersection of a box and an ellipsoid. Both have margins, so a new draw is inside about 99 times in 100."""

    limits: np.ndarray
    """(2, axis): the box."""
    gaussian: GaussianApproximation
    max_squared_distance: float

    @classmethod
    def from_sample(cls, sample: np.ndarray) -> Self:
        """Enclose a sample.

        Args:
            sample: Independent draws, (draw, axis).
        """
        count, size = sample.shape
        covariance = np.atleast_2d(np.cov(sample.T, ddof=0))
        # With barely more draws than axes, the correlations are noise.
        covariance = covariance if count > size + 4 else np.diag(np.diag(covariance))
        gaussian = GaussianApproximation(sample.mean(0), covariance + np.diag(1e-9 * np.diag(covariance) + 1e-300))
        largest = float(np.max(np.sum(gaussian.whiten(sample) ** 2, axis=1)))
        # Sherman–Morrison gives a draw's distance from the others.
        leave_one_out = largest * count / max(count - 1 - largest, 0.1 * count)
        margin = (0.1 + 16 / count) * np.ptp(sample, axis=0)
        return cls(
            np.array([sample.min(0) - margin, sample.max(0) + margin]), gaussian, ELLIPSOID_MARGIN * leave_one_out
        )

    def contains(self, values: np.ndarray) -> np.ndarray:
        """Return whether each row is inside: (row,) of bool.

        Args:
            values: (row, axis).
        """
        is_inside = np.all((self.limits[0] <= values) & (values <= self.limits[1]), axis=1)
        is_inside[is_inside] = np.sum(self.gaussian.whiten(values[is_inside]) ** 2, axis=1) <= self.max_squared_distance
        return is_inside
