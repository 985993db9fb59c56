"""Regressions on the other summaries, to which the map network is trained to add information."""

import itertools
from collections.abc import Callable

import numpy as np

from lensloop.learners.numerics.basis import append_intercept

RIDGE_PENALTIES = np.geomspace(1e-5, 1e2, 15)
"""Per row, on standardised features."""
VALIDATION_FOLD_COUNT = 4
MAX_STANDARD_SCORE = 8.0
CURVED_AXIS_COUNT, CURVE_DEGREE = 2, 3
"""The coefficients of the nonlinear regression are polynomials of this degree in so many linear estimates."""
MAX_COMPONENT_COUNT = 24
"""The principal components of the features whose coefficients vary."""

type Predictor = Callable[[np.ndarray], np.ndarray]
"""Maps features, (row, feature), to predictions, (row, target)."""


def fit_ridge(features: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, Predictor]:
    """Fit a ridge regression without each fold of the groups, with the penalty that is best for each target.

    Args:
        features: (row, feature).
        targets: (row, target).
        groups: A label from 0 for each set of rows that share a signal, (row,).

    Returns:
        Each row's prediction from the other groups, whose errors are as on new data, and the folds' mean predictor.
    """
    standardise = _fit_standardiser(features)
    scores, folds = standardise(features), groups % VALIDATION_FOLD_COUNT
    predictions = np.tile(targets.mean(axis=0), (len(RIDGE_PENALTIES), len(targets), 1))
    if not np.ptp(folds):
        return predictions[0], lambda values: np.tile(targets.mean(axis=0), (len(values), 1))
    slopes, intercepts = [], []
    for fold in np.unique(folds):
        is_used = folds != fold
        centre, mean = scores[is_used].mean(axis=0), targets[is_used].mean(axis=0)
        centred = scores[is_used] - centre
        variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
        covariances = axes.T @ (centred.T @ (targets[is_used] - mean)) / len(centred)
        slopes.append(axes @ (covariances / (variances + RIDGE_PENALTIES[:, None])[:, :, None]))
        intercepts.append(mean - centre @ slopes[-1])
        predictions[:, ~is_used] = intercepts[-1][:, None] + scores[~is_used] @ slopes[-1]
    best, columns = np.sum((predictions - targets) ** 2, axis=1).argmin(axis=0), np.arange(targets.shape[1])
    slope, intercept = np.mean(slopes, axis=0)[best, :, columns].T, np.mean(intercepts, axis=0)[best, columns]
    return predictions[best, :, columns].T, lambda values: intercept + standardise(values) @ slope


def fit_nonlinear_ridge(features: np.ndarray, targets: np.ndarray, groups: np.ndarray) -> tuple[np.ndarray, Predictor]:
    """Fit a linear regression, and then its residuals with coefficients that vary with the linear prediction.

    Args:
        features: (row, feature).
        targets: (row, target).
        groups: As in `fit_ridge`, whose result this has too.
    """
    linear, predict_linear = fit_ridge(features, targets, groups)
    project_estimates = _fit_projection(linear, CURVED_AXIS_COUNT)
    standardise = _fit_standardiser(features)
    project_scores = _fit_projection(standardise(features), MAX_COMPONENT_COUNT)

    def expand_features(values: np.ndarray, estimates: np.ndarray) -> np.ndarray:
        # Bounded axes keep the polynomials from extrapolating.
        axes = append_intercept(np.tanh(project_estimates(estimates) / 2))
        monomials = axes[:, list(itertools.combinations_with_replacement(range(axes.shape[1]), CURVE_DEGREE))].prod(2)
        factors = append_intercept(project_scores(standardise(values)))
        return (monomials[:, :, None] * factors[:, None]).reshape(len(values), -1)

    curved, predict_curved = fit_ridge(expand_features(features, linear), targets - linear, groups)

    def predict_targets(values: np.ndarray) -> np.ndarray:
        estimates = predict_linear(values)
        return estimates + predict_curved(expand_features(values, estimates))

    return linear + curved, predict_targets


def _fit_standardiser(features: np.ndarray) -> Predictor:
    centre, spread = features.mean(axis=0), features.std(axis=0)
    spread = np.where(spread > 0, spread, np.inf)
    return lambda values: ((values - centre) / spread).clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)


def _fit_projection(values: np.ndarray, count: int) -> Predictor:
    """Return the map to the first `count` principal components of `values` (row, column), with unit variances."""
    variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(values.T, ddof=0)))
    centre, matrix = values.mean(axis=0), axes / np.sqrt(np.maximum(variances, 1e-9 * variances[-1] + 1e-300))
    return lambda others: (others - centre) @ matrix[:, -count:]
