"""How far the posterior would move if the learned likelihood were slightly different.

To first order, a change δ ln L moves the posterior mean of any function h by Cov(h, δ ln L).
"""

import re
from dataclasses import dataclass

import numpy as np

from lensloop.learners.posterior.fit import Fit
from lensloop.learners.records import Task

SAMPLE_COUNT = 6000
DIFFERENCE_STEP_SIGMA = 0.05
DEFAULT_INTEREST = re.compile(r"omega_?m|s_?8", re.IGNORECASE)


def list_parameters_of_interest(task: Task) -> list[str]:
    """List the parameters whose error decides convergence: those named, or else Ωm and S8, or else all.

    Args:
        task: Gives the parameters and the settings.
    """
    reported = task.space.reported
    return list(task.learner.parameters_of_interest or filter(DEFAULT_INTEREST.fullmatch, reported)) or list(reported)


@dataclass(frozen=True)
class Sensitivity:
    """Derivatives of the posterior means of the reported parameters, then of their squares, all in σ."""

    to_mean: np.ndarray
    """(function, summary, term): with respect to the coefficients of the summaries' mean."""
    to_summaries: np.ndarray
    """(function, summary): with respect to a shift of that mean."""
    to_covariance: np.ndarray
    """(function,): the squared norm of the derivative with respect to the whitened precision matrix."""
    projections: np.ndarray
    """(function, term): the posterior covariance of each function with each basis function."""


def compute_sensitivity(fit: Fit) -> Sensitivity:
    """Compute the derivatives from samples of the posterior.

    Args:
        fit: The likelihood and its posterior.
    """
    likelihood, ensemble, points = fit.likelihood, fit.likelihood.ensemble, fit.samples[:SAMPLE_COUNT]
    values = fit.coordinates.space.append_derived(fit.coordinates.to_parameters(points))
    values = (values - values.mean(0)) / (values.std(0) + 1e-300)
    functions = np.hstack([values, (values**2 - 1) / 2]) / len(points)
    prediction, terms = ensemble.predict(points), ensemble.basis.evaluate(points)

    def evaluate_shifted(shift: np.ndarray) -> np.ndarray:
        return likelihood.combine_members(ensemble.compute_log_likelihoods(prediction, likelihood.observed - shift))

    steps = DIFFERENCE_STEP_SIGMA * np.sqrt(prediction.noise_variance.mean(0))
    gradient = np.column_stack([evaluate_shifted(row) - evaluate_shifted(-row) for row in np.diag(steps)]) / (2 * steps)
    to_mean = np.stack([(functions.T * column) @ terms for column in gradient.T], axis=1)
    residuals = ensemble.whiten_residuals(0, prediction, likelihood.observed[0])
    residuals = residuals / np.sqrt(1 + np.mean(residuals**2, axis=1, keepdims=True) / 10)
    to_covariance = np.array([np.sum(((residuals.T * column) @ residuals / 2) ** 2) for column in functions.T])
    return Sensitivity(to_mean, functions.T @ gradient, to_covariance, functions.T @ terms)
