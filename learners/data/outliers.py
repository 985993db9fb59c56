"""Rows that lie too far from the mean to be noise, such as the output of a run that failed in silence."""

from dataclasses import replace

import numpy as np
import scipy

from lensloop.learners.data.mean_model import MIN_MISFIT_DISTANCE_SIGMA, MeanModel, choose_basis
from lensloop.learners.data.training_set import TrainingSet

MAX_PASSES = 4
SUSPECT_THRESHOLD = (3.5, 3.0)
OUTLIER_THRESHOLD = (5.5, 6.0)
"""A row's mean squared residual must exceed the median by this many σ of its logarithm, and by this factor."""
NEIGHBOUR_COUNT = 8
NEIGHBOUR_RANK = 4
UNCERTAIN_FACTOR = 40.0
"""The factor for a row at which the mean is uncertain: a polynomial's error in a far corner has heavy tails."""
MAX_OUTLIER_FRACTION = 0.15
"""More than this are a part of the distribution."""
MIN_SCREENED_SIMULATIONS = 24


def find_outliers(training: TrainingSet, observed: np.ndarray) -> np.ndarray:
    """Find the outliers, by fitting the mean without the suspects until they stop changing.

    Args:
        training: The rows, in any linear units.
        observed: The observation in the same units, (feature,).

    Returns:
        (row,) of bool. It is all false if the observation lies nearer to an outlier than to any other row.
    """
    is_suspect = np.zeros(len(training.data), bool)
    if len(training.indices) < MIN_SCREENED_SIMULATIONS:
        return is_suspect
    low, median, high = np.quantile(training.data, [0.1, 0.5, 0.9], axis=0)
    if not (is_varying := high > low).any():
        return is_suspect
    data, observed = (
        (values - median)[..., is_varying] / (high - low)[is_varying] for values in (training.data, observed)
    )
    # Clipping bounds the pull of a huge row on the first fit.
    training = replace(training, data=np.clip(data, -4, 4))
    for _ in range(MAX_PASSES):
        sizes, unit, predicted, is_uncertain = _compute_residual_sizes(training, is_suspect)
        previous, is_suspect = is_suspect, _exceeds_threshold(sizes, *SUSPECT_THRESHOLD)
        if np.array_equal(previous, is_suspect) or is_suspect.mean() > MAX_OUTLIER_FRACTION:
            break
        training = replace(training, data=np.clip(data, -1e100, 1e100))
    rows = np.flatnonzero(_exceeds_threshold(sizes, *OUTLIER_THRESHOLD))
    is_outlier = np.zeros(len(sizes), bool)
    if not 0 < len(rows) <= MAX_OUTLIER_FRACTION * len(sizes):
        return is_outlier
    # Where the noise is larger or the mean fits badly, the rows with a similar prediction show it too.
    separations = scipy.spatial.distance.cdist(predicted[rows] / unit, predicted / unit)
    neighbours = np.argpartition(separations, NEIGHBOUR_COUNT, axis=1)[:, : NEIGHBOUR_COUNT + 1]
    typical = np.sort(sizes[neighbours], axis=1)[:, -NEIGHBOUR_RANK]
    is_outlier[rows] = sizes[rows] > np.where(is_uncertain[rows], UNCERTAIN_FACTOR, OUTLIER_THRESHOLD[1]) * typical
    nearest_row = np.sum(((training.data - observed) / unit) ** 2, axis=1).argmin()
    return is_outlier & ~is_outlier[nearest_row]


def _compute_residual_sizes(training: TrainingSet, is_suspect: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each row's mean squared residual from a fit without the suspects, each feature's noise, and the fit.

    The last array marks the rows at which the error of that fit exceeds the noise.
    """
    clean = training.select_rows(~is_suspect)
    basis = choose_basis(clean)
    fit = MeanModel(clean, basis).fit(clean.data)
    residuals, is_uncertain = fit.standardise_residuals(training, is_suspect)
    coefficients = fit.coefficients
    del clean, fit  # They hold a copy of the data.
    # The misfit is modelled along the slow parameters only.
    z = (training.row_points - training.posterior_gaussian.mean) / np.sqrt(
        np.diag(training.posterior_gaussian.covariance)
    )
    is_uncertain |= np.any(abs(z[:, training.is_fast]) > MIN_MISFIT_DISTANCE_SIGMA, axis=1)
    unit = np.quantile(abs(residuals), 0.7, axis=0)
    # A rare count is nearly always at its mean, and its noise shows in its square.
    unit = np.maximum(unit, np.sqrt(np.mean(residuals[~is_suspect] ** 2, axis=0)) / 3) + 1e-12
    return (
        np.mean((residuals / unit) ** 2, axis=1) + 1e-300,
        unit,
        MeanModel(training, basis).predict_rows(coefficients),
        is_uncertain,
    )


def _exceeds_threshold(sizes: np.ndarray, sigma_count: float, factor: float) -> np.ndarray:
    median, upper = np.quantile(np.log(sizes), [0.5, 0.8])
    return np.log(sizes) > median + max(sigma_count * (upper - median) / 0.84, np.log(factor))
