"""The basis functions of the mean: selected monomials, and hinges that resolve a kink near the posterior."""

import itertools
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

MAX_DEGREE = 7
MIN_SCORE_STEP = 0.7
"""By how much a monomial's log prior variance counts as lower than that of each of its factors, at least."""


@dataclass(frozen=True)
class Basis:
    """Functions of the standardised point z = (point − centre) / scale: first the monomials, then the hinges."""

    centre: np.ndarray
    """(parameter,), in learning coordinates."""
    scale: np.ndarray
    """(parameter,), in learning coordinates."""
    powers: np.ndarray
    """(monomial, parameter): the exponents, sorted by degree. The constant comes first, then every linear term."""
    hinges: np.ndarray = field(default_factory=lambda: np.empty((0, 3)))
    """(hinge, 3): the axis, knot and width of each function √(((z − knot) / width)² + 1), in units of z."""

    @property
    def term_count(self) -> int:
        """The number of basis functions."""
        return len(self.powers) + len(self.hinges)

    @cached_property
    def _factors_by_degree(self) -> list[np.ndarray]:
        """For each degree above 0, the axis of each factor of each monomial: (factor, monomial)."""
        degrees, axes = self.powers.sum(1), np.arange(self.powers.shape[1])
        return [
            np.array([np.repeat(axes, row) for row in self.powers[degrees == degree]]).T
            for degree in np.unique(degrees[degrees > 0])
        ]

    def evaluate(self, points: Any, xp: ModuleType = np) -> Any:
        """Evaluate every basis function.

        Args:
            points: (point, parameter), in learning coordinates.
            xp: `numpy` or `jax.numpy`.

        Returns:
            (point, term).
        """
        # With the points along the last axis, each gather copies whole rows.
        z = ((points - self.centre) / self.scale).T
        blocks = [xp.ones_like(z[:1])]
        for factors in self._factors_by_degree:
            block = z[factors[0]]
            for axes in factors[1:]:
                block *= z[axes]
            blocks.append(block)
        axis, knot, width = self.hinges.T
        blocks.append(xp.sqrt(((z[axis.astype(int)] - knot[:, None]) / width[:, None]) ** 2 + 1))
        return xp.concatenate(blocks).T


def list_monomials(parameter_count: int, degree: int) -> np.ndarray:
    """List the exponents of every monomial, sorted by degree.

    Args:
        parameter_count: The number of variables.
        degree: The highest total degree.

    Returns:
        (monomial, parameter).
    """
    factors = np.array(list(itertools.combinations_with_replacement(range(parameter_count + 1), degree)))
    return (factors[:, :, None] == np.arange(1, parameter_count + 1)).sum(1)


def compute_monomial_features(powers: np.ndarray) -> np.ndarray:
    """Compute h(α), of which the log prior variance of the monomial z^α is a linear function.

    Its entries are: 1; the degree above 1; the square of that; the number of further variables; and for each variable
    its exponent, and its exponent above 1. The last two are centred, so that the first entry alone sets the size of the
    linear terms.

    Args:
        powers: The exponents α, (monomial, parameter).

    Returns:
        (monomial, 4 + 2 × parameter); zeros for the constant.
    """
    degree, variable_count = powers.sum(1), (powers > 0).sum(1)
    excess = np.maximum(degree - 1, 0)
    by_variable = [part - part.mean(1, keepdims=True) for part in (powers, np.maximum(powers - 1, 0))]
    return np.column_stack(
        [degree > 0, excess, excess * (excess - 1) / 4, np.maximum(variable_count - 1, 0), *by_variable]
    )


def select_monomials(weights: np.ndarray, count: int) -> np.ndarray:
    """Select the monomials of highest prior variance, with every monomial that divides them.

    Args:
        weights: (output, feature): each output's log prior variance is h(α) · weights.
        count: How many monomials to keep. The constant and the linear terms are always among them.

    Returns:
        The exponents, (monomial, parameter), sorted by degree.
    """
    parameter_count = (weights.shape[1] - 4) // 2
    linear, unit = list_monomials(parameter_count, 1), np.eye(parameter_count, dtype=int)

    def compute_scores(powers: np.ndarray) -> np.ndarray:
        return np.logaddexp.reduce(compute_monomial_features(powers) @ weights.T, axis=1)

    selected, scores = unit, compute_scores(unit)
    for degree in range(2, MAX_DEGREE + 1):
        is_parent = selected.sum(1) == degree - 1
        products = (selected[is_parent, None] + unit).reshape(-1, parameter_count)
        children, child, parent_counts = np.unique(products, axis=0, return_inverse=True, return_counts=True)
        # The weights were fitted to low degrees. Extrapolated freely, they would favour high powers of weak variables.
        child_scores = compute_scores(children)
        np.minimum.at(child_scores, child, np.repeat(scores[is_parent], parameter_count) - MIN_SCORE_STEP)
        has_all_parents = parent_counts == (children > 0).sum(1)
        selected, scores = np.r_[selected, children[has_all_parents]], np.r_[scores, child_scores[has_all_parents]]
        is_kept = np.argsort(np.argsort(-scores[parameter_count:], kind="stable")) < count - len(linear)
        selected, scores = (values[np.r_[np.ones(parameter_count, bool), is_kept]] for values in (selected, scores))
    return np.concatenate([linear[:1], selected])


def append_intercept(values: np.ndarray) -> np.ndarray:
    """Append a column of ones.

    Args:
        values: (row, column).
    """
    return np.column_stack([values, np.ones(len(values))])
