"""Cholesky factors of the covariance between redshift bins, one for each Fourier mode.

Lower triangles are packed as (pair, ...), with pairs in the order of `numpy.tril_indices`. On a flat grid the matrices
are even in ℓy and ℓx, so only one quadrant is stored. Python loops over the few bins and NumPy over the many modes.
"""

import math
from collections.abc import Callable

import numpy as np

_MIN_CONDITIONAL_VARIANCE = 1e-6
"""Lower bound on a bin's variance given the preceding bins, as a fraction of its total variance."""

type Spectra = Callable[[np.ndarray], np.ndarray]
"""A function from multipoles ℓ to the packed angular power spectra C_ℓ, (pair, *ℓ.shape)."""


def get_pair_index(i: int, j: int) -> int:
    """Return the packed index of row `i` and column `j`, for j ≤ i."""
    return i * (i + 1) // 2 + j


def compute_factor(covariance: np.ndarray) -> np.ndarray:
    """Return the packed L with L Lᵀ = `covariance`.

    A matrix that is not positive definite keeps its variances, and its correlations are clipped.

    Args:
        covariance: Packed symmetric matrices, (pair, ...).
    """
    factor = np.empty_like(covariance)
    for i in range(get_matrix_size(covariance)):
        variance = np.maximum(covariance[get_pair_index(i, i)], 1e-30)
        residual = variance * (1 - _MIN_CONDITIONAL_VARIANCE)
        for j in range(i):
            partial_sum = sum(factor[get_pair_index(i, k)] * factor[get_pair_index(j, k)] for k in range(j))
            bound = np.sqrt(residual)
            factor[get_pair_index(i, j)] = np.clip(
                (covariance[get_pair_index(i, j)] - partial_sum) / factor[get_pair_index(j, j)], -bound, bound
            )
            residual = np.maximum(residual - factor[get_pair_index(i, j)] ** 2, 0)
        factor[get_pair_index(i, i)] = np.sqrt(residual + variance * _MIN_CONDITIONAL_VARIANCE)
    return factor


def compute_covariance(factor: np.ndarray) -> np.ndarray:
    """Return the packed L Lᵀ of a packed lower-triangular `factor` L, (pair, ...)."""
    product = np.empty_like(factor)
    for i in range(get_matrix_size(factor)):
        for j in range(i + 1):
            product[get_pair_index(i, j)] = sum(
                factor[get_pair_index(i, k)] * factor[get_pair_index(j, k)] for k in range(j + 1)
            )
    return product


def divide_factors(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return `left` times the inverse of `right`. All three are packed lower-triangular matrices, (pair, ...)."""
    ratio = np.empty_like(left)
    for i in range(get_matrix_size(left)):
        for j in range(i, -1, -1):
            partial_sum = sum(ratio[get_pair_index(i, k)] * right[get_pair_index(k, j)] for k in range(j + 1, i + 1))
            ratio[get_pair_index(i, j)] = (left[get_pair_index(i, j)] - partial_sum) / right[get_pair_index(j, j)]
    return ratio


def apply_factor(factor: np.ndarray, modes: np.ndarray) -> np.ndarray:
    """Multiply each mode's vector of bins by its matrix, in place, and return `modes`.

    Args:
        factor: Packed lower-triangular matrices on one quadrant, (pair, ℓy, ℓx).
        modes: Half-plane modes of a grid with even sides, (bin, ℓy, ℓx).
    """
    row_count = factor.shape[1]
    for half, matrix in ((modes[:, :row_count], factor), (modes[:, row_count:], factor[:, -2:0:-1])):
        for i in reversed(range(len(modes))):
            half[i] *= matrix[get_pair_index(i, i)]
            for j in range(i):
                half[i] += matrix[get_pair_index(i, j)] * half[j]
    return modes


def get_matrix_size(packed: np.ndarray) -> int:
    """Return the number of rows of the matrices in `packed` (pair, ...)."""
    return math.isqrt(2 * len(packed))
