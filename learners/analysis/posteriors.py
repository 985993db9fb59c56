"""The posterior of a stored likelihood under any prior, and its evidence."""

from dataclasses import dataclass, replace

import numpy as np

from lensloop.learners.analysis.importance import ImportanceSampler, WeightedSamples
from lensloop.learners.likelihood.ensemble import EnsembleLikelihood
from lensloop.learners.numerics.resampling import resample_systematic
from lensloop.learners.posterior.sampler import sample_posterior
from lensloop.learners.priors.coordinates import Coordinates

EVIDENCE_EFFECTIVE_SIZE = 4000
ANNEALING_ERROR_NATS = 0.3
"""The nominal error of the evidence from sequential Monte Carlo, which stands in where importance sampling fails."""


@dataclass(frozen=True)
class SampledPosterior:
    """Equally weighted samples, and the evidence."""

    points: np.ndarray
    """(sample, parameter), in learning coordinates."""
    is_converged: bool
    """Whether the sampler passed its diagnostics."""
    log_evidence: float
    """ln p(summaries)."""
    log_evidence_error: float = ANNEALING_ERROR_NATS
    """The Monte Carlo standard error, in nats. It does not include the error of the likelihood."""


def sample_mixture(
    likelihood: EnsembleLikelihood, coordinates: Coordinates, count: int, is_final: bool, rng: np.random.Generator
) -> SampledPosterior:
    """Sample a posterior of any shape by sequential Monte Carlo.

    Args:
        likelihood: Of one data vector.
        coordinates: Give the prior.
        count: The number of samples.
        is_final: Whether to run until the diagnostics pass.
        rng: For the sampler.
    """
    estimate = sample_posterior(likelihood, coordinates, count, is_final, rng)
    members = resample_systematic(likelihood.compute_shares(estimate.log_evidence), count, rng)
    log_evidence = float(likelihood.combine_members(estimate.log_evidence[:, None])[0])
    points = estimate.samples[members, np.arange(count)]
    return SampledPosterior(points, bool(estimate.method["passed"]), log_evidence)


def refine_evidence(
    posterior: SampledPosterior, likelihood: EnsembleLikelihood, coordinates: Coordinates, rng: np.random.Generator
) -> SampledPosterior:
    """Return a posterior with its evidence from importance sampling, or unchanged where that fails.

    Args:
        posterior: Its samples give the first proposal.
        likelihood: Of one data vector.
        coordinates: Give the prior.
        rng: For the proposals.
    """
    sampler = ImportanceSampler(coordinates)
    numerator = sampler.sample_posterior(
        lambda points: likelihood.combine_members(likelihood(points)), EVIDENCE_EFFECTIVE_SIZE, rng, posterior.points
    )
    # The prior's density is known only up to a constant, since bounds on derived or correlated parameters cut it.
    denominator = sampler.sample_posterior(lambda points: np.zeros(len(points)), 4 * EVIDENCE_EFFECTIVE_SIZE, rng)
    if not (numerator and denominator):
        return posterior
    return replace(
        posterior,
        log_evidence=numerator.log_normaliser - denominator.log_normaliser,
        log_evidence_error=float(np.sqrt(1 / numerator.effective_size + 1 / denominator.effective_size)),
    )


def estimate_posterior(
    likelihood: EnsembleLikelihood, sampler: ImportanceSampler, effective_size: int, rng: np.random.Generator
) -> WeightedSamples:
    """Sample a posterior quickly: by importance sampling, or by sequential Monte Carlo where that fails.

    Args:
        likelihood: Of one data vector.
        sampler: Gives the prior.
        effective_size: The effective sample size to aim for.
        rng: For the samplers.
    """
    if samples := sampler.sample_posterior(lambda p: likelihood.combine_members(likelihood(p)), effective_size, rng):
        return samples
    points = sample_mixture(likelihood, sampler.coordinates, 2 * effective_size, False, rng).points
    return WeightedSamples(points, np.full(len(points), 1 / len(points)))
