"""Forecast the number of simulations at which the error reaches its target.

The error is modelled as a power law of the simulation count, fitted by Bayesian linear regression in the
logarithms. A few rounds constrain the exponent poorly, so it has a prior around the −1/2 of a statistical error.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lensloop.orchestrator.state.reader import RunReader

SLOPE_PRIOR_MEAN, SLOPE_PRIOR_STD = -0.5, 0.2
RESIDUAL_PRIOR_STD, RESIDUAL_PRIOR_ROUNDS = 0.3, 3
"""The prior scatter of the log error about its trend, and the prior's weight in rounds."""
MAX_HISTORY_RATIO = 30
"""Rounds with this many times fewer simulations than the latest are ignored: they had not located the posterior."""
MAX_GROWTH_FACTOR = 1000
"""A forecast above this multiple of the present simulation count is reported as infinite."""
QUANTILES = (0.16, 0.5, 0.84)
_NORMAL_DRAWS = np.random.default_rng(0).standard_normal((2000, 2))


class FitHistory(NamedTuple):
    """One entry for each fitted round."""

    rounds: list[int]
    simulation_counts: np.ndarray
    """Expensive rows, with the failed ones and the outliers, since the budget counts those too."""
    errors: np.ndarray
    """In σ; NaN for a round without a calibrated error."""


@dataclass(frozen=True)
class Forecast:
    simulation_count: int
    """The simulations that the latest round used."""
    target: float
    """The error to reach, in σ."""
    coefficients: np.ndarray
    """(draw, 2): the log error at `simulation_count`, and its slope against the log of the count."""

    def predict_error(self, counts: np.ndarray) -> np.ndarray:
        """Return the error in σ at each of QUANTILES and each of the simulation `counts`, (quantile, count)."""
        intercept, slope = self.coefficients[:, :1], self.coefficients[:, 1:]
        return np.exp(np.quantile(intercept + slope * np.log(counts / self.simulation_count), QUANTILES, 0))

    @property
    def required_counts(self) -> np.ndarray:
        """The total number of simulations that reaches the target, at each of QUANTILES."""
        intercept, slope = self.coefficients.T
        draws = (intercept - np.log(self.target)) / np.maximum(-slope, 1e-9)
        log_growth = np.quantile(draws.clip(0, np.log(MAX_GROWTH_FACTOR) + 1), QUANTILES)
        total = self.simulation_count * np.exp(log_growth)
        return np.where(log_growth > np.log(MAX_GROWTH_FACTOR), np.inf, total)


def get_fit_history(reader: RunReader, index: int) -> FitHistory:
    """Return the rounds of `reader`, up to and including round `index`, that were fitted for its current config."""
    checks = {number: fit.checks for number, fit in reader.get_current_fits().items() if number <= index}
    is_cheap = reader.manifest.is_cheap
    counts = np.array([reader.get_round(number).count_training_simulations(is_cheap) for number in checks], int)
    return FitHistory([*checks], counts, np.array([c.error if c.is_calibrated else np.nan for c in checks.values()]))


def forecast_convergence(reader: RunReader, index: int, target: float) -> Forecast | None:
    """Forecast from a run's history. Returns None if the round has reached the target, or has no calibrated error.

    Args:
        reader: The run's records.
        index: The index of the last round to use, which must have a fit for the current config.
        target: The error to reach, in σ.
    """
    fit = reader.get_round(index).fit
    if not (fit and fit.checks.is_calibrated and fit.checks.error >= target):
        return None
    _, counts, errors = get_fit_history(reader, index)
    return fit_forecast(counts[np.isfinite(errors)], errors[np.isfinite(errors)], target)


def fit_forecast(counts: np.ndarray, errors: np.ndarray, target: float) -> Forecast:
    """Fit the power law to at least one round.

    Args:
        counts: The simulations that each round used, (round,).
        errors: Each round's error in σ, (round,).
        target: The error to reach, in σ.
    """
    is_recent = counts * MAX_HISTORY_RATIO >= counts[-1]
    y = np.log(np.maximum(errors[is_recent], 1e-6))
    design = np.column_stack([np.ones(len(y)), np.log(counts[is_recent] / counts[-1])])
    variance = RESIDUAL_PRIOR_STD**2
    for _ in range(3):
        covariance = np.linalg.inv(design.T @ design / variance + np.diag([0, SLOPE_PRIOR_STD**-2]))
        mean = covariance @ (design.T @ y / variance + [0, SLOPE_PRIOR_MEAN / SLOPE_PRIOR_STD**2])
        squares = RESIDUAL_PRIOR_ROUNDS * RESIDUAL_PRIOR_STD**2 + np.sum((y - design @ mean) ** 2)
        variance = squares / (RESIDUAL_PRIOR_ROUNDS + len(y) - 1)
    return Forecast(int(counts[-1]), target, mean + _NORMAL_DRAWS @ np.linalg.cholesky(covariance).T)
