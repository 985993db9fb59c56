"""The posterior with another experiment's chain as the prior, by importance sampling.

Each row of the chain is weighted by the likelihood. The parameters that the chain lacks keep their own priors, and are
drawn for each row from a Student-t fit to their conditional posterior.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from lensloop.learners.analysis.likelihood import Likelihood
from lensloop.learners.errors import LearnerError
from lensloop.learners.interpret.samples import Samples
from lensloop.learners.numerics.resampling import compute_effective_sample_size
from lensloop.learners.priors.density import compute_log_density

DRAW_COUNT = 2**17
MAX_DRAWS_PER_ROW = 64
ADAPTATION_COUNT = 2
DEGREES_OF_FREEDOM = 8
MIN_SAMPLES_PER_COEFFICIENT = 20


@dataclass(frozen=True)
class ReweightedChain:
    """One sample for each row of the chain whose weight is above 0."""

    samples: Samples
    """(row, inferred parameter), in the chain's order."""
    rows: np.ndarray
    """Their indices in the chain."""
    log_factor: np.ndarray
    """(row,): ln of the likelihood times the prior density of the parameters that the chain lacks."""


def reweight_chain(
    likelihood: Likelihood, chain: Samples, shared: Sequence[str], posterior: np.ndarray, rng: np.random.Generator
) -> ReweightedChain:
    """Sample the product of the likelihood, the chain's density, and the priors of the other parameters.

    Args:
        likelihood: Of the observation. It is 0 outside its own prior.
        chain: (row, shared parameter).
        shared: The inferred parameters that the chain's columns hold.
        posterior: Samples under the likelihood's own prior, (sample, inferred parameter).
        rng: For the draws of the other parameters.
    """
    space, names, row_count = likelihood.space, likelihood.names, len(chain.weights)
    shared_columns = [names.index(name) for name in shared]
    own_names = [name for name in names if name not in shared]
    own_columns = [names.index(name) for name in own_names]
    low, high = np.array([space.ranges[name] for name in own_names]).reshape(-1, 2).T
    draws_per_row = int(np.clip(DRAW_COUNT // row_count, 1, MAX_DRAWS_PER_ROW)) if own_names else 1
    parameters = np.empty((row_count * draws_per_row, len(names)))
    parameters[:, shared_columns] = np.repeat(chain.values, draws_per_row, axis=0)

    def make_design(values: np.ndarray) -> np.ndarray:
        return np.column_stack([np.ones(len(values)), (values[:, shared_columns] - chain.mean) / chain.std])

    design, fitted = make_design(parameters), Samples.from_unweighted(posterior)
    for _ in range(1 + ADAPTATION_COUNT * bool(own_names)):
        log_proposal = np.zeros(len(parameters))
        if own_names:
            # The probit of a bounded parameter is unbounded, and Gaussian if its prior dominates.
            probits = special.ndtri(((fitted.values[:, own_columns] - low) / (high - low)).clip(1e-12, 1 - 1e-12))
            draws, log_proposal = _draw_conditional(make_design(fitted.values), probits, fitted.weights, design, rng)
            parameters[:, own_columns] = low + (high - low) * special.ndtr(draws)
            log_proposal += np.sum(draws**2, axis=1) / 2
        log_factor = likelihood.log_prob(parameters) + compute_log_density(space, own_names, parameters[:, own_columns])
        log_weights = np.nan_to_num(log_factor, nan=-np.inf, neginf=-np.inf) - log_proposal
        log_weights += np.repeat(np.log(chain.weights), draws_per_row)
        if not np.isfinite(log_weights).any():
            raise LearnerError(f"no row of the chain lies inside the prior of {', '.join(shared)}; check their units")
        weights = np.exp(log_weights - log_weights.max())
        if compute_effective_sample_size(weights) < MIN_SAMPLES_PER_COEFFICIENT * len(names):
            break
        fitted = Samples(parameters.copy(), weights)
    row_weights = weights.reshape(row_count, -1).sum(1)
    rows = np.flatnonzero(row_weights > 1e-30)
    # Gumbel noise selects one draw of each row, with a probability proportional to its weight.
    noisy = (log_weights + rng.gumbel(size=len(weights))).reshape(row_count, -1)
    selected = rows * draws_per_row + noisy[rows].argmax(1)
    return ReweightedChain(Samples(parameters[selected], row_weights[rows]), rows, log_factor[selected])


def _draw_conditional(
    design: np.ndarray, targets: np.ndarray, weights: np.ndarray, new_design: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Regress `targets` on `design`, and return a Student-t draw for each row of `new_design`, with its log density."""
    root = np.sqrt(weights / weights.sum())[:, None]
    coefficients = np.linalg.lstsq(root * design, root * targets)[0]
    residuals, size = root * (targets - design @ coefficients), targets.shape[1]
    noise = rng.standard_normal((len(new_design), size))
    noise /= np.sqrt(rng.chisquare(DEGREES_OF_FREEDOM, (len(noise), 1)) / DEGREES_OF_FREEDOM)
    log_density = -(DEGREES_OF_FREEDOM + size) / 2 * np.log1p(np.sum(noise**2, axis=1) / DEGREES_OF_FREEDOM)
    return new_design @ coefficients + noise @ np.linalg.cholesky(residuals.T @ residuals).T, log_density
