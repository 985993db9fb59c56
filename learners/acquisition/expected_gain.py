"""Choose the simulations, and their seeds, that are expected to cut the error of the posterior the most.

The error is a sum of variances of linear functionals g of the regression's coefficients β. One more simulation with
the design row φ and the noise variance v lowers each by (gᵀΣφ)² / (v + φᵀΣφ), whatever it returns (Cohn 1996), where
Σ is the covariance of β. A new seed also lowers the error of the noise covariance and of the compressor.
"""

from dataclasses import dataclass

import numpy as np

from lensloop.learners.checks.convergence import ErrorBudget
from lensloop.learners.numerics.regression import Solution
from lensloop.learners.posterior.fit import Fit
from lensloop.learners.posterior.sensitivity import Sensitivity, list_parameters_of_interest

SEED_RADIUS_SIGMA = 8.0
"""The distance from the posterior at which a new seed has half its worth for the noise."""
MAX_FUNCTIONALS = 24
MAX_BANDS = 6
"""Only the bands of summaries that add the most to the error are followed."""
OTHER_PARAMETER_WEIGHT = 0.3
"""Of the error of all other parameters together, where a parameter of interest has 1."""
WIDTH_WEIGHT = 0.5
"""Of the error of a width, where that of the mean has 1."""
COMPRESSION_WEIGHT = 1.0
"""The fraction of the discarded axes along which an error of the mean's slope passes noise into the summaries."""


@dataclass(frozen=True)
class GainModel:
    """The present error of the posterior, and how it depends on the regression."""

    fit: Fit
    sensitivity: Sensitivity
    budget: ErrorBudget
    matched_label: int | None
    """The label of the seed that new simulations may share; None if they may not, or if none has succeeded yet."""

    def select_simulations(
        self, points: np.ndarray, count: int, chosen: np.ndarray, is_chosen_matched: np.ndarray, *, is_reusable: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Select simulations one at a time, each for its gain after all earlier ones.

        Args:
            points: The candidates, (point, parameter), in learning coordinates.
            count: How many to select.
            chosen: The points that will be simulated in any case, (point, parameter).
            is_chosen_matched: (point,) of bool: those of them that have the shared seed.
            is_reusable: Whether a candidate may be selected with the shared seed and again with a new one.

        Returns:
            The index of each selected candidate, and whether it takes the shared seed.
        """
        baseline = self.fit.model.baseline
        model, training = baseline.fit.model, self.fit.training
        option_count = 1 if self.matched_label is None else 2
        is_matched = np.r_[np.repeat(np.arange(option_count) > 0, len(points)), is_chosen_matched & (option_count > 1)]
        rows = np.concatenate([points] * option_count + [chosen])
        rows = np.where(training.is_fast, self.fit.posterior_gaussian.mean, rows)
        terms, distance = model.basis.evaluate(rows), training.compute_distance(rows)
        design = model.build_design(terms, np.where(is_matched, self.matched_label or 0, -1), np.full(len(rows), -1))
        loadings = model.build_noise_loadings(terms, distance, is_matched, np.median(training.row_counts))

        weights, bands = self._weight_functions(), []
        for functionals, solution in self._list_bands(weights):
            features = design @ solution.root
            noise = solution.compute_noise_variance(loadings)
            bands.append(_Band(features, features @ functionals.T, noise + np.vecdot(features, features), noise))
        seed_count = baseline.noise.weights.sum()
        seed_loss = seed_count * weights @ (self.budget.noise + self.budget.compression)
        # A far simulation's noise is not that of the posterior, and the checks cannot use it.
        seed_value = ~is_matched / (
            1 + (self.fit.training.compute_distance(rows, self.fit.posterior_gaussian) / SEED_RADIUS_SIGMA) ** 4
        )
        seed_value *= seed_count / training.groups.seed_count if training.row_counts.max() > 1 else 1

        is_available, selected = np.arange(len(rows)) < option_count * len(points), []
        for step in range(len(chosen) + count):
            index = option_count * len(points) + step
            if step >= len(chosen):
                gain = sum(band.compute_gains() for band in bands) + seed_loss * seed_value / (seed_count + 1) ** 2
                index = int(np.argmax(np.where(is_available, gain, -np.inf)))
                is_available[index if is_reusable else slice(index % len(points), None, len(points))] = False
                selected.append(index)
            seed_count += seed_value[index]
            for band in bands:
                band.add_simulation(index)
        return np.array(selected, int) % len(points), is_matched[selected]

    def _weight_functions(self) -> np.ndarray:
        """Return the weight of each function of `Sensitivity` in the error."""
        task = self.fit.context.task
        is_primary = np.isin(task.space.reported, list_parameters_of_interest(task))
        weights = np.where(is_primary, 1, OTHER_PARAMETER_WEIGHT / np.sqrt(max(int(np.sum(~is_primary)), 1)))
        return np.r_[weights, WIDTH_WEIGHT * weights]

    def _list_bands(self, weights: np.ndarray) -> list[tuple[np.ndarray, Solution]]:
        """Return, for the bands that matter, the functionals of their whitened coefficients and their solution."""
        baseline, sensitivity = self.fit.model.baseline, self.sensitivity
        mean_fit, term_count, root = baseline.fit, baseline.ensemble.basis.term_count, np.sqrt(weights)
        pairs = []
        for band, solution in zip(mean_fit.bands, mean_fit.solutions, strict=True):
            functionals = (sensitivity.to_mean * baseline.unit[:, None] * root[:, None, None])[:, band]
            pairs.append((functionals.reshape(-1, term_count), solution))
        # The compressor's axes come from one fit to all whitened features, unless cheap simulations gave them.
        if (pooled := self.fit.context.data_fit.pooled).model.basis is mean_fit.model.basis:
            discarded_count = max(self.fit.training.data.shape[1] - len(baseline.unit), 0)
            factor = np.sqrt(COMPRESSION_WEIGHT * discarded_count) * root[:, None]
            pairs.append((factor * sensitivity.projections, pooled.solutions[0]))
        bands = []
        for functionals, solution in pairs:
            _, sizes, axes = np.linalg.svd(functionals @ solution.root[:term_count], full_matrices=False)
            bands.append((sizes[:MAX_FUNCTIONALS, None] * axes[:MAX_FUNCTIONALS], solution))
        return sorted(bands, key=lambda band: -np.sum(band[0] ** 2))[:MAX_BANDS]


@dataclass
class _Band:
    """The posterior of one band's coefficients, whitened by its value before the batch."""

    features: np.ndarray
    """(candidate, column)."""
    covariances: np.ndarray
    """(candidate, functional): between each candidate's result and each functional."""
    variances: np.ndarray
    """(candidate,): of each candidate's result."""
    noise: np.ndarray
    """(candidate,)."""
    updates: np.ndarray | None = None
    """(update, column): the covariance is now the identity less updates.T @ updates."""

    def compute_gains(self) -> np.ndarray:
        return np.vecdot(self.covariances, self.covariances) / self.variances

    def add_simulation(self, index: int) -> None:
        updates = self.features[:0] if self.updates is None else self.updates
        width, feature = np.sqrt(self.variances[index]), self.features[index]
        update = (feature - updates.T @ (updates @ feature)) / width
        covariance = self.features @ update
        self.covariances -= np.outer(covariance, self.covariances[index] / width)
        self.variances = np.maximum(self.variances - covariance**2, self.noise)
        self.updates = np.vstack([updates, update])
