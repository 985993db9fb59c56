"""How much of the posterior lies where no simulation has succeeded."""

import numpy as np

from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.posterior.fit import Fit

MARGIN = 0.2
"""How far past the simulations a point may lie, as a fraction of their range."""
NEAR_FAILURE_DISTANCE_SIGMA = 3.0
MIN_NEAR_COUNT = 40


def compute_outside_mass(fit: Fit) -> float:
    """Compute the posterior mass beyond the simulations' range along any of a few directions.

    In many dimensions nearly every point is outside the convex hull of a hundred others, and interpolation still works.
    So the directions are only the coordinates, and the one that best separates the posterior from the design.

    Args:
        fit: The posterior and its simulations.
    """
    design, samples = fit.training.row_points, fit.samples[:4000]
    spread = GaussianApproximation.from_points(design)
    covariance = spread.covariance + fit.posterior_gaussian.covariance
    directions = np.c_[np.eye(len(covariance)), np.linalg.solve(covariance, fit.posterior_gaussian.mean - spread.mean)]
    low, high = np.quantile(design @ directions, [0, 1], axis=0)
    return float(np.mean(np.any(abs(samples @ directions - (low + high) / 2) > (0.5 + MARGIN) * (high - low), axis=1)))


def count_near_failures(fit: Fit, points: np.ndarray, is_failed: np.ndarray) -> dict[str, int]:
    """Count the simulations near the posterior, and the failures among them.

    Args:
        fit: The posterior.
        points: Of every finished expensive simulation, (simulation, parameter), in learning coordinates.
        is_failed: (simulation,) of bool.
    """
    distance = fit.training.compute_distance(points, fit.posterior_gaussian)
    is_near = distance <= max(NEAR_FAILURE_DISTANCE_SIGMA, np.sort(distance)[:MIN_NEAR_COUNT][-1])
    return {"failed": int(np.sum(is_failed & is_near)), "total": int(is_near.sum())}
