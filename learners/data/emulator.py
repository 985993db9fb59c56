"""The mean and covariance of the uncompressed data near the posterior, fitted once without each fold."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg

from lensloop.learners.data.mean_model import MeanFit, MeanModel, NoiseSample, Variance, choose_basis, split_outputs
from lensloop.learners.data.training_set import TrainingSet
from lensloop.learners.numerics.basis import Basis
from lensloop.learners.numerics.covariance import CovarianceStructure, select_covariance_structure
from lensloop.learners.numerics.log_variance import fit_log_variance
from lensloop.learners.numerics.smoothing import generate_kernels, select_direction_filter

LOCAL_RADIUS_SIGMA = 4.0
SEPARATE_AXIS_COUNT = 3
"""The leading axes whose mean has hyperparameters of its own."""
APPROXIMATE_COVARIANCE_BONUS_NATS = 3.0
"""By how much an approximate covariance must lose in held-out likelihood to be set aside."""


@dataclass(frozen=True)
class Emulator:
    """A Gaussian model: data @ `whitening` has the mean basis(point) @ `mean` and unit covariance.

    The whitened axes are ordered by how much the mean moves along them near the posterior.
    """

    basis: Basis
    whitening: np.ndarray
    """(feature, axis)."""
    mean: np.ndarray
    """(term, axis)."""

    def predict(self, points: np.ndarray) -> np.ndarray:
        """Predict the whitened mean, (point, axis).

        Args:
            points: (point, parameter), in learning coordinates.
        """
        return self.basis.evaluate(points) @ self.mean


@dataclass(frozen=True)
class DataFit:
    """A fit to all rows. It settles what the folds share: the basis, the hyperparameters and the weights."""

    pooled: MeanFit
    """Of the whitened features, with one band."""
    banded: MeanFit
    """Of the whitened principal axes."""
    coefficients: np.ndarray
    """Of the mean, (term, feature), in standardised units."""
    noise: NoiseSample
    """In standardised units, as at the posterior: divided by the root of the noise scale."""

    @property
    def model(self) -> MeanModel:
        """The regression problem."""
        return self.banded.model


def fit_data(training: TrainingSet, approximate_covariance: np.ndarray | None = None) -> DataFit:
    """Fit the mean and sample the noise, each in turn with the other's last estimate.

    Args:
        training: The simulations.
        approximate_covariance: (feature, feature), in standardised units.
    """
    data, model = training.data, MeanModel(training, choose_basis(training))
    pooled, banded = model.fit(data), None
    noise, coefficients = pooled.extract_noise(data), pooled.coefficients
    for _ in range(2):
        variance = noise.weights @ noise.residuals**2
        sizes = training.average_rows((noise.residuals**2 @ (1 / (variance + 1e-12 * variance.mean())))[:, None])
        log_scale = fit_log_variance(model.basis, model.terms, sizes, np.bincount(training.owner, noise.weights))
        log_scale[0] = 0
        term_covariance = _compute_term_covariance(model, _compute_local_weights(training))
        model = MeanModel(training, model.basis, log_scale)
        noise = _remove_noise_scale(noise, model)
        if banded:
            model = replace(model, basis=_extend_basis(training, banded, len(log_scale)))
        whitening = CovarianceEstimator.from_noise(training, noise, approximate_covariance, search=False).whiten()
        del noise  # It is as large as the data, as is `whitened`.
        pooled = model.fit(data @ whitening, start=pooled)
        model = replace(model, log_seed_slope=pooled.solutions[0].hyperparameters[Variance.SEED_SLOPE])
        whitening = whitening @ _find_principal_axes(coefficients @ whitening, term_covariance)
        whitened, colouring = data @ whitening, linalg.inv(whitening)
        banded = model.fit(whitened, split_outputs(data.shape[1], SEPARATE_AXIS_COUNT), banded)
        noise, coefficients = banded.extract_noise(whitened), banded.coefficients @ colouring
        del whitened
        noise = replace(noise, residuals=noise.residuals @ colouring)
    assert banded
    return DataFit(pooled, banded, coefficients, _remove_noise_scale(noise, model))


def _extend_basis(training: TrainingSet, pilot: MeanFit, kept_count: int) -> Basis:
    """Choose the full basis. It starts with the pilot's first terms, on which the noise scale is defined."""
    basis, kept = choose_basis(training, pilot), pilot.model.basis.powers[:kept_count]
    is_new = ~(basis.powers[:, None] == kept).all(2).any(1)
    return replace(basis, powers=np.concatenate([kept, basis.powers[is_new]]))


def _remove_noise_scale(noise: NoiseSample, model: MeanModel) -> NoiseSample:
    return replace(
        noise, residuals=noise.residuals / np.sqrt(model.training.expand_to_rows(model.noise_scale))[:, None]
    )


@dataclass(frozen=True)
class CovarianceEstimator:
    """Each fold's scatter, in the frame and with the structure that predict held-out noise best."""

    frame: np.ndarray
    """(feature, feature): the identity, or the symmetric whitening of an approximate covariance."""
    scatters: np.ndarray
    """(fold, feature, feature): weighted sums of outer products of noise @ frame."""
    weight_sums: np.ndarray
    """(fold,)."""
    structure: CovarianceStructure
    is_approximate: bool
    """Whether the frame is that of the approximate covariance."""

    @classmethod
    def from_noise(
        cls, training: TrainingSet, noise: NoiseSample, approximate_covariance: np.ndarray | None, *, search: bool
    ) -> CovarianceEstimator:
        """Choose the frame and the structure.

        Args:
            training: The simulations.
            noise: Their noise.
            approximate_covariance: (feature, feature), in standardised units.
            search: Whether to compare structures, which costs about a hundred factorisations. If not, the correlations
                are shrunk uniformly.
        """
        size, folds = noise.residuals.shape[1], training.expand_to_rows(training.fold)
        weighted = noise.residuals * np.sqrt(noise.weights)[:, None]
        scatters = np.array([(part := weighted[folds == fold]).T @ part for fold in range(training.fold_count)])
        weight_sums = np.bincount(folds, noise.weights, training.fold_count) + 1e-12
        frames = [np.eye(size)]
        if approximate_covariance is not None:
            scale = np.sqrt(np.diag(approximate_covariance))
            values, vectors = linalg.eigh(approximate_covariance / scale / scale[:, None])
            frames.append(vectors / np.sqrt(np.maximum(values, 1e-10)) @ vectors.T / scale[:, None])
        uniform = CovarianceStructure(np.zeros(size, int), shrinkage=2.0)
        if len(frames) == 1 and not search:
            return cls(frames[0], scatters, weight_sums, uniform, False)
        options = []
        for index, frame in enumerate(frames):
            framed = frame.T @ scatters @ frame if index else scatters
            positions, length = training.standardiser.kept, len(training.standardiser.constant)
            structure, loss, weight = select_covariance_structure(
                framed, weight_sums, positions, length, None if search else uniform
            )
            loss -= weight * np.linalg.slogdet(frame)[1] + index * APPROXIMATE_COVARIANCE_BONUS_NATS
            options.append((loss, cls(frame, framed, weight_sums, structure, bool(index))))
        return min(options, key=lambda option: option[0])[1]

    def whiten(self, held_out: int | None = None) -> np.ndarray:
        """Return a matrix, (feature, axis), that gives the noise unit covariance.

        Args:
            held_out: A fold to leave out.
        """
        is_used = np.arange(len(self.scatters)) != held_out
        weight = self.weight_sums[is_used].sum()
        covariance = self.structure.regularise(self.scatters[is_used].sum(0) / weight, max(weight, 1))
        return self.frame @ linalg.solve_triangular(linalg.cholesky(covariance), np.eye(len(covariance)))


def fit_emulators(fit: DataFit, covariance: CovarianceEstimator) -> list[Emulator]:
    """Fit one emulator without each fold.

    Args:
        fit: Gives the regression problem and its hyperparameters.
        covariance: Gives each fold's whitening.
    """
    model, training, emulators = fit.model, fit.model.training, []
    standardiser, count = training.standardiser, min(len(training.scale) + 2, training.data.shape[1])
    axes, noise = _measure_axes(fit, whitening := covariance.whiten(), None, count)
    signal = np.vecdot(  # type: ignore[call-overload]  # NumPy's stubs omit `axis`.
        fit.coefficients, _compute_term_covariance(model, np.ones(len(model.terms))) @ fit.coefficients, axis=0
    )
    kernels = generate_kernels(standardiser.kept, len(standardiser.constant), np.sqrt(np.maximum(signal, 0)))
    smoother = select_direction_filter(kernels, whitening, axes[:, : len(noise)], noise)
    for fold in range(training.fold_count):
        # The axes too must not see the fold, or they would follow its noise.
        axes, noise = _measure_axes(fit, whitening := covariance.whiten(fold), fold, count)
        if smoother:
            axes[:, : len(noise)] = smoother.filter_directions(whitening, axes[:, : len(noise)], noise)
            axes = linalg.qr(axes)[0]
        whitening = whitening @ axes
        mean = model.refit(training.data @ whitening, fit.banded, fold).coefficients
        emulators.append(Emulator(model.basis, whitening, mean))
    return emulators


def _measure_axes(
    fit: DataFit, whitening: np.ndarray, held_out: int | None, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the principal axes of the mean, and the variance of an entry's error in each of the first `count`."""
    model = fit.model
    rough = model.refit(model.training.data @ whitening, fit.pooled, held_out)
    term_covariance = _compute_term_covariance(model, _compute_local_weights(model.training))
    axes = _find_principal_axes(rough.coefficients, term_covariance)
    means = rough.coefficients @ axes[:, :count]
    functionals = term_covariance @ means
    functionals /= np.vecdot(functionals, means, axis=0) + 1e-300  # type: ignore[call-overload]
    (solution,) = rough.solutions
    return axes, np.sum((functionals.T @ solution.root[: model.basis.term_count]) ** 2, axis=1) + 1e-12


def _compute_term_covariance(model: MeanModel, weights: np.ndarray) -> np.ndarray:
    training, terms = model.training, model.terms
    if training.is_fast.any():
        terms, weights = model.row_terms, training.expand_to_rows(weights / training.row_counts)
    return np.cov(terms.T, aweights=weights, ddof=0)


def _compute_local_weights(training: TrainingSet) -> np.ndarray:
    """Return weights that keep the simulations within a few σ of the posterior, and at least half of them."""
    return 1 / (1 + (training.distance / max(LOCAL_RADIUS_SIGMA, np.median(training.distance))) ** 6)


def _find_principal_axes(coefficients: np.ndarray, term_covariance: np.ndarray) -> np.ndarray:
    """Return an orthogonal matrix whose columns are sorted by the variance of the mean along them."""
    return linalg.eigh(coefficients.T @ term_covariance @ coefficients, driver="evd")[1][:, ::-1]
