"""A test for structure that a Gaussian model has left in its residuals."""

from dataclasses import dataclass

import numpy as np
import scipy

MAX_TESTED_ROWS = 1000
THRESHOLD_SIGMA = 3.5
COVARIANCE_BIAS_SIGMA, BIAS_AXIS_COUNT = 3.5, 100
"""A fitted mean correlates the residuals of neighbours. That raises the statistic of a varying covariance in proportion
to the number of axes, and by at most so many σ for so many axes."""


@dataclass(frozen=True)
class ResidualStructure:
    """The ways in which whitened residuals depart significantly from a unit Gaussian."""

    has_varying_mean: bool = False
    has_varying_covariance: bool = False
    is_skewed: bool = False
    has_light_tails: bool = False


def measure_structure(
    residuals: np.ndarray, condition: np.ndarray, weights: np.ndarray, owner: np.ndarray
) -> ResidualStructure:
    """Test whitened residuals for structure.

    Each statistic sums, over pairs of rows with different seeds, the inner product of their Hermite polynomials
    of one degree, alone or times a kernel in the condition. Under a unit Gaussian it has mean 0.

    Args:
        residuals: (row, axis).
        condition: What the distribution may depend on, (row, parameter).
        weights: (row,).
        owner: The seed of each row, (row,).
    """
    rows = np.random.default_rng(0).permutation(np.flatnonzero(weights > 0.1 * weights.max()))[:MAX_TESTED_ROWS]
    residuals, weights, size = np.clip(residuals[rows], -6, 6), weights[rows], residuals.shape[1]
    is_pair = owner[rows, None] != owner[rows]
    if not is_pair.any():
        return ResidualStructure()
    product, squares = residuals @ residuals.T, np.sum(residuals**2, axis=1)
    pair_squares = squares + squares[:, None]
    second, third = product**2 - pair_squares + size, product * (product**2 - 3 * pair_squares + 3 * (size + 2))
    separations = scipy.spatial.distance.squareform(scipy.spatial.distance.pdist(condition[rows], "sqeuclidean"))
    kernel = np.exp(-separations / (np.quantile(separations[is_pair], 0.25) + 1e-300))
    kernel += kernel.mean() - kernel.mean(0) - kernel.mean(1)[:, None]
    scores = []
    for terms in (product * kernel, second * kernel, third):
        terms = terms * is_pair * weights * weights[:, None]
        scores.append(terms.sum() / np.sqrt(2 * np.sum(terms**2) + 1e-300))
    fourth = weights * (squares**2 - 2 * (size + 2) * squares + size * (size + 2))
    scores.append(-fourth.sum() / np.sqrt(fourth @ fourth + 1e-300))
    scores[1] -= COVARIANCE_BIAS_SIGMA * max(size / BIAS_AXIS_COUNT, 1)
    return ResidualStructure(*np.greater(scores, THRESHOLD_SIGMA).tolist())
