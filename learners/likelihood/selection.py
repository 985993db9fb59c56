"""Choose a compressor by how well its likelihood tells held-out simulations' parameters from nearby ones."""

from dataclasses import dataclass, replace

import numpy as np
import scipy
from scipy import special

from lensloop.learners.data.emulator import CovarianceEstimator, DataFit
from lensloop.learners.data.training_set import TrainingSet
from lensloop.learners.errors import LearnerError
from lensloop.learners.likelihood.ensemble import Ensemble
from lensloop.learners.numerics.normality import measure_structure
from lensloop.learners.numerics.resampling import compute_mean_and_error
from lensloop.learners.priors.coordinates import Coordinates
from lensloop.learners.settings import COMPRESSORS, LearnerSettings

NEGATIVE_SAMPLE_COUNT = 31
MAX_VALIDATION_COUNT = 384
"""In each fold."""
MAX_UNCOMPRESSED_FEATURES = 40
MIN_NEURAL_ROWS = 200
MIN_NONLINEAR_SEEDS = 100
MIN_EXCESS_KURTOSIS = 1.0
SIGNIFICANCE_THRESHOLD_SIGMA = 2.0


@dataclass(frozen=True)
class ContrastiveValidationSet:
    """Held-out simulations, each among negative samples of its parameters."""

    rows: np.ndarray
    """(simulation,): the row that stands for each."""
    fold: np.ndarray
    """(simulation,)."""
    points: np.ndarray
    """(simulation, 1 + negative sample, parameter): the true point first."""
    allowed: np.ndarray
    """(simulation, 1 + negative sample) of bool: whether the prior allows the point."""

    @classmethod
    def draw_samples(
        cls, training: TrainingSet, coordinates: Coordinates, rng: np.random.Generator
    ) -> ContrastiveValidationSet:
        """Draw negative samples for the simulations nearest the posterior.

        Args:
            training: The simulations.
            coordinates: Give the prior's support.
            rng: For the negative samples.
        """
        order = training.list_independent(training.distance)
        chosen = order[: max(min(MAX_VALIDATION_COUNT * training.fold_count, len(order) * 4 // 5), 1)]
        rows, parameter_count = training.checked_row[chosen], training.points.shape[1]
        # At this spread a likelihood as sharp as the posterior earns two nats, short of the ceiling of log 32.
        offset_factor = np.sqrt(np.expm1(4 / max(parameter_count, 2))) * training.posterior_gaussian.cholesky_factor
        offsets = rng.standard_normal((len(chosen), 1 + NEGATIVE_SAMPLE_COUNT, parameter_count)) @ offset_factor.T
        points = training.row_points[rows, None] + offsets - offsets[:, :1]
        allowed = coordinates.is_in_support(points)
        allowed[:, 0] = True
        return cls(rows, training.fold[chosen], np.where(allowed[..., None], points, points[:, :1]), allowed)

    def compute_scores(self, validation: Ensemble, summaries: np.ndarray) -> np.ndarray:
        """Compute the log odds gained for each true point, in nats. Unlike densities, they compare compressors.

        Args:
            validation: An ensemble whose member k has not seen fold k.
            summaries: Cross-fitted, (row, summary).
        """
        values = compute_held_out_log_likelihood(validation, self.fold, self.points, summaries[self.rows])
        log_odds = special.log_softmax(np.where(self.allowed, values, -np.inf), axis=1)[:, 0]
        return np.maximum(log_odds, -30) + np.log(self.allowed.sum(1))


def compute_held_out_log_likelihood(
    validation: Ensemble, fold: np.ndarray, points: np.ndarray, summaries: np.ndarray
) -> np.ndarray:
    """Evaluate each simulation's likelihood with the member that held it out.

    Args:
        validation: An ensemble whose member k has not seen fold k.
        fold: (simulation,).
        points: (simulation or 1, point, parameter), in learning coordinates.
        summaries: (simulation, summary).

    Returns:
        (simulation, point).
    """
    result = np.empty((len(fold), points.shape[1]))
    for index, member in enumerate(validation.members):
        if (rows := np.flatnonzero(fold == index)).size:
            alone = replace(validation, members=[member])
            prediction = alone.predict(points[rows] if len(points) > 1 else points)
            result[rows] = alone.compute_log_likelihoods(prediction, summaries[None, rows, None])[0]
    return result


def is_significantly_better(scores: np.ndarray, reference_scores: np.ndarray) -> bool:
    """Test whether one set of scores is higher than another by more than chance.

    Args:
        scores: (simulation,), in nats.
        reference_scores: Of the same simulations.
    """
    if len(scores) < 2:
        return False
    difference, error = compute_mean_and_error(scores - reference_scores, np.ones(len(reference_scores)))
    return (
        difference
        > scipy.stats.t.isf(scipy.stats.norm.sf(SIGNIFICANCE_THRESHOLD_SIGMA), len(scores) - 1) * error + 0.01
    )


def list_compressor_candidates(fit: DataFit, covariance: CovarianceEstimator, settings: LearnerSettings) -> list[str]:
    """List the compressors worth trying, the likeliest first: a later one must win clearly.

    Args:
        fit: Of the uncompressed data. For Gaussian noise of constant covariance, linear compression loses nothing.
        covariance: Of its noise.
        settings: Name the candidates. A list that the user has changed is tried whatever the noise is like.
    """
    training = fit.model.training
    (row_count, feature_count), parameter_count = training.data.shape, training.points.shape[1]
    names = list(dict.fromkeys(settings.compressors))
    if "none" in names:
        if feature_count <= parameter_count + settings.spare_summaries:
            return ["none"]
        if feature_count > MAX_UNCOMPRESSED_FEATURES and names == ["none"]:
            raise LearnerError(
                f"learner.compressors: 'none' takes up to {MAX_UNCOMPRESSED_FEATURES} features, not {feature_count}; "
                "add 'score'"
            )
        names.remove("none")
        if feature_count <= MAX_UNCOMPRESSED_FEATURES:
            names.insert(0 if feature_count <= 2 * parameter_count else 1, "none")
    is_useful = dict.fromkeys(("mse", "vmim"), row_count >= MIN_NEURAL_ROWS)
    if set(COMPRESSORS) - {"robust"} <= set(settings.compressors):
        noise = fit.noise
        second, fourth = (np.average(noise.residuals**power, axis=0, weights=noise.weights) for power in (2, 4))
        is_useful["robust"] = np.median(fourth / (second**2 + 1e-300)) - 3 > MIN_EXCESS_KURTOSIS
        names.sort(key=lambda name: name != "robust" and feature_count > 2 * parameter_count)
        whitened, seeds = noise.residuals @ covariance.whiten(), training.expand_to_rows(training.groups.seed)
        condition = training.posterior_gaussian.whiten(training.row_points)
        scaled = whitened * np.sqrt(training.expand_to_rows(fit.model.noise_scale))[:, None]
        if training.groups.seed_count < MIN_NONLINEAR_SEEDS:
            is_useful |= dict.fromkeys(("covariance", "mse", "vmim"), False)
        else:
            # A change of the noise's overall size is in the reach of the quadratic forms, and needs no network.
            raw, rescaled = (measure_structure(each, condition, noise.weights, seeds) for each in (scaled, whitened))
            is_useful["covariance"] = raw.has_varying_covariance
            if not (rescaled.has_varying_covariance or rescaled.is_skewed):
                is_useful |= dict.fromkeys(("mse", "vmim"), False)
    return [name for name in names if is_useful.get(name, True)] or names
