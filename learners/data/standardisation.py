"""Removal of constant and redundant features, and scaling of the others."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from lensloop.learners.errors import LearnerError

ASINH_RANGE_THRESHOLD = 50
"""A feature whose maximum magnitude exceeds this multiple of its median magnitude is transformed by asinh."""


@dataclass(frozen=True)
class Standardiser:
    """Drops constant and redundant features, and scales the others to zero mean and unit variance in float64."""

    kept: np.ndarray
    """(kept feature,): indices into the data vector."""
    centre: np.ndarray
    scale: np.ndarray
    knee: np.ndarray
    """(kept feature,). Where it is above 0, a feature x is replaced by knee · asinh(x / knee) before scaling."""
    constant: np.ndarray
    """(feature,) of bool: the features that are equal in all simulations."""

    @classmethod
    def make_identity(cls, feature_count: int) -> Standardiser:
        """Return the standardiser that changes nothing.

        Args:
            feature_count: The length of the data vector.
        """
        zeros = np.zeros(feature_count)
        return cls(np.arange(feature_count), zeros, zeros + 1, zeros, zeros > 0)

    def __call__(self, data: np.ndarray) -> np.ndarray:
        """Return the standardised features, (..., kept feature).

        Args:
            data: Data vectors in the simulator's units, (..., feature).
        """
        result = _apply_scaled_transform(
            np.take(data, self.kept, axis=-1).astype(np.float64, copy=False), self.knee, np.arcsinh
        )
        result -= self.centre
        result /= self.scale
        return result

    def transform_covariance(self, covariance: np.ndarray, data: np.ndarray) -> np.ndarray:
        """Standardise a covariance, to first order.

        Args:
            covariance: (feature, feature), in the data's own units.
            data: The standardised vector about which the transformation is linearised, (kept feature,).

        Returns:
            (kept feature, kept feature).
        """
        ratio = np.divide(self.invert(data), self.knee, out=np.zeros(len(self.kept)), where=self.knee > 0)
        derivative = 1 / np.hypot(1, ratio) / self.scale
        return covariance[np.ix_(self.kept, self.kept)] * derivative * derivative[:, None]

    def invert(self, values: np.ndarray) -> np.ndarray:
        """Return the kept features in the simulator's units, (..., kept feature).

        Args:
            values: Standardised features, (..., kept feature).
        """
        return _apply_scaled_transform(self.centre + self.scale * values, self.knee, np.sinh)


def _apply_scaled_transform(values: np.ndarray, knee: np.ndarray, function: np.ufunc) -> np.ndarray:
    """Replace x by knee · function(x / knee), in place, in the columns of `values` whose `knee` is not 0."""
    columns = np.flatnonzero(knee)
    values[..., columns] = knee[columns] * function(values[..., columns] / knee[columns])
    return values


def _compute_knees(rows: np.ndarray) -> np.ndarray:
    """Return the asinh scale of each feature, or 0 for a feature that stays linear.

    A polynomial cannot fit a feature that spans several decades, and its outliers would dominate the covariance.
    """
    magnitude = abs(rows)
    median, min_magnitude = (
        np.median(magnitude, axis=0),
        np.min(magnitude, axis=0, where=magnitude > 0, initial=np.inf),
    )
    # A feature of constant sign is logarithmic throughout; one that changes sign stays linear over its typical range.
    knee = np.where((rows > 0).all(0) | (rows < 0).all(0), min_magnitude, np.maximum(3 * median, min_magnitude))
    return np.where(magnitude.max(0) > ASINH_RANGE_THRESHOLD * np.maximum(median, min_magnitude), knee, 0)


def fit_standardiser(rows: np.ndarray, independent_count: int | None = None) -> Standardiser:
    """Select the features to keep, and measure their centre and scale.

    Args:
        rows: Data vectors of different simulations, (row, feature), in the simulator's units.
        independent_count: How many of them have independent noise; by default all.

    Raises:
        LearnerError: If every feature is constant.
    """
    magnitude = abs(rows).max(0)
    constant = np.ptp(rows, axis=0) <= 1e-13 * magnitude
    kept = np.flatnonzero(~constant)
    if not kept.size:
        raise LearnerError(
            f"simulator: all {len(rows)} rows have the same data vector; expected at least one feature that varies. "
            "Make the simulator use its parameters and its seed"
        )
    # Dividing by the largest value first keeps the squares of 1e-200 or 1e200 finite.
    scaled = rows[:, kept].astype(np.float64) / magnitude[kept]
    knee = _compute_knees(scaled)
    scaled = _apply_scaled_transform(scaled, knee, np.arcsinh)
    centre, scale = scaled.mean(0), scaled.std(0)
    scaled = (scaled - centre) / scale
    independent = _find_independent_features(
        scaled.T @ scaled / len(scaled), min(independent_count or np.inf, len(scaled))
    )
    centre, scale, knee = (np.array([centre, scale, knee]) * magnitude[kept])[:, independent]
    return Standardiser(kept[independent], centre, scale, knee, constant)


def _find_independent_features(correlation: np.ndarray, row_count: float) -> np.ndarray:
    """Return the indices of the features that do not duplicate an earlier feature.

    If `row_count` exceeds the feature count by more than 8, linear combinations of earlier features are dropped too.
    """
    independent = np.flatnonzero(~np.any(np.triu(abs(correlation) > 1 - 1e-13, 1), axis=0))
    if row_count <= len(independent) + 8:
        return independent
    # The squared Cholesky diagonal is each feature's variance conditional on the earlier features.
    factor = linalg.cholesky(correlation[np.ix_(independent, independent)] + 1e-12 * np.eye(len(independent)))
    return independent[np.diag(factor) ** 2 > 1e-10]
