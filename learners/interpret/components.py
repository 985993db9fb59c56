"""Covariant principal component analysis of a posterior against its prior (Dacunha et al. 2022, arXiv:2112.05737)."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg

from lensloop.learners.interpret.samples import BLOCK_COUNT, Samples


@dataclass(frozen=True)
class Components:
    """Solutions of F_posterior u = α F_prior u, best measured first. Arrays are (component,) or (component, parameter).

    Each measures the combination Σ exponent × coordinate, which is a power law where the coordinates are logarithms.
    """

    eigenvalues: np.ndarray
    """α: the prior's variance over the posterior's."""
    eigenvalue_errors: np.ndarray
    exponents: np.ndarray
    """Scaled so that the parameter with the largest contribution, or the chosen pivot, has 1."""
    exponent_errors: np.ndarray
    contributions: np.ndarray
    """Each parameter's fractional contribution to a component. Rows sum to 1."""


def compute_covariant_components(posterior: Samples, prior: Samples, pivot: int | None = None) -> Components:
    """Solve F_posterior u = α F_prior u, with errors from a jackknife over the blocks of both chains.

    Args:
        posterior: Posterior samples, (row, parameter).
        prior: Prior samples in the same coordinates.
        pivot: Index of the parameter whose exponent is 1 in components to which it contributes at least 0.1.
            Otherwise the largest contributor has exponent 1.
    """
    # Standardising makes the result independent of the parameters' units.
    std = posterior.std
    posterior, prior = (s.replace_values((s.values - s.mean) / std) for s in (posterior, prior))
    eigenvalues, combinations = _solve_eigenproblem(posterior.covariance, prior.covariance)
    # Löwdin's basis is the uncorrelated one that lies closest to the parameters themselves.
    variances, axes = np.linalg.eigh(posterior.covariance)
    contributions = (combinations @ (axes * np.sqrt(variances)) @ axes.T) ** 2
    pivots = contributions.argmax(1)
    if pivot is not None:
        pivots = np.where(contributions[:, pivot] >= 0.1, pivot, pivots)

    def normalise_exponents(rows: np.ndarray) -> np.ndarray:
        return rows / std / np.take_along_axis(rows / std, pivots[:, None], axis=1)

    pairs = zip(_compute_jackknife_covariances(posterior), _compute_jackknife_covariances(prior), strict=True)
    values, vectors = zip(*(_solve_eigenproblem(*pair) for pair in pairs), strict=True)
    factor = np.sqrt(BLOCK_COUNT - 1)
    return Components(
        eigenvalues,
        factor * np.std(values, axis=0),
        normalise_exponents(combinations),
        factor * np.std([normalise_exponents(rows) for rows in vectors], axis=0),
        contributions,
    )


def _solve_eigenproblem(posterior: np.ndarray, prior: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return α in descending order, and rows F_posterior u of unit posterior variance, from two covariances."""
    eigenvalues, columns = linalg.eigh(prior, posterior)
    return eigenvalues[::-1], columns.T[::-1]


def _compute_jackknife_covariances(samples: Samples) -> np.ndarray:
    """Return the leave-one-block-out covariances of `samples`, (block, parameter, parameter)."""
    extended = np.column_stack([np.ones(len(samples.values)), samples.values]) * np.sqrt(samples.weights[:, None])
    parts = np.split(extended, np.searchsorted(samples.block_indices, np.arange(1, BLOCK_COUNT)))
    sums = np.array([part.T @ part for part in parts])
    moments = sums.sum(0) - sums
    moments /= moments[:, :1, :1]
    return moments[:, 1:, 1:] - moments[:, 1:, :1] * moments[:, :1, 1:]
