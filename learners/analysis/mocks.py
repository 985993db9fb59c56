"""The posteriors of many mocks under one fit, and their coverage, bias and shift."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

from lensloop.learners.analysis.importance import ImportanceSampler
from lensloop.learners.analysis.likelihood import WrappedLikelihood
from lensloop.learners.analysis.posteriors import estimate_posterior
from lensloop.learners.likelihood.ensemble import EnsembleLikelihood
from lensloop.learners.numerics.gaussian import GaussianApproximation
from lensloop.learners.posterior.held_out import HeldOutSet
from lensloop.learners.priors.coordinates import Coordinates

CREDIBLE_LEVELS = {"68": 0.6827, "95": 0.9545}
EFFECTIVE_SIZE_RANGE = (800, 8000)
TOTAL_EFFECTIVE_SIZE = 40_000
"""Divided among the mocks, within `EFFECTIVE_SIZE_RANGE`: with few of them, no average hides the sampling noise."""
DESIGN_MARGIN = 1e-3
"""A simulation on the prior's boundary counts as this far inside it, as a fraction of the prior's width."""


@dataclass(frozen=True)
class MockPosteriors:
    """The moments of each mock's posterior, over the reported parameters."""

    mean: np.ndarray
    """(mock, parameter)."""
    covariance: np.ndarray
    """(mock, parameter, parameter)."""
    ranks: np.ndarray
    """(mock, parameter): the posterior mass below the true value; NaN where that is unknown."""

    @property
    def std(self) -> np.ndarray:
        """(mock, parameter)."""
        return np.sqrt(np.diagonal(self.covariance, axis1=1, axis2=2))


def compute_mock_posteriors(
    likelihoods: Iterable[EnsembleLikelihood], coordinates: Coordinates, truth: np.ndarray
) -> MockPosteriors:
    """Sample each mock's posterior. Mocks of equal index get equal random numbers, so pairs share sampling noise.

    Args:
        likelihoods: One for each mock.
        coordinates: Give the prior.
        truth: The true values of the reported parameters, (mock, parameter); NaN where they are unknown.
    """
    sampler, rows = ImportanceSampler(coordinates), []
    effective_size = int(np.clip(TOTAL_EFFECTIVE_SIZE / len(truth), *EFFECTIVE_SIZE_RANGE))
    with threadpool_limits(1):
        for index, (likelihood, true_values) in enumerate(zip(likelihoods, truth, strict=True)):
            samples = estimate_posterior(likelihood, sampler, effective_size, np.random.default_rng(index))
            values = coordinates.space.append_derived(coordinates.to_parameters(samples.points))
            mean = samples.weights @ values
            ranks = np.where(np.isnan(true_values), np.nan, samples.weights @ (values < true_values))
            rows.append((mean, ((values - mean).T * samples.weights) @ (values - mean), ranks))
    return MockPosteriors(*map(np.array, zip(*rows, strict=True)))


def iter_held_out_likelihoods(held_out: HeldOutSet, coordinates: Coordinates) -> Iterator[EnsembleLikelihood]:
    """Yield each held-out simulation's likelihood, from the member that has not seen it, times design / prior.

    Coverage is nominal only under the distribution that the true values follow, and the simulations do not follow the
    prior. So their distribution replaces it, approximated by a Gaussian in the probit of the prior's box.

    Args:
        held_out: The simulations.
        coordinates: Give the prior.
    """
    sampler = ImportanceSampler(coordinates)
    design = GaussianApproximation.from_points(sampler.to_states(held_out.points, DESIGN_MARGIN))
    if len(held_out.points) < 4 * len(design.mean):
        design = replace(design, covariance=np.diag(np.diag(design.covariance)))

    def multiply_by_design(likelihood: EnsembleLikelihood) -> EnsembleLikelihood:
        def evaluate(points: np.ndarray) -> np.ndarray:
            states = sampler.to_states(points)
            log_prior = sampler.compute_log_state_prior(points, states)
            log_ratio = -np.sum(design.whiten(states) ** 2, axis=1) / 2 - np.where(np.isfinite(log_prior), log_prior, 0)
            return likelihood(points) + log_ratio

        return WrappedLikelihood(likelihood.ensemble, likelihood.log_weights, likelihood.observed, evaluate)

    members = [replace(held_out.ensemble, members=[member]) for member in held_out.ensemble.members]
    for fold, summaries in zip(held_out.fold, held_out.summaries, strict=True):
        yield multiply_by_design(EnsembleLikelihood(members[fold], np.zeros(1), summaries[None]))


def compute_calibration(
    posteriors: MockPosteriors, truth: np.ndarray, groups: np.ndarray, names: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Return `coverage` and `bias`, each by parameter, over the mocks whose truth is known.

    Args:
        posteriors: Of the mocks.
        truth: (mock, parameter); a row of NaN is left out.
        groups: (mock,): equal for mocks that share noise.
        names: The reported parameters.
    """
    is_known = np.isfinite(truth).all(1)
    if not is_known.any():
        return {}
    groups, ranks = groups[is_known], posteriors.ranks[is_known]
    offsets, group_count = (posteriors.mean - truth)[is_known], len(np.unique(groups))
    coverage, bias = {}, {}
    for name, rank, offset, std in zip(names, ranks.T, offsets.T, posteriors.std[is_known].T, strict=True):
        coverage[name] = {
            key: {"fraction": float(np.mean(abs(rank - 0.5) <= level / 2))}
            | {"error": float(np.sqrt(level * (1 - level) / group_count))}
            for key, level in CREDIBLE_LEVELS.items()
        }
        bias[name] = _summarise_offsets(offset, std, groups)
    return {"coverage": coverage, "bias": bias}


def compute_shifts(
    reference: MockPosteriors, paired: MockPosteriors, groups: np.ndarray, names: Sequence[str], joint: Sequence[str]
) -> dict[str, Any]:
    """Return `shift` by parameter, and `joint_shift`: the Mahalanobis length of the mean shift of some parameters.

    Args:
        reference: The posteriors whose widths are the unit.
        paired: Of the same mocks, with the systematic effect.
        groups: (mock,): equal for mocks that share noise.
        names: The reported parameters.
        joint: The parameters of the joint shift.
    """
    offsets, columns = paired.mean - reference.mean, [names.index(name) for name in joint]
    shift = {name: _summarise_offsets(offsets[:, i], reference.std[:, i], groups) for i, name in enumerate(names)}
    covariance = reference.covariance.mean(0)[np.ix_(columns, columns)]
    scale = np.sqrt(np.diag(covariance))
    scaled = offsets.mean(0)[columns] / scale
    # A derived parameter, such as S8 beside Ωm and σ8, adds no direction.
    precision = np.linalg.pinv(covariance / scale / scale[:, None], 1e-3, hermitian=True)
    sigma = float(np.sqrt(max(scaled @ precision @ scaled, 0)))
    return {"shift": shift, "joint_shift": {"parameters": list(joint), "sigma": sigma}}


def _summarise_offsets(offsets: np.ndarray, std: np.ndarray, groups: np.ndarray) -> dict[str, float | None]:
    """Return the mean of `offsets`, the same in units of `std`, and its standard error over independent `groups`."""
    scaled, labels = offsets / np.maximum(std, 1e-300), np.unique(groups, return_inverse=True)[1]
    sums = np.bincount(labels, scaled - scaled.mean())
    error = float(np.sqrt(sums @ sums * len(sums) / (len(sums) - 1)) / len(scaled)) if len(sums) > 1 else None
    return {"mean": float(offsets.mean()), "sigma": float(scaled.mean()), "error": error}
