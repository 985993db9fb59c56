"""The regression of data on parameters, with one noise model for all that rows share.

A row is μ(θ) plus independent parts, each with a variance that the evidence sets:

| Part | Shared by | Counts as |
|---|---|---|
| SEED | the simulations with one seed; it may drift linearly with θ (SEED_SLOPE) | noise |
| SIMULATION | the rows of one simulation | noise |
| ROW | the rows with one seed and one fast seed, but for MATCHED_ROW | noise |
| POINT | the simulations at one point | error of the mean |
| MISFIT | nothing; it grows with the distance from the posterior, where μ need not be accurate | error of the mean |
"""

from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property

import numpy as np
from scipy import sparse

from lensloop.learners.data.groups import label_equal_rows
from lensloop.learners.data.training_set import TrainingSet
from lensloop.learners.numerics.basis import Basis, compute_monomial_features, select_monomials
from lensloop.learners.numerics.log_variance import evaluate_log_variance
from lensloop.learners.numerics.regression import RegressionProblem, Replicates, Solution, Targets

MIN_MONOMIALS, MAX_MONOMIALS = 130, 360
MAX_EFFECT_COLUMNS = 256
"""For shared seeds, and again for shared points. Further groups count as one simulation each."""
MIN_REPEATED_POINTS = 8
"""With fewer, the variance of what a point's simulations share cannot be measured."""
MAX_LEVERAGE = 0.99
MAX_SLOPED_SEEDS = 4
MAX_HINGE_AXES = 4
HINGE_KNOTS_SIGMA = np.array([-6, -3, -1.5, -0.7, 0, 0.7, 1.5, 3, 6])
HINGE_WIDTH_SIGMA = 0.3
MIN_MISFIT_DISTANCE_SIGMA = 3.0


class Variance(IntEnum):
    """The index of each log variance among the hyperparameters. The monomials' hyperparameters follow."""

    SEED = 0
    SIMULATION = 1
    ROW = 2
    SEED_SLOPE = 3
    POINT = 4
    MISFIT_2 = 5
    MISFIT_4 = 6
    MISFIT_6 = 7
    CONSTANT = 8
    HINGE = 9
    MATCHED_ROW = 10


NOISE_PARTS = (Variance.SEED, Variance.SIMULATION, Variance.ROW)


def get_monomial_prior(parameter_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the prior mean and width of the weights of `compute_monomial_features`.

    Args:
        parameter_count: The number of variables.
    """
    # A smooth function's terms fall by about e a degree. The overall size is left to the data.
    mean = np.r_[2.0, -2.0, 0, 0, np.zeros(2 * parameter_count)]
    return mean, np.r_[8.0, 2, 2, 2, np.full(2 * parameter_count, 2.0)]


def choose_basis(training: TrainingSet, pilot: MeanFit | None = None) -> Basis:
    """Choose the basis functions.

    Args:
        training: The simulations.
        pilot: A fit in a smaller basis, which shows the monomials that matter. Without it, the basis is that small one.
    """
    gaussian, parameter_count = training.posterior_gaussian, len(training.scale)
    if pilot is None:
        weights = get_monomial_prior(parameter_count)[0][None].copy()
        weights[:, 3] = -0.5  # Squares come before products, which reveals each parameter's own curvature.
        return Basis(gaussian.mean, training.scale, select_monomials(weights, MIN_MONOMIALS))
    weights = np.array([solution.hyperparameters[len(Variance) :] for solution in pilot.solutions])
    weights[:, 0] += np.log([solution.scale * solution.coefficients.shape[1] for solution in pilot.solutions])
    row_count = len(training.data) if training.is_fast.any() else training.groups.point.max() + 1
    quadratic_count = (parameter_count + 1) * (parameter_count + 2) // 2
    count = int(np.clip(1.5 * row_count, MIN_MONOMIALS, max(MAX_MONOMIALS, min(quadratic_count, row_count))))
    # Only an axis along which the posterior is narrow can hold a kink that the polynomial does not resolve.
    widths = np.sqrt(np.diag(gaussian.covariance)) / training.scale
    axes = [axis for axis in np.argsort(widths)[:MAX_HINGE_AXES] if widths[axis] < 0.4]
    hinges = [(a, knot * widths[a], HINGE_WIDTH_SIGMA * widths[a]) for a in axes for knot in HINGE_KNOTS_SIGMA]
    return Basis(gaussian.mean, training.scale, select_monomials(weights, count), np.reshape(hinges, (-1, 3)))


def split_outputs(count: int, separate_count: int) -> list[slice]:
    """Split outputs into bands that share their hyperparameters.

    Args:
        count: The number of outputs, which are sorted by how much their mean varies.
        separate_count: How many have a band of their own. After them, each band ends half as far again as the last.
    """
    edges = [0]
    while edges[-1] < count:
        width = 1 if edges[-1] < separate_count else count if edges[-1] >= 32 else max(2, edges[-1] * 2 // 3)
        edges.append(min(edges[-1] + width, count))
    return [slice(*edges[index : index + 2]) for index in range(len(edges) - 1)]


@dataclass(frozen=True)
class MeanModel:
    """The regression problem of one training set in one basis."""

    training: TrainingSet
    basis: Basis
    log_noise_scale: np.ndarray | None = None
    """(variance term, 1): a polynomial for the log of a factor on all noise variances; 0 at the posterior."""
    log_seed_slope: float | None = None
    """The hyperparameter SEED_SLOPE, where all features together have measured it. One output cannot tell a weak
    slope of its mean from a drift of the shared noise."""

    @cached_property
    def row_terms(self) -> np.ndarray:
        """The basis at each row, (row, term). Use it only where there are fast parameters."""
        return self.basis.evaluate(self.training.row_points)

    @cached_property
    def terms(self) -> np.ndarray:
        """The basis, averaged over each simulation's rows: (simulation, term)."""
        training = self.training
        return training.average_rows(self.row_terms) if training.is_fast.any() else self.basis.evaluate(training.points)

    def compute_noise_scale(self, terms: np.ndarray) -> np.ndarray:
        """Compute the factor on the noise variances.

        Args:
            terms: The basis at some points, (point, term).
        """
        if self.log_noise_scale is None:
            return np.ones(len(terms))
        return np.exp(np.clip(evaluate_log_variance(self.log_noise_scale, terms)[:, 0], -6, 6))

    @cached_property
    def noise_scale(self) -> np.ndarray:
        """(simulation,): see `compute_noise_scale`."""
        return self.compute_noise_scale(self.terms)

    @cached_property
    def shared_seeds(self) -> np.ndarray:
        """The labels of the seeds that have a column, the most used first."""
        return _list_repeated(self.training.groups.seed)

    @cached_property
    def shared_points(self) -> np.ndarray:
        """The labels of the points that have a column."""
        repeated = _list_repeated(self.training.groups.point)
        return repeated if len(repeated) >= MIN_REPEATED_POINTS else repeated[:0]

    def build_design(self, terms: np.ndarray, seed_labels: np.ndarray, point_labels: np.ndarray) -> np.ndarray:
        """Build rows of the design matrix: the basis, then the columns of shared points, seeds and seeds' slopes.

        Args:
            terms: The basis at some simulations, (simulation, term).
            seed_labels: (simulation,); -1 for a new seed.
            point_labels: (simulation,); -1 for a new point.
        """
        seeds = (seed_labels[:, None] == self.shared_seeds) * np.sqrt(self.compute_noise_scale(terms))[:, None]
        linear = terms[:, None, 1 : 1 + len(self.basis.centre)]
        slopes = (seeds[:, :MAX_SLOPED_SEEDS, None] * linear).reshape(len(terms), -1)
        return np.hstack([terms, point_labels[:, None] == self.shared_points, seeds, slopes])

    def build_noise_loadings(
        self, terms: np.ndarray, distance: np.ndarray, is_shared: np.ndarray, row_counts: np.ndarray
    ) -> np.ndarray:
        """Build the loadings of the variance that a simulation's mean row shares with no other.

        Args:
            terms: The basis at some simulations, (simulation, term).
            distance: Of each from the posterior, in σ: (simulation,).
            is_shared: (simulation,) of bool: whether its seed has a column.
            row_counts: (simulation,).

        Returns:
            (simulation, hyperparameter).
        """
        loadings, scale = np.zeros((len(terms), len(self._prior[0]))), self.compute_noise_scale(terms)
        loadings[:, Variance.SIMULATION] = scale
        loadings[:, Variance.SEED] = scale * ~is_shared * bool(len(self.shared_seeds))
        loadings[:, Variance.ROW] = scale * ~is_shared / row_counts * (self.training.row_counts.max() > 1)
        onset = max(MIN_MISFIT_DISTANCE_SIGMA, np.quantile(self.training.distance, 0.25))
        farthest = max((self.training.distance.max() / onset) ** 2 - 1, 1)
        excess = np.maximum((distance / onset) ** 2 - 1, 0) / farthest
        loadings[:, Variance.MISFIT_2 : Variance.MISFIT_6 + 1] = excess[:, None] ** [1, 2, 3]
        return loadings

    @cached_property
    def _prior(self) -> tuple[np.ndarray, np.ndarray]:
        """The hyperparameters' prior mean and width. One noise variance is fixed, as the unit of all the others."""
        entries = {
            Variance.SEED: (0, 0),
            Variance.SIMULATION: (-2, 4) if len(self.shared_seeds) else (0, 0),
            Variance.ROW: (0, 3),
            Variance.SEED_SLOPE: (-10, 3) if self.log_seed_slope is None else (self.log_seed_slope, 0),
            Variance.POINT: (-4, 3),
            Variance.MISFIT_2: (-3, 4),
            Variance.MISFIT_4: (-2, 4),
            Variance.MISFIT_6: (-1, 4),
            Variance.CONSTANT: (16, 0),
            Variance.HINGE: (-14, 4),
            Variance.MATCHED_ROW: (-2, 4),
        }
        mean, width = np.hstack([np.array(list(entries.values())).T, get_monomial_prior(len(self.basis.centre))])
        return mean, width

    @cached_property
    def problem(self) -> RegressionProblem:
        """The regression, whose units are the simulations."""
        training, groups = self.training, self.training.groups
        design = self.build_design(self.terms, groups.seed, groups.point)
        is_shared = np.isin(groups.seed, self.shared_seeds)
        loadings = self.build_noise_loadings(self.terms, training.distance, is_shared, training.row_counts)
        loadings[:, Variance.SEED] *= groups.seed_sizes
        features, monomial_count = np.zeros((design.shape[1], loadings.shape[1])), len(self.basis.powers)
        features[:monomial_count, len(Variance) :] = compute_monomial_features(self.basis.powers)
        features[0, Variance.CONSTANT] = 1
        counts = [len(self.basis.hinges), len(self.shared_points), len(self.shared_seeds)]
        counts.append(design.shape[1] - monomial_count - sum(counts))
        kinds = np.repeat([Variance.HINGE, Variance.POINT, Variance.SEED, Variance.SEED_SLOPE], counts)
        features[np.arange(monomial_count, len(features)), kinds] = 1
        replicates = []
        within = self._compute_deviations(self.row_terms, self.terms) if training.is_fast.any() else None
        for index, (rows, variance) in enumerate(self._replicate_sets):
            freedom = (training.weight * (1 - 1 / training.row_counts))[training.owner[rows]]
            if variance == Variance.MATCHED_ROW:
                freedom *= 1 - 1 / np.bincount(self.draw_labels)[self.draw_labels]
            padding = [(0, 0), (0, design.shape[1] - self.basis.term_count)]
            columns = np.pad(within[index], padding) if within else None
            replicates.append(Replicates(training.owner[rows], freedom, columns, variance))
        return RegressionProblem(design, features, loadings, *self._prior, tuple(replicates))

    @cached_property
    def _fold_problems(self) -> list[RegressionProblem]:
        return [self.problem.select_units(self.training.fold != fold) for fold in range(self.training.fold_count)]

    @cached_property
    def is_matched_row(self) -> np.ndarray:
        """(row,) of bool: the fast draws whose fast seed other simulations share."""
        training = self.training
        return training.expand_to_rows(training.groups.seed_sizes > 1) & training.is_fast.any()

    @cached_property
    def draw_labels(self) -> np.ndarray:
        """(matched row,): a label for each pair of a seed and a fast seed."""
        training = self.training
        pairs = np.column_stack([training.expand_to_rows(training.groups.seed), training.realisation])
        return label_equal_rows(pairs[self.is_matched_row])

    @cached_property
    def _replicate_sets(self) -> list[tuple[np.ndarray, Variance]]:
        """The rows of each set of replicates, as a mask, and its variance."""
        sets = [(self.is_matched_row, Variance.MATCHED_ROW), (~self.is_matched_row, Variance.ROW)]
        return [(rows, variance) for rows, variance in sets if rows.any() and self.training.row_counts.max() > 1]

    def compute_draw_effects(self, residuals: np.ndarray) -> np.ndarray:
        """Estimate the noise that rows share through their fast seed.

        Args:
            residuals: Of the matched rows, (matched row, output).
        """
        training, labels = self.training, self.draw_labels
        owner = training.owner[self.is_matched_row]
        width, weights = np.sqrt(self.noise_scale[owner])[:, None], training.weight[owner]
        average = sparse.csr_array((weights / np.bincount(labels, weights)[labels], (labels, np.arange(len(labels)))))
        return width * (average @ (residuals / width))[labels]

    def _compute_deviations(self, values: np.ndarray, means: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return each set's weighted deviations from the simulations' means, and from what fast seeds share."""
        training, is_matched = self.training, self.is_matched_row
        if not self._replicate_sets:
            return ()
        deviations = values - training.expand_to_rows(means)
        # With rows missing, centring on fast seeds and on simulations in turn converges to centring on both.
        for _ in range(is_matched.any() * (1 + 3 * bool(np.ptp(training.row_counts)))):
            deviations[is_matched] -= self.compute_draw_effects(deviations[is_matched])
            deviations -= training.expand_to_rows(training.average_rows(deviations))
        deviations *= training.expand_to_rows(np.sqrt(training.weight / self.noise_scale))[:, None]
        return tuple(deviations[rows] for rows, _ in self._replicate_sets)

    def _split_targets(self, values: np.ndarray, bands: list[slice]) -> tuple[np.ndarray, list[Targets]]:
        """Return the outputs' level near the posterior, and each band's targets without it."""
        means = self.training.average_rows(values)
        level = np.average(means, axis=0, weights=self.training.weight)
        deviations = self._compute_deviations(values, means)
        return level, [Targets(means[:, b] - level[b], tuple(each[:, b] for each in deviations)) for b in bands]

    def fit(self, values: np.ndarray, bands: list[slice] | None = None, start: MeanFit | None = None) -> MeanFit:
        """Fit the mean, with the hyperparameters that maximise the evidence.

        Args:
            values: (row, output).
            bands: The outputs that share their hyperparameters; by default all of them.
            start: A fit with the same bands, to start the search from. Without it, each band starts from the last.
        """
        bands = bands or [slice(0, values.shape[1])]
        level, targets = self._split_targets(values, bands)
        solutions: list[Solution] = []
        for index, band_targets in enumerate(targets):
            previous = start.solutions[index] if start else solutions[-1] if solutions else None
            solutions.append(
                self.problem.maximise_evidence(band_targets, previous.hyperparameters if previous else None)
            )
        return MeanFit(self, level, bands, solutions)

    def refit(self, values: np.ndarray, fit: MeanFit, held_out: int | None = None, roughness: float = 0) -> MeanFit:
        """Fit the mean with the hyperparameters of another fit.

        Args:
            values: (row, output).
            fit: Gives the bands and their hyperparameters.
            held_out: A fold to leave out.
            roughness: How far to raise the prior variance of curvature and kinks, in σ of the hyperparameters.
        """
        level, targets = self._split_targets(values, fit.bands)
        problem = self.problem if held_out is None else self._fold_problems[held_out]
        if held_out is not None:
            targets = [self.problem.select_targets(each, self.training.fold != held_out) for each in targets]
        is_free = problem.prior_width > 0
        direction = np.isin(np.arange(len(is_free)), [Variance.HINGE, len(Variance) + 1])[is_free]
        solutions = []
        for band_targets, solution in zip(targets, fit.solutions, strict=True):
            shift = np.zeros(len(is_free))
            shift[is_free] = np.linalg.solve(solution.curvature[np.ix_(is_free, is_free)], direction)
            shift *= roughness / np.sqrt(direction @ shift[is_free])
            solutions.append(problem.solve(band_targets, solution.hyperparameters + shift))
        return replace(fit, model=self, level=level, solutions=solutions)

    def predict_rows(self, coefficients: np.ndarray) -> np.ndarray:
        """Evaluate a function at every row.

        Args:
            coefficients: (term, output).
        """
        if self.training.is_fast.any():
            return self.row_terms @ coefficients
        return self.training.expand_to_rows(self.terms @ coefficients)


def _list_repeated(labels: np.ndarray) -> np.ndarray:
    sizes = np.bincount(labels)
    return np.argsort(-sizes, kind="stable")[: min(np.count_nonzero(sizes > 1), MAX_EFFECT_COLUMNS)]


@dataclass(frozen=True)
class NoiseSample:
    """Residuals that are distributed as the noise is."""

    residuals: np.ndarray
    """(row, output), corrected for what the fit has absorbed."""
    weights: np.ndarray
    """(row,): each row's worth for a variance, where an independent row near the posterior has 1."""


@dataclass(frozen=True)
class MeanFit:
    """The posterior of the mean of several outputs."""

    model: MeanModel
    level: np.ndarray
    """(output,): what was subtracted from the outputs before the regression."""
    bands: list[slice]
    solutions: list[Solution]
    """One for each band."""

    @cached_property
    def coefficients(self) -> np.ndarray:
        """The posterior mean of μ, (term, output)."""
        coefficients = np.hstack([solution.coefficients[: self.model.basis.term_count] for solution in self.solutions])
        coefficients[0] += self.level
        return coefficients

    def get_variances(self, solution: Solution) -> dict[Variance, float]:
        """Return the variance of each part that the training set has, in the outputs' squared units.

        Args:
            solution: One of `solutions`.
        """
        model = self.model
        is_present = {
            Variance.SEED: len(model.shared_seeds) > 0,
            Variance.SIMULATION: True,
            Variance.ROW: bool(model.problem.replicates),
            Variance.MATCHED_ROW: model.is_matched_row.any(),
            Variance.POINT: len(model.shared_points) > 0,
        }
        return {part: solution.scale * np.exp(solution.hyperparameters[part]) * on for part, on in is_present.items()}

    @cached_property
    def correlations(self) -> tuple[float, float]:
        """The correlation of the noise between simulations with one seed, and between the rows of one simulation."""
        parts = [self.get_variances(solution) for solution in self.solutions]
        seed, simulation, row = np.array([[each[part] for part in NOISE_PARTS] for each in parts]).T
        sizes = [solution.coefficients.shape[1] for solution in self.solutions]
        shared = seed / (seed + simulation)
        if self.model.is_matched_row.any():
            shared = np.maximum(shared, 1 - np.array([each[Variance.MATCHED_ROW] for each in parts]) / row)
        fractions = shared, (seed + simulation) / (seed + simulation + row)
        between_simulations, between_rows = np.sqrt(np.average(np.square(fractions), axis=1, weights=sizes))
        return float(between_simulations), float(between_rows)

    def remove_shared(self, values: np.ndarray) -> np.ndarray:
        """Subtract the mean, and the noise that a row shares with other simulations, as fitted without its own.

        Args:
            values: The fitted outputs, (row, output).
        """
        model, term_count = self.model, self.model.basis.term_count
        effects = np.hstack([solution.coefficients[term_count:] for solution in self.solutions])
        shared = model.training.expand_to_rows(model.problem.design[:, term_count:] @ effects)
        residuals = values - model.predict_rows(self.coefficients) - shared
        averages = model.training.average_rows(residuals)
        for band, solution in zip(self.bands, self.solutions, strict=True):
            noise = solution.compute_noise_variance(model.problem.noise_loadings)
            leverage = np.minimum(np.sum((model.problem.design @ solution.root) ** 2, axis=1) / noise, MAX_LEVERAGE)
            residuals[:, band] += model.training.expand_to_rows(
                averages[:, band] * (leverage / (1 - leverage))[:, None]
            )
        if model.is_matched_row.any():
            draws = model.compute_draw_effects(residuals[model.is_matched_row])
            residuals[model.is_matched_row] -= self.correlations[0] * draws
        return residuals

    def _compute_row_variances(self, solution: Solution, loadings: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance of a row's noise, and that plus its misfit, for each simulation of `loadings`."""
        parts, misfit = self.get_variances(solution), slice(Variance.MISFIT_2, Variance.MISFIT_6 + 1)
        noise = loadings[:, Variance.SIMULATION] * sum(parts[part] for part in NOISE_PARTS)
        return noise, noise + solution.scale * loadings[:, misfit] @ np.exp(solution.hyperparameters[misfit])

    def standardise_residuals(self, other: TrainingSet, is_held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Divide residuals by their expected size, for a fit with one band.

        Args:
            other: A training set that holds the fitted rows, and more.
            is_held_out: (row,) of bool: its rows that the fit has not seen.

        Returns:
            The residuals, (row, output), and whether the mean's error and misfit exceed the noise at each row.
        """
        model, (solution,) = self.model, self.solutions
        outer = MeanModel(other, model.basis)
        distance, is_shared = model.training.compute_distance(other.points), np.zeros(len(other.points), bool)
        loadings = model.build_noise_loadings(outer.terms, distance, is_shared, other.row_counts)
        noise, total = map(other.expand_to_rows, self._compute_row_variances(solution, loadings))
        error = other.expand_to_rows(np.sum((outer.terms @ solution.root[: model.basis.term_count]) ** 2, axis=1))
        variance = np.where(is_held_out, total + error, np.maximum(total - error, 1e-3 * total))
        residuals = (other.data - outer.predict_rows(self.coefficients)) / np.sqrt(variance)[:, None]
        return residuals, total + error > 2 * noise

    def extract_noise(self, values: np.ndarray) -> NoiseSample:
        """Turn the residuals from the mean into a sample of the noise.

        A residual has the variance of the noise and the misfit, less the posterior variance of the mean there.

        Args:
            values: The fitted outputs, (row, output).
        """
        model, training = self.model, self.model.training
        column_count = model.basis.term_count + len(model.shared_points)
        design = model.problem.design[:, :column_count]
        residuals, purity = values - model.predict_rows(self.coefficients), np.zeros(len(design))
        for band, solution in zip(self.bands, self.solutions, strict=True):
            effects = design[:, model.basis.term_count :] @ solution.coefficients[model.basis.term_count : column_count]
            noise, total = self._compute_row_variances(solution, model.problem.noise_loadings)
            remaining = np.maximum(total - np.sum((design @ solution.root[:column_count]) ** 2, axis=1), 1e-3 * total)
            residuals[:, band] -= training.expand_to_rows(effects)
            residuals[:, band] *= training.expand_to_rows(np.sqrt(noise / remaining))[:, None]
            purity += residuals[:, band].shape[1] * (noise * remaining / total**2) ** 2
        # Correlated rows repeat each other's squares in proportion to the square of their correlation.
        between_simulations, between_rows = self.correlations
        repetitions = 1 + (training.groups.seed_sizes - 1) * between_simulations**2
        repetitions = repetitions * (1 + (training.row_counts - 1) * between_rows**2)
        weights = training.weight * purity / values.shape[1] / repetitions
        return NoiseSample(residuals, training.expand_to_rows(weights))
