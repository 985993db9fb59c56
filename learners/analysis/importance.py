"""A posterior and its evidence by adaptive importance sampling, at a small fraction of the cost of Markov chains.

A Student-t proposal follows the tempered posteriors from the prior, in the probit of the prior's box. The draws at
exponent 1 are weighted against the mixture of their proposals (Cornuet et al. 2012).
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.numerics.resampling import compute_effective_sample_size, find_tempering_exponent
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.priors.density import compute_log_prior
from lensloop.learners.priors.design import sample_prior_sobol

type LogLikelihood = Callable[[np.ndarray], np.ndarray]
"""From points in learning coordinates, (point, parameter), to (point,)."""

DEGREES_OF_FREEDOM = 7
MAX_STAGES = 30
MAX_BATCH_GROWTH = 8
MAX_DRAWS_PER_EFFECTIVE_SAMPLE = 50


@dataclass(frozen=True)
class WeightedSamples:
    """Weighted draws from a posterior."""

    points: np.ndarray
    """(point, parameter), in learning coordinates."""
    weights: np.ndarray
    """(point,), with a sum of 1."""
    log_normaliser: float = np.nan
    """The log of the integral of prior × likelihood, up to a constant that depends on the prior alone."""

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size."""
        return compute_effective_sample_size(self.weights)


@dataclass(frozen=True)
class ImportanceSampler:
    """Samples any number of posteriors under the prior of `coordinates`."""

    coordinates: Coordinates

    @cached_property
    def _batch_size(self) -> int:
        return 512 * -(-len(self.coordinates.axes) // 4)

    @cached_property
    def _prior_points(self) -> np.ndarray:
        return self.coordinates.from_theta(sample_prior_sobol(self.coordinates.space, self._batch_size, 0))

    def to_states(self, points: np.ndarray, margin: float = 1e-12) -> np.ndarray:
        """Return the probit of each point's position in the prior's box, (point, parameter).

        Args:
            points: (point, parameter), in learning coordinates.
            margin: Positions are clipped to this distance from the box's faces, as a fraction of its width.
        """
        low, high = self.coordinates.bounds
        return special.ndtri(np.clip((points - low) / (high - low), margin, 1 - margin))

    def compute_log_state_prior(self, points: np.ndarray, states: np.ndarray) -> np.ndarray:
        """Return the prior's log density over the states, up to a constant: (point,).

        Args:
            points: (point, parameter), in learning coordinates.
            states: Their probits.
        """
        return compute_log_prior(self.coordinates, points) - np.vecdot(states, states) / 2

    def sample_posterior(
        self,
        log_likelihood: LogLikelihood,
        effective_size: int,
        rng: np.random.Generator,
        start: np.ndarray | None = None,
    ) -> WeightedSamples | None:
        """Return the posterior, or None if one Student-t cannot approximate it, as for separated modes.

        Args:
            log_likelihood: Of one data vector.
            effective_size: The effective sample size to aim for. A tenth of it is accepted.
            rng: For the proposals.
            start: Equally weighted samples of this posterior, (point, parameter), which replace the tempering.
        """
        if start is not None:
            proposal = GaussianApproximation.from_points(self.to_states(start))
        elif not (annealed := self._anneal_proposal(log_likelihood, rng)):
            return None
        else:
            proposal = annealed
        proposals, counts, batches = [proposal], [self._batch_size], []
        while True:
            batches.append(self._draw_batch(proposals[-1], counts[-1], log_likelihood, rng))
            states, points, log_prior, values = map(np.concatenate, zip(*batches, strict=True))
            if len(states) <= states.shape[1]:
                return None
            log_mixture = np.logaddexp.reduce(
                [
                    np.log(count) + each.compute_student_log_density(states, DEGREES_OF_FREEDOM)
                    for each, count in zip(proposals, counts, strict=True)
                ]
            )
            log_weights = log_prior + values - log_mixture
            log_normaliser = float(np.logaddexp.reduce(log_weights))
            samples = WeightedSamples(points, np.exp(log_weights - log_normaliser), log_normaliser)
            remaining_count = MAX_DRAWS_PER_EFFECTIVE_SAMPLE * effective_size - sum(counts)
            if (size := samples.effective_size) >= effective_size or remaining_count <= 0:
                return samples if size >= effective_size / 10 else None
            proposals.append(_fit_proposal(states, log_weights))
            count = min(sum(counts) * min(1.1 * effective_size / size - 1, 2), remaining_count)
            counts.append(512 * int(np.ceil(count / 512)))

    def _anneal_proposal(self, log_likelihood: LogLikelihood, rng: np.random.Generator) -> GaussianApproximation | None:
        states, values = self.to_states(self._prior_points), log_likelihood(self._prior_points)
        log_weights, exponent, count = np.zeros(len(states)), 0.0, self._batch_size
        # A proposal that is fitted to fewer effective draws could lose a mode without a trace.
        min_size = 32 + 6 * states.shape[1]
        for _ in range(MAX_STAGES):
            size, rise = compute_effective_sample_size(np.exp(log_weights - log_weights.max())), 0.0
            if size >= 2 * min_size:
                rise = find_tempering_exponent(
                    log_weights, values - values.max(), max(size / 6, min_size), 1 - exponent
                )
            elif (count := 2 * count) > MAX_BATCH_GROWTH * self._batch_size:
                break
            proposal = _fit_proposal(states, log_weights + rise * values)
            if rise == 1 - exponent:
                return proposal
            exponent += rise
            states, _, log_prior, values = self._draw_batch(proposal, count, log_likelihood, rng)
            if len(states) <= states.shape[1]:
                break
            log_proposal = proposal.compute_student_log_density(states, DEGREES_OF_FREEDOM)
            log_weights = log_prior + exponent * values - log_proposal
        return None

    def _draw_batch(
        self, proposal: GaussianApproximation, count: int, log_likelihood: LogLikelihood, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the states, points, log prior and log likelihood of those draws that the prior allows."""
        low, high = self.coordinates.bounds
        radii = np.sqrt(DEGREES_OF_FREEDOM / rng.chisquare(DEGREES_OF_FREEDOM, (count, 1)))
        states = proposal.mean + radii * rng.standard_normal((count, len(low))) @ proposal.cholesky_factor.T
        points = low + (high - low) * special.ndtr(states)
        log_prior = self.compute_log_state_prior(points, states)
        states, points, log_prior = (values[np.isfinite(log_prior)] for values in (states, points, log_prior))
        return states, points, log_prior, log_likelihood(points) if len(points) else log_prior


def _fit_proposal(states: np.ndarray, log_weights: np.ndarray) -> GaussianApproximation:
    # Truncating the largest weights keeps a few draws from collapsing the covariance (Koblents & Míguez 2015).
    rank = min(states.shape[1] + 2, len(states))
    ceiling = np.partition(log_weights, -rank)[-rank]
    weights = np.exp(np.minimum(log_weights, ceiling) - ceiling)
    mean = weights @ states / weights.sum()
    covariance = ((states - mean).T * weights) @ (states - mean) / weights.sum()
    return GaussianApproximation(mean, covariance + np.diag(1e-9 * np.diag(covariance) + 1e-30))
