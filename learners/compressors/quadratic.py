"""Score compression with the covariance's term, ½ vᵀ (∂C/∂θ) v for whitened data v (Alsing & Wandelt 2018)."""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy import linalg

from lensloop.learners.compressors.protocol import CompressorInput

MAX_ROWS = 8000
MAX_ENTRIES = 3 * 10**7


@dataclass(frozen=True)
class QuadraticForms:
    """Linear summaries, then quadratic forms of data @ `whitening` − `centre`. The field names are stored keys."""

    matrix: np.ndarray
    """(feature, summary): the linear summaries."""
    whitening: np.ndarray
    """(feature, feature)."""
    centre: np.ndarray
    forms: np.ndarray
    """(summary, feature, feature)."""

    def __call__(self, data: np.ndarray) -> np.ndarray:
        """Return the linear and then the quadratic summaries, (row, summary).

        Args:
            data: Standardised data vectors, (row, feature).
        """
        whitened = data @ self.whitening - self.centre
        return np.column_stack([data @ self.matrix, *(np.vecdot(whitened @ form, whitened) for form in self.forms)])

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to store, by name."""
        return vars(self)


def fit_covariance_score(inputs: CompressorInput) -> QuadraticForms:
    """Fit one linear and one quadratic summary per parameter.

    Args:
        inputs: The training rows and emulator of one fold.
    """
    training, emulator = inputs.training, inputs.emulator
    rows = np.flatnonzero(inputs.rows)
    rows = rows[np.argsort(-training.row_weight[rows], kind="stable")[:MAX_ROWS]]
    points, weight = training.row_points[rows], training.row_weight[rows] / training.row_weight[rows].sum()
    feature_count = training.data.shape[1]
    # A square along an axis on which the mean varies would duplicate the linear summary.
    is_stationary = np.diag(np.atleast_2d(np.cov(emulator.predict(points).T, aweights=weight))) < 1
    # Rotating back to the features' own axes keeps ∂C/∂θ sparse.
    whitening = (emulator.whitening * is_stationary) @ linalg.polar(emulator.whitening, side="left")[0].T
    whitened = training.data[rows] @ whitening
    centre = weight @ whitened
    whitened -= centre
    term_count = np.count_nonzero(emulator.basis.powers.sum(1) <= (2 if inputs.parameter_count <= 6 else 1))
    terms = emulator.basis.evaluate(points)[:, : min(term_count, 1 + max(1, MAX_ENTRIES // feature_count**2))]
    orthonormal = np.linalg.qr(terms * np.sqrt(weight)[:, None])[0][:, 1:] * np.sqrt(weight)[:, None]
    gradients = np.array([(whitened.T * term) @ whitened for term in orthonormal.T])
    noise = (whitened.T**2 * np.mean(orthonormal**2, axis=1)) @ whitened**2 + 1e-300
    gradients = _denoise_gradients(gradients / np.sqrt(noise)) * np.sqrt(noise)
    flat = gradients.reshape(len(gradients), -1)
    leading = linalg.eigh(flat @ flat.T)[1][:, ::-1][:, : min(inputs.parameter_count, feature_count)]
    forms = np.tensordot(leading.T, gradients, 1)
    forms /= np.linalg.norm(forms, axis=(1, 2), keepdims=True) + 1e-300
    return QuadraticForms(emulator.whitening[:, : inputs.parameter_count], whitening, centre, forms)


def _denoise_gradients(gradients: np.ndarray) -> np.ndarray:
    """Shrink `gradients`, (term, feature, feature) with unit noise, keeping significant diagonals and entries."""
    term_count, feature_count = len(gradients), gradients.shape[1]
    lag = linalg.toeplitz(np.arange(feature_count))
    entry_counts = np.bincount(lag.ravel())

    def average_by_lag(values: np.ndarray) -> np.ndarray:
        return np.bincount(lag.ravel(), values.ravel()) / entry_counts

    def compute_shrinkage(power: np.ndarray, degrees_of_freedom: np.ndarray | int, test_count: int) -> np.ndarray:
        return np.where(
            power > scipy.stats.chi2.isf(0.2 / test_count, degrees_of_freedom),
            1 - degrees_of_freedom / (power + 1e-300),
            0,
        )

    independent_counts = feature_count - np.arange(feature_count)
    common = np.array([average_by_lag(gradient) for gradient in gradients])
    common = (common * compute_shrinkage(independent_counts * np.sum(common**2, axis=0), term_count, feature_count))[
        :, lag
    ]
    remainder = gradients - common
    power = np.sum(remainder**2, axis=0)
    shrinkage = np.maximum(
        compute_shrinkage(independent_counts * average_by_lag(power), term_count * independent_counts, feature_count)[
            lag
        ],
        compute_shrinkage(power, term_count, feature_count**2),
    )
    # The floor of 1e-3 keeps every form non-zero when no entry is significant.
    return common + remainder * np.maximum(shrinkage, 1e-3)
