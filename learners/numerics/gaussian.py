"""A Gaussian approximation to a set of points."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import linalg


@dataclass(frozen=True)
class GaussianApproximation:
    """The mean, (parameter,), and covariance, (parameter, parameter), of a set of points."""

    mean: np.ndarray
    covariance: np.ndarray

    @classmethod
    def from_points(cls, points: np.ndarray) -> GaussianApproximation:
        """Return the sample moments, with a relative ridge of 1e-9 that keeps the covariance positive definite.

        Args:
            points: Equally weighted points, (point, parameter).
        """
        covariance = np.atleast_2d(np.cov(points.T))
        return cls(points.mean(0), covariance + np.diag(1e-9 * np.diag(covariance) + 1e-300))

    @cached_property
    def cholesky_factor(self) -> np.ndarray:
        """(parameter, parameter): the lower triangular L with L Lᵀ = `covariance`."""
        return linalg.cholesky(self.covariance, lower=True)

    def whiten(self, points: np.ndarray) -> np.ndarray:
        """Return L⁻¹ (points − mean), (point, parameter).

        Args:
            points: Points in the coordinates of `mean`, (point, parameter).
        """
        return linalg.solve_triangular(self.cholesky_factor, (points - self.mean).T, lower=True).T

    def compute_distance(self, points: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distance from `mean` divided by √(parameter count), (point,), in σ.

        Args:
            points: Points in the coordinates of `mean`, (point, parameter).
        """
        return np.sqrt(np.mean(self.whiten(points) ** 2, axis=1))

    def compute_student_log_density(self, points: np.ndarray, degrees_of_freedom: float) -> np.ndarray:
        """Return the log density, (point,), of the Student-t with this centre and scale matrix, less a constant.

        Args:
            points: Points in the coordinates of `mean`, (point, parameter).
            degrees_of_freedom: The constant depends only on this and on the number of parameters.
        """
        whitened, exponent = self.whiten(points), -(degrees_of_freedom + len(self.mean)) / 2
        log_kernel = exponent * np.log1p(np.vecdot(whitened, whitened) / degrees_of_freedom)
        return log_kernel - np.log(np.diag(self.cholesky_factor)).sum()
