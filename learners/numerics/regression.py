"""Bayesian linear regression whose prior and noise variances maximise the evidence (MacKay 1992).

A unit's target is y = φ · β + ε. With hyperparameters η and one overall scale s², which is profiled out:

    β_j ~ N(0, s² exp(column_features_j · η)),    ε_i ~ N(0, s² noise_loadings_i · exp(η)).

Noise that several units share is a column of φ, as in the mixed-model equations (Henderson 1975).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg

MAX_ITERATIONS = 25
MAX_LOG_STEP = 4.0
"""The largest change of a log variance in one iteration."""
MAX_CONDITION = 1e13
"""Prior variances are capped so that float64 can factorise the normal equations."""
MIN_NOISE_VARIANCE = 1e-5
"""In units of s²."""
MAX_SEARCH_UNITS = 2000
"""The hyperparameters are fitted to at most this many units."""


@dataclass(frozen=True)
class Replicates:
    """Deviations of rows from the means of their units. They are independent of all noise that a unit's rows share."""

    unit: np.ndarray
    """(row,): each row's unit."""
    degrees_of_freedom: np.ndarray
    """(row,): what each row adds to the degrees of freedom."""
    design: np.ndarray | None
    """(row, column): the deviations of φ, times the root of each row's weight; None where they are all 0."""
    hyperparameter: int
    """The index in η of their log variance."""

    @cached_property
    def gram(self) -> np.ndarray:
        """The Gram matrix of `design`, (column, column)."""
        assert self.design is not None
        return self.design.T @ self.design

    def select_units(self, mask: np.ndarray) -> Replicates:
        """Return the replicates of some of the units.

        Args:
            mask: (unit,) of bool.
        """
        rows = mask[self.unit]
        unit, design = (np.cumsum(mask) - 1)[self.unit[rows]], None if self.design is None else self.design[rows]
        return Replicates(unit, self.degrees_of_freedom[rows], design, self.hyperparameter)


@dataclass(frozen=True)
class Targets:
    """Outputs that share their hyperparameters."""

    means: np.ndarray
    """(unit, output)."""
    deviations: tuple[np.ndarray, ...] = ()
    """For each set of replicates, (row, output), weighted as `Replicates.design` is."""


@dataclass(frozen=True)
class Solution:
    """The Gaussian posterior of the coefficients."""

    hyperparameters: np.ndarray
    """η, (hyperparameter,)."""
    scale: float
    """s², in the targets' squared units."""
    coefficients: np.ndarray
    """The posterior mean, (column, output)."""
    root: np.ndarray
    """(column, column): each output's posterior covariance is root @ root.T."""
    cost: float
    """The negative log posterior density of η, up to a constant."""
    gradient: np.ndarray
    """Of `cost`, (hyperparameter,)."""
    curvature: np.ndarray
    """An approximation to the Hessian of `cost`, (hyperparameter, hyperparameter)."""

    def compute_noise_variance(self, loadings: np.ndarray) -> np.ndarray:
        """Return the variance of ε, (unit,), in the targets' squared units.

        Args:
            loadings: The noise loadings of some units, (unit, hyperparameter).
        """
        return self.scale * (loadings @ np.exp(self.hyperparameters) + MIN_NOISE_VARIANCE)


@dataclass(frozen=True)
class RegressionProblem:
    """All of a regression but its targets."""

    design: np.ndarray
    """φ, (unit, column)."""
    column_features: np.ndarray
    """(column, hyperparameter)."""
    noise_loadings: np.ndarray
    """(unit, hyperparameter), none negative."""
    prior_mean: np.ndarray
    """Of η, (hyperparameter,)."""
    prior_width: np.ndarray
    """Of η, (hyperparameter,). A hyperparameter of width 0 is fixed."""
    replicates: tuple[Replicates, ...] = ()

    def select_units(self, mask: np.ndarray) -> RegressionProblem:
        """Return the problem of some of the units.

        Args:
            mask: (unit,) of bool.
        """
        replicates = tuple(each.select_units(mask) for each in self.replicates)
        return replace(self, design=self.design[mask], noise_loadings=self.noise_loadings[mask], replicates=replicates)

    def select_targets(self, targets: Targets, mask: np.ndarray) -> Targets:
        """Return the targets that go with `select_units(mask)`.

        Args:
            targets: Those of all units.
            mask: (unit,) of bool.
        """
        pairs = zip(targets.deviations, self.replicates, strict=True)
        return Targets(targets.means[mask], tuple(deviations[mask[each.unit]] for deviations, each in pairs))

    @cached_property
    def _search_subset(self) -> tuple[np.ndarray, RegressionProblem]:
        mask = np.random.default_rng(0).permutation(len(self.design)) < MAX_SEARCH_UNITS
        return mask, self.select_units(mask)

    def maximise_evidence(self, targets: Targets, start: np.ndarray | None = None) -> Solution:
        """Find the most probable hyperparameters by a damped scoring iteration, and solve with them.

        Args:
            targets: The outputs.
            start: The first value of η; by default its prior mean.
        """
        if len(self.design) > MAX_SEARCH_UNITS:
            mask, subset = self._search_subset
            return self.solve(
                targets, subset.maximise_evidence(self.select_targets(targets, mask), start).hyperparameters
            )
        is_free = self.prior_width > 0
        best = self.solve(targets, self.prior_mean if start is None else np.where(is_free, start, self.prior_mean))
        tolerance, rate = 0.1 * np.sqrt(targets.means.shape[1]), 1.0
        for _ in range(MAX_ITERATIONS):
            step = np.zeros_like(self.prior_mean)
            step[is_free] = -np.linalg.solve(best.curvature[np.ix_(is_free, is_free)], best.gradient[is_free])
            if -best.gradient @ step < tolerance:
                break
            step *= min(rate, MAX_LOG_STEP / abs(step).max())
            trial = self.solve(targets, best.hyperparameters + step)
            # The approximate curvature errs on the large side, so steps grow while they succeed.
            best, rate = (trial, min(1.5 * rate, 3.0)) if trial.cost < best.cost else (best, rate / 3)
            if rate < 0.03:
                break
        return best

    def solve(self, targets: Targets, hyperparameters: np.ndarray) -> Solution:
        """Solve the normal equations.

        Args:
            targets: The outputs.
            hyperparameters: η, (hyperparameter,).
        """
        output_count = targets.means.shape[1]
        precisions = [np.exp(-hyperparameters[each.hyperparameter]) for each in self.replicates]
        replicate_sets = list(zip(self.replicates, targets.deviations, precisions, strict=True))
        components = self.noise_loadings * np.exp(np.minimum(hyperparameters, 60))
        noise = components.sum(1) + MIN_NOISE_VARIANCE
        design, means = self.design / np.sqrt(noise)[:, None], targets.means / np.sqrt(noise)[:, None]
        gram, cross = design.T @ design, design.T @ means
        for replicates, deviations, precision in replicate_sets:
            if replicates.design is not None:
                gram += precision * replicates.gram
                cross += precision * (replicates.design.T @ deviations)
        variances = np.exp(np.minimum(self.column_features @ hyperparameters, 60))
        widths = np.sqrt(np.minimum(variances, MAX_CONDITION / (np.diag(gram) + 1e-12)))
        gram *= widths * widths[:, None]
        gram.flat[:: len(gram) + 1] += 1
        factor = linalg.cholesky(gram.T, overwrite_a=True, check_finite=False)
        log_determinant = 2 * np.log(np.diag(factor)).sum() + np.log(noise).sum()
        inverse = linalg.lapack.dtrtri(factor, overwrite_c=True)[0]
        root = widths[:, None] * inverse
        standardised = inverse @ (root.T @ cross)
        coefficients = widths[:, None] * standardised

        # Each variance is judged by its squares against their expectation: first the columns', then the units'.
        means -= design @ coefficients
        squares = np.r_[np.sum(standardised**2, axis=1), np.square(means, out=means).sum(axis=1)]
        determined = 1 - np.einsum("ij,ij->i", inverse, inverse)
        leverage = np.sum(linalg.blas.dtrmm(1.0, root, design.T, trans_a=True) ** 2, axis=0)
        expected, count = np.r_[determined, 1 - leverage], float(len(design))
        sensitivity = np.vstack([self.column_features, components / noise[:, None]])
        # The leverages of all rows sum to the number of determined coefficients, which gives the last set's for free.
        remaining_leverage = determined.sum() - leverage.sum()
        for replicates, deviations, precision in replicate_sets:
            residuals = deviations - (0 if replicates.design is None else replicates.design @ coefficients)
            freedom, set_leverage = replicates.degrees_of_freedom.sum(), remaining_leverage
            if replicates is not self.replicates[-1]:
                set_leverage = precision * np.sum(root * (replicates.gram @ root))
                remaining_leverage -= set_leverage
            squares = np.r_[squares, precision * np.sum(residuals**2)]
            expected = np.r_[expected, freedom - set_leverage]
            sensitivity = np.vstack([sensitivity, np.arange(len(hyperparameters)) == replicates.hyperparameter])
            log_determinant, count = log_determinant - freedom * np.log(precision), count + freedom
        scale = max(squares.sum() / (count * output_count), 1e-200)
        squares, expected = np.maximum(squares / scale, 1e-12), output_count * np.maximum(expected, 1e-12)

        prior_precision = np.divide(
            1, self.prior_width**2, out=np.zeros_like(hyperparameters), where=self.prior_width > 0
        )
        offset = hyperparameters - self.prior_mean
        cost = output_count * (log_determinant + count * np.log(scale)) + prior_precision @ offset**2
        gradient = (expected - squares) @ sensitivity / 2 + prior_precision * offset
        # With the logarithmic mean as its weight, a single variance takes MacKay's fixed-point step.
        log_ratio = np.log(squares / expected) + 1e-9
        weight = expected * np.expm1(log_ratio) / log_ratio / 2
        centred = sensitivity - weight @ sensitivity / weight.sum()
        curvature = (centred.T * weight) @ centred + np.diag(prior_precision)
        return Solution(hyperparameters, scale, coefficients, np.sqrt(scale) * root, cost / 2, gradient, curvature)
