"""How the size of the noise changes with the parameters."""

from types import ModuleType
from typing import Any

import numpy as np

from lensloop.learners.numerics.basis import Basis
from lensloop.learners.numerics.regression import RegressionProblem, Targets

MAX_LOG_DEVIATION = 12.0
MAX_QUADRATIC_PARAMETERS = 6
"""With more parameters, the log variance is linear."""


def evaluate_log_variance(coefficients: Any, terms: Any, xp: ModuleType = np) -> Any:
    """Evaluate a fitted log variance, clipped so that it stays finite where the polynomial extrapolates.

    Args:
        coefficients: (variance term, output), for the leading terms of a basis.
        terms: That basis at some points, (point, term).
        xp: `numpy` or `jax.numpy`.

    Returns:
        (point, output).
    """
    values = terms[:, : len(coefficients)] @ coefficients
    return xp.clip(values, coefficients[0] - MAX_LOG_DEVIATION, coefficients[0] + MAX_LOG_DEVIATION)


def fit_log_variance(basis: Basis, terms: np.ndarray, squares: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fit a polynomial to ln E[squares], by Fisher scoring of a gamma model.

    Args:
        basis: Its leading terms form the polynomial.
        terms: The basis at each simulation, (simulation, term).
        squares: Squared residuals, (simulation, output).
        weights: (simulation,).

    Returns:
        The coefficients, (variance term, output).
    """
    degrees = basis.powers.sum(1)
    powers = basis.powers[degrees <= (2 if len(basis.centre) <= MAX_QUADRATIC_PARAMETERS else 1)]
    # A row of negligible weight says nothing about the noise, and would count as a degree of freedom.
    is_used = weights > 0.02 * weights.max()
    design, squares, weights = terms[is_used, : len(powers)], squares[is_used], weights[is_used] / weights.max()
    degrees = degrees[: len(powers)]
    # Hyperparameters: the noise, the constant, the linear terms, the quadratic terms, and each parameter's relevance.
    problem = RegressionProblem(
        design,
        np.column_stack([0 * degrees, degrees == 0, degrees == 1, degrees == 2, powers]),
        np.outer(1 / weights, np.arange(4 + powers.shape[1]) == 0),
        np.r_[0.0, 4, -10, -11, np.zeros(powers.shape[1])],
        np.r_[0.0, 0, 3, 3, np.ones(powers.shape[1])],
    )
    coefficients = np.zeros((len(powers), squares.shape[1]))
    coefficients[0] = np.log(weights @ squares / weights.sum() + 1e-300)
    # The outputs share their hyperparameters: one alone too often finds a slope in its noise.
    hyperparameters = None
    for step in range(6):
        fitted = evaluate_log_variance(coefficients, design)
        # Capped, so that one extreme residual cannot make the iteration diverge.
        working = fitted + np.minimum(squares * np.exp(-fitted), 12) - 1
        level = weights @ working / weights.sum()
        if hyperparameters is None or step == 3:
            hyperparameters = problem.maximise_evidence(Targets(working - level), hyperparameters).hyperparameters
        coefficients = problem.solve(Targets(working - level), hyperparameters).coefficients
        coefficients[0] += level
    return coefficients
