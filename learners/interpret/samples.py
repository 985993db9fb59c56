"""Weighted samples of a distribution, whose neighbouring rows may be correlated."""

from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import numpy as np

from lensloop.learners.numerics.resampling import resample_systematic

BLOCK_COUNT = 40


@dataclass(frozen=True)
class Samples:
    values: np.ndarray
    """(row, parameter). Rows far apart are independent."""
    weights: np.ndarray
    """(row,), all above zero."""

    @classmethod
    def from_unweighted(cls, values: np.ndarray) -> Samples:
        """Return samples of weight 1.

        Args:
            values: (row, parameter).
        """
        return cls(values, np.ones(len(values)))

    def __getitem__(self, rows: np.ndarray | slice) -> Samples:
        return Samples(self.values[rows], self.weights[rows])

    def replace_values(self, values: np.ndarray) -> Samples:
        """Return samples with the same weights and other values.

        Args:
            values: (row, parameter).
        """
        return Samples(values, self.weights)

    @cached_property
    def mean(self) -> np.ndarray:
        return np.average(self.values, axis=0, weights=self.weights)

    @cached_property
    def covariance(self) -> np.ndarray:
        return np.atleast_2d(np.cov(self.values.T, aweights=self.weights, ddof=0))

    @property
    def std(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    @cached_property
    def block_indices(self) -> np.ndarray:
        """(row,): each row's index among BLOCK_COUNT contiguous blocks of equal weight, treated as independent."""
        middle = np.cumsum(self.weights) - self.weights / 2
        return np.minimum(middle * (BLOCK_COUNT / self.weights.sum()), BLOCK_COUNT - 1).astype(int)

    @cached_property
    def effective_size(self) -> float:
        """The effective sample size of the mean, for the parameter with the longest autocorrelation time."""
        kish_size = self.weights.sum() ** 2 / (self.weights**2).sum()
        terms = self.weights[:, None] * (self.values - self.mean)
        return float(kish_size / max(compute_autocorrelation_time(column) for column in terms.T))

    def compute_residual_fraction(self, column: int) -> float:
        """Return the fraction of a parameter's standard deviation that a regression on earlier ones leaves.

        Args:
            column: Index of the parameter. The regressors are the columns before it.
        """
        resampled = self.values[resample_systematic(self.weights, 4000, np.random.default_rng(0))][:, column::-1]
        # Most relations between cosmological parameters are power laws.
        logarithms = np.log(resampled, where=resampled.min(0) > 0, out=resampled.copy())
        return min(_compute_quadratic_residual(resampled), _compute_quadratic_residual(logarithms))


def _compute_quadratic_residual(columns: np.ndarray) -> float:
    """Return the standardised rms residual of the first of `columns` from a quadratic in the others."""
    target, *others = ((columns - columns.mean(0)) / np.maximum(columns.std(0), 1e-300)).T
    design = np.column_stack([a * b for a, b in combinations_with_replacement([np.ones_like(target), *others], 2)])
    return float(np.std(target - design @ np.linalg.lstsq(design, target)[0]))


def compute_autocorrelation_time(series: np.ndarray) -> float:
    """Return the integrated autocorrelation time in rows, at least 1 (initial positive sequence, Geyer 1992).

    Args:
        series: (row,).
    """
    fft_size = 1 << (2 * len(series)).bit_length()
    power = np.abs(np.fft.rfft(series - series.mean(), fft_size)) ** 2
    covariance = np.fft.irfft(power, fft_size)[: len(series) // 2 * 2]
    if len(series) < 2 or not covariance[0] > 0:
        return 1.0
    pairs = covariance.reshape(-1, 2).sum(1) / covariance[0]
    return max(2 * float(pairs[np.logical_and.accumulate(pairs > 0)].sum()) - 1, 1.0)
