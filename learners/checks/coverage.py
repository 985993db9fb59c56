"""Calibration tests of the likelihood near the observation. Each simulation is tested by the member that held it out.

The acquisition rule chose the simulations' parameters, so no test may assume that they follow the prior.

- Score tests. At the true parameters, the score s = ∇ log L has mean 0, and so has s·s + ∇² log L (Bartlett's
  identities), for any distribution of those parameters. The first detects a shift, and the second a likelihood that is
  too narrow.

- Ranks. With the simulated points as a discrete prior, each simulation's true point is a draw from its posterior. That
  gives ranks, credible-region coverage and TARP curves (Lemos et al. 2023).
"""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, special, stats

from lensloop.learners.likelihood.selection import compute_held_out_log_likelihood
from lensloop.learners.posterior.fit import Fit

LEVELS = np.linspace(0, 1, 51)
NEIGHBOUR_COUNTS = (64, 256)
"""Sample sizes of the score tests. The first detects a local bias, and the second a smaller but more extended one."""
MIN_TESTED_COUNT = 8
MAX_VARIANCE_RATIO, MAX_MEAN_CREDIBILITY = 1.1, 0.52
"""The tests tolerate a posterior that is 5% too narrow, which a large suite would otherwise detect."""
MIN_VARIANCE_RATIO = 0.5
"""A likelihood is too wide if its score has less than this fraction of the variance that its curvature implies."""


@dataclass(frozen=True)
class CoverageResult:
    """The p-value of each coverage test, and the calibration curves."""

    p_values: dict[str, float]
    ranks: np.ndarray
    """(simulation, axis): the posterior mass below each true coordinate."""
    credible: np.ndarray
    """(level,): the fraction of true points inside the highest-density region of each of `LEVELS`."""
    tarp: np.ndarray
    """(level,): the TARP coverage at each of `LEVELS`."""


def check_coverage(fit: Fit, pool_size: int, rng: np.random.Generator) -> CoverageResult:
    """Run the score tests and the rank tests on held-out simulations.

    Args:
        fit: The fit to check.
        pool_size: Number of simulations nearest the posterior that form the discrete prior of the rank tests.
        rng: Source of all random numbers.
    """
    training = fit.training
    nearest = fit.nearest_indices[: max(pool_size, *NEIGHBOUR_COUNTS)]
    rows, validation = training.checked_row[nearest], fit.model.validation
    points, fold, summaries = training.row_points[rows], training.fold[nearest], fit.model.cross_fit.summaries[rows]
    if len(nearest) < MIN_TESTED_COUNT:
        return CoverageResult({}, np.empty((0, points.shape[1])), LEVELS * np.nan, LEVELS * np.nan)

    def compute_log_likelihood(query_points: np.ndarray, count: int) -> np.ndarray:
        """Evaluate the first `count` simulations at (count or 1, point, parameter): (count, point)."""
        return compute_held_out_log_likelihood(validation, fold[:count], query_points, summaries[:count])

    def compute_derivatives(axes: np.ndarray, step: float) -> tuple[np.ndarray, np.ndarray]:
        offsets = step * np.concatenate([np.zeros((1, len(axes))), axes.T, -axes.T])
        values = compute_log_likelihood(points[:, None] + offsets, len(points))
        centre, above, below = np.split(values, [1, 1 + len(axes)], axis=1)
        return (above - below) / (2 * step), (above + below - 2 * centre) / step**2

    # The posterior covariance can be much wider than one mode, so the axes are rescaled by the Fisher information.
    initial_score = compute_derivatives(fit.posterior_gaussian.cholesky_factor, 1e-3)[0]
    fisher_factor = linalg.cholesky(
        initial_score.T @ initial_score / len(initial_score) + 0.1 * np.eye(initial_score.shape[1])
    )
    score, curvature = compute_derivatives(fit.posterior_gaussian.cholesky_factor @ linalg.inv(fisher_factor), 0.1)
    p_values = {}
    for label, count in zip(("near", "around"), NEIGHBOUR_COUNTS, strict=True):
        p_values[f"shift_{label}"] = _test_zero_mean(score[:count])
        excess = np.sum(score[:count] ** 2 + MAX_VARIANCE_RATIO * curvature[:count], axis=1)
        p_values[f"width_{label}"] = float(stats.t.sf(excess.mean() / (stats.sem(excess) + 1e-6), len(excess) - 1))
    deficit = -np.sum(score**2 + MIN_VARIANCE_RATIO * curvature, axis=1)
    p_values["too_wide"] = float(stats.t.sf(deficit.mean() / (stats.sem(deficit) + 1e-6), len(deficit) - 1))

    prior = points[:pool_size]
    values = compute_log_likelihood(prior[None], len(prior))
    posterior = special.softmax(values, axis=1)

    def compute_ranks(statistic: np.ndarray) -> np.ndarray:
        """Return the posterior mass where `statistic`, (simulation, point), is below its true value.

        Ties are broken at random.
        """
        true_statistic = np.diag(statistic)[:, None]
        return np.sum(
            posterior
            * ((statistic < true_statistic) + (statistic == true_statistic) * rng.random(true_statistic.shape)),
            axis=1,
        )

    credibility, whitened = compute_ranks(-values), fit.posterior_gaussian.whiten(prior)
    reference_points = whitened.mean(0) + whitened.std(0) * rng.standard_normal(whitened.shape)
    tarp = compute_ranks(np.linalg.norm(whitened[None] - reference_points[:, None], axis=-1))
    p_values["credible_regions"] = float(
        stats.norm.sf((credibility.mean() - MAX_MEAN_CREDIBILITY) * np.sqrt(12 * len(prior)))
    )
    ranks = np.column_stack([compute_ranks(np.broadcast_to(axis, values.shape)) for axis in prior.T])
    return CoverageResult(p_values, ranks, *(np.mean(r[:, None] <= LEVELS, axis=0) for r in (credibility, tarp)))


def _test_zero_mean(rows: np.ndarray) -> float:
    """Return the p-value of Hotelling's T² test that `rows`, (row, column), have zero mean."""
    count, size = rows.shape
    if count <= size + 1:
        return 1.0
    mean = rows.mean(0)
    t_squared = count * mean @ linalg.solve(np.atleast_2d(np.cov(rows.T)) + 1e-6 * np.eye(size), mean, assume_a="pos")
    return float(stats.f.sf(t_squared * (count - size) / (size * (count - 1)), size, count - size))
