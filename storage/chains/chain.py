"""The samples of a chain as its files store them, before burn-in removal."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

import numpy as np

from lensloop.storage.errors import StoreError


class ChainError(StoreError):
    """A chain is missing, corrupt or ambiguous. The message names the cause and the remedy."""


class SamplerKind(StrEnum):
    MCMC = "mcmc"
    """Adjacent rows are correlated, and the first rows may be burn-in."""
    PROCESSED = "processed"
    """Adjacent rows may be correlated, but burn-in is already removed."""
    NESTED = "nested"
    INDEPENDENT = "independent"


@dataclass(frozen=True)
class ChainPart:
    """The rows of one file or one Markov chain, in their stored order."""

    source: str
    """Identifies the part in messages."""
    values: np.ndarray
    """(row, column)."""
    weights: np.ndarray
    log_posterior: np.ndarray
    """(row,), up to a constant. Zero if the file has none."""
    walker_count: int = 1
    """An ensemble sampler writes this many consecutive rows for each step."""

    def __getitem__(self, rows: np.ndarray | slice) -> ChainPart:
        return replace(
            self, values=self.values[rows], weights=self.weights[rows], log_posterior=self.log_posterior[rows]
        )


@dataclass(frozen=True)
class Chain:
    source: str
    format_name: str
    kind: SamplerKind
    names: tuple[str, ...]
    parts: tuple[ChainPart, ...]
    derived: frozenset[str] = frozenset()
    labels: dict[str, str] = field(default_factory=dict)
    """LaTeX without dollar signs, for the names that have a label."""
    uses_class_names: bool = False
    """Whether names follow CLASS, where a lower-case `omega_m` is Ωm h²."""
    warnings: tuple[str, ...] = ()
    posterior_error: str = ""
    """If the rows are valid only as prior samples: the error for any other use."""


def compute_order_correlation(series: np.ndarray) -> float:
    """Return the rank correlation of a series with the row index, or 0 if it is constant.

    Args:
        series: (row,).
    """
    if not np.fmin.reduce(series) < np.fmax.reduce(series):
        return 0.0
    return float(np.corrcoef(np.argsort(np.argsort(series)), np.arange(len(series)))[0, 1])


def infer_sampler_kind(parts: Sequence[ChainPart]) -> SamplerKind:
    """Infer the kind of sampler from weights and row order, for files that do not declare it.

    Args:
        parts: All parts of the chain.
    """
    log_posterior = max(parts, key=lambda part: len(part.weights)).log_posterior
    has_integer_weights = all(np.array_equal(part.weights, np.round(part.weights)) for part in parts)
    if log_posterior.min() == log_posterior.max():
        return SamplerKind.MCMC if has_integer_weights else SamplerKind.INDEPENDENT
    # Nested samplers write their points in order of likelihood, whatever their weights.
    if abs(compute_order_correlation(log_posterior)) > (0.99 if has_integer_weights else 0.8):
        return SamplerKind.NESTED
    return SamplerKind.MCMC if has_integer_weights else SamplerKind.PROCESSED
