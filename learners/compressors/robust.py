"""Score compression for noise with heavy tails: the M-estimator of independent Student-t noise (Lange et al. 1989)."""

from dataclasses import dataclass

import numpy as np
import scipy
from scipy import linalg

from lensloop.learners.compressors.protocol import CompressorInput

ITERATION_COUNT = 12
DEGREES_OF_FREEDOM = (2.0, 3.0, 4.5, 7.0, 12.0, 30.0)
MAX_FITTED_VALUES = 50_000


@dataclass(frozen=True)
class RobustProjection:
    """The coordinates of the point, in the subspace in which the mean moves, that fits a vector best."""

    whitening: np.ndarray
    """(feature, feature): it gives the noise unit scale, and mixes the features as little as possible."""
    centre: np.ndarray
    """(feature,), whitened."""
    axes: np.ndarray
    """(feature, summary), whitened."""
    tail: np.ndarray
    """(1,): the degrees of freedom."""

    def __call__(self, data: np.ndarray) -> np.ndarray:
        """Compress standardised data, (row, feature), to (row, summary)."""
        whitened, inverse = data @ self.whitening - self.centre, linalg.pinv(self.axes).T
        summaries = whitened @ inverse
        for _ in range(ITERATION_COUNT):
            residuals = whitened - summaries @ self.axes.T
            summaries += residuals / (1 + residuals**2 / self.tail) @ inverse
        return summaries

    def arrays(self) -> dict[str, np.ndarray]:
        """Return what the store keeps."""
        return vars(self)


def fit_robust_score(inputs: CompressorInput) -> RobustProjection:
    """Fit the tails of the features' noise.

    Args:
        inputs: One fold's rows and emulator.
    """
    training, emulator = inputs.training, inputs.emulator
    rows = np.flatnonzero(inputs.rows & (training.expand_to_rows(training.weight) > 0.5))
    rows = rows[: max(1, MAX_FITTED_VALUES // len(emulator.whitening))]
    rotation = linalg.polar(emulator.whitening, side="left")[0].T
    predicted = emulator.predict(training.row_points[rows]) @ rotation
    residuals = training.data[rows] @ emulator.whitening @ rotation - predicted
    # An outlier inflates its feature's variance, so the scales come from the quartiles.
    quartiles = np.median(abs(residuals), axis=0) + 1e-12
    scales = {tail: quartiles / scipy.stats.t.ppf(0.75, tail) for tail in DEGREES_OF_FREEDOM}
    tail = max(scales, key=lambda tail: scipy.stats.t.logpdf(residuals, tail, scale=scales[tail]).sum())
    scale = scales[tail]
    whitening, axes = emulator.whitening @ rotation / scale, (rotation[: inputs.size] / scale).T
    return RobustProjection(whitening, predicted.mean(0) / scale, axes, np.array([tail]))
