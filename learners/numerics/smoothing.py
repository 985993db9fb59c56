"""Remove noise from directions in data space, where they vary smoothly along the data vector.

A derivative of the mean that is measured from N noisy simulations has an error in each of F features, and passes noise
of order F / N into the summaries. Data vectors are mostly flattened tables that are smooth along one axis, such as the
multipole. So each direction gets a Gaussian-process prior, which the evidence selects, and is Wiener-filtered.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import linalg

MAX_FEATURES = 400
MIN_SMOOTH_LENGTH = 4
"""The fewest entries along an axis that can show smoothness."""
MIN_NOISE_FRACTION = 0.003
"""A direction whose squared length holds less noise than this is left as it is."""
MIN_EVIDENCE_NATS = 6.0
LENGTH_SCALES = (0.5, 1.4)
"""As fractions of the smooth axis."""
CURVE_VARIANCES = (0.02, 0.3)
"""Of each curve of the table about what all curves share."""


@dataclass(frozen=True)
class DirectionFilter:
    """A prior covariance for directions in standardised data space."""

    kernel: np.ndarray
    """(feature, feature)."""

    def filter_directions(self, whitening: np.ndarray, directions: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return the posterior mean of each direction, (axis, direction), in whitened data space.

        Args:
            whitening: (feature, axis).
            directions: Unit vectors in whitened data space, (axis, direction).
            noise: The variance of the error of each entry, (direction,).
        """
        signal, vectors, _ = _fit_amplitudes(self.kernel, whitening, directions, noise)
        return vectors @ (signal / (signal + noise) * (vectors.T @ directions))


def select_direction_filter(
    kernels: Iterable[np.ndarray], whitening: np.ndarray, directions: np.ndarray, noise: np.ndarray
) -> DirectionFilter | None:
    """Select the prior of highest evidence, or None if no layout beats directions without structure.

    Args:
        kernels: The candidates, each (feature, feature).
        whitening: (feature, axis).
        directions: Unit vectors in whitened data space, (axis, direction).
        noise: The variance of the error of each entry, (direction,).
    """
    is_noisy = noise * len(directions) > MIN_NOISE_FRACTION
    if len(directions) > MAX_FEATURES or not is_noisy.any():
        return None
    arguments = whitening, directions[:, is_noisy], noise[is_noisy]
    best, best_loss = None, is_noisy.sum() * len(directions) * (1 - np.log(len(directions))) / 2 - MIN_EVIDENCE_NATS
    for kernel in kernels:
        if (loss := _fit_amplitudes(kernel, *arguments)[2]) < best_loss:
            best, best_loss = DirectionFilter(kernel), loss
    return best


def generate_kernels(positions: np.ndarray, feature_count: int, amplitudes: np.ndarray) -> Iterator[np.ndarray]:
    """Yield Matérn kernels along either axis of each table that the data vector could be.

    Args:
        positions: The index of each feature in the whole data vector, (feature,).
        feature_count: The length of the whole data vector.
        amplitudes: How much the mean of each feature varies, (feature,). Directions are smooth in these units.
    """
    scale = np.outer(amplitudes, amplitudes) + 1e-12
    for width in (width for width in range(2, feature_count + 1) if feature_count % width == 0):
        for along, across in itertools.permutations(divmod(positions, width)):
            if np.ptp(along) + 1 >= MIN_SMOOTH_LENGTH:
                for length, variance in itertools.product(LENGTH_SCALES, CURVE_VARIANCES):
                    lag = np.sqrt(5) * abs(along - along[:, None]) / (length * np.ptp(along))
                    yield scale * (1 + lag + lag**2 / 3) * np.exp(-lag) * (1 + variance * (across == across[:, None]))


def _fit_amplitudes(
    kernel: np.ndarray, whitening: np.ndarray, directions: np.ndarray, noise: np.ndarray
) -> tuple[np.ndarray, np.ndarray, float]:
    """Return each direction's prior variance along each eigenvector, those vectors, and the negative log evidence.

    Each direction has its own amplitude of the kernel, and of a part with no structure.
    """
    values, vectors = linalg.eigh(whitening.T @ kernel @ whitening, driver="evd")
    values = np.maximum(values, 0) / values.sum()
    smooth, white = (grid.reshape(-1, 1) for grid in np.meshgrid(np.geomspace(0.03, 1e4, 12), [1e-4, 0.01, 0.1, 1]))
    options = smooth * values + white / len(values)
    variances = options[:, :, None] + noise
    losses = np.sum(np.log(variances) + (vectors.T @ directions) ** 2 / variances, axis=1) / 2
    return options[losses.argmin(0)].T, vectors, float(losses.min(0).sum())
