"""Sobol designs that follow the prior. Does not import JAX, so the first batch is available without delay."""

import numpy as np
import scipy  # Its submodules load on first use, and `export` needs none of these.

from lensloop.learners.errors import LearnerError
from lensloop.learners.priors.parameters import Parameter, ParameterSpace

MAX_DRAWS = 2**22
SUBDIVISION_COUNT = 65


def compute_prior_quantile(prior: Parameter, level: np.ndarray) -> np.ndarray:
    """Return the inverse cumulative distribution function of one parameter's prior.

    Args:
        prior: The parameter's prior.
        level: Cumulative probabilities in [0, 1], of any shape.
    """
    low, high = prior.support
    if prior.density:
        knots, densities = np.array(prior.density).T
        # Subdividing each interval makes linear interpolation of the cumulative distribution accurate.
        values = np.unique(np.linspace(knots[:-1], knots[1:], SUBDIVISION_COUNT).clip(low, high))
        cumulative = scipy.integrate.cumulative_trapezoid(np.interp(values, knots, densities), values, initial=0)
        return np.interp(level * cumulative[-1], cumulative, values)
    if prior.normal:
        mean, width = prior.normal
        return scipy.stats.truncnorm.ppf(level, (low - mean) / width, (high - mean) / width, mean, width)
    return low * (high / low) ** level if prior.log_uniform else low + (high - low) * level


def sample_prior_sobol(space: ParameterSpace, count: int, seed: int | np.random.Generator) -> np.ndarray:
    """Draw a scrambled Sobol design from the prior, including its bounds and correlations.

    Args:
        space: The parameters and their priors.
        count: Number of rows.
        seed: Seed or generator for the scrambling.

    Returns:
        Rows of `theta`, (count, parameter), with the columns of `space.names`.

    Raises:
        LearnerError: If the bounds reject nearly all draws.
    """
    engine = scipy.stats.qmc.Sobol(len(space.names), rng=np.random.default_rng(seed))
    inferred = [space.names.index(name) for name in space.inferred]
    theta = np.empty((0, len(space.names)))
    while len(theta) < count:
        if engine.num_generated >= max(MAX_DRAWS, 64 * count):
            raise LearnerError(
                f"parameters: only {len(theta)} of {engine.num_generated} prior draws lie inside the bounds; "
                f"expected at least {count}. Widen the bounds"
            )
        # A Sobol sequence is balanced only when the total number of points is a power of two.
        levels = engine.random(engine.num_generated or 1 << count.bit_length())
        draws = np.column_stack(
            [compute_prior_quantile(p, level) for p, level in zip(space.priors.values(), levels.T, strict=True)]
        )
        if space.correlated:
            draws = _correlate_draws(space, levels, draws)
        theta = np.concatenate([theta, draws[space.is_in_support(draws[:, inferred])]])
    return theta[:count]


def _correlate_draws(space: ParameterSpace, levels: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Redraw the correlated columns from their multivariate normal, and drop the rows outside its bounds."""
    columns = [space.names.index(name) for name in space.correlated]
    mean, width = np.array([space.priors[name].normal for name in space.correlated]).T
    low, high = np.array([space.ranges[name] for name in space.correlated]).T
    values = mean + width * (scipy.stats.norm.ppf(levels[:, columns]) @ np.linalg.cholesky(space.correlation).T)
    draws[:, columns] = values
    return draws[np.all((low <= values) & (values <= high), axis=1)]
