"""Student-t likelihoods of the summaries, which differ where the simulations leave the model uncertain.

They are the ensemble unless a network beats them. Networks left to learn the mean by themselves have untrained tails,
which put mass far from the posterior.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy
from scipy import linalg, special

from lensloop.learners.data.mean_model import MeanFit, MeanModel, NoiseSample, Variance, split_outputs
from lensloop.learners.likelihood.ensemble import Ensemble, Member
from lensloop.learners.numerics.covariance import CovarianceStructure
from lensloop.learners.numerics.log_variance import evaluate_log_variance, fit_log_variance

PROBE_COUNT = 64
"""Of all summaries together, and 4 to 8 for each. They are most of the cost of an evaluation."""
MIN_KEPT_FRACTION = 0.15
SEPARATE_SUMMARY_COUNT = 12
"""Up to this many summaries have hyperparameters of their own; of more than 16, only the first half as many."""
TAIL_GRID = np.geomspace(2.5, 1000, 16)
"""The degrees of freedom that are compared. The last stands for Gaussian noise."""
TAIL_PRIOR = np.r_[np.full(len(TAIL_GRID) - 1, 0.4 / (len(TAIL_GRID) - 1)), 0.6]


@dataclass(frozen=True)
class Baseline:
    """The fitted Student-t members."""

    ensemble: Ensemble
    """Its members have seen every row. Their mean's roughness, correlations and tails span what the rows allow."""
    validation: Ensemble
    """The same, where the mean of member k has not seen fold k."""
    fit: MeanFit
    """Of the summaries, less any prior mean, divided by `unit`."""
    unit: np.ndarray
    """(summary,)."""
    noise: NoiseSample
    """Whitened."""
    prior_error: np.ndarray
    """(term, probe, summary): the part of `Ensemble.mean_error` that comes from cheaper simulations."""
    covariance_variance: float
    """The posterior variance of an element of the whitened noise covariance."""


def fit_baseline(
    model: MeanModel, summaries: np.ndarray, kinds: tuple[str, ...], prior: Ensemble | None = None
) -> Baseline:
    """Fit the summaries' mean, noise and tails.

    Args:
        model: The regression problem.
        summaries: Cross-fitted, (row, summary).
        kinds: The name of each member's network.
        prior: An ensemble in the same basis, fitted to cheaper simulations. Only the difference from it is then fitted.
    """
    training, basis, size = model.training, model.basis, summaries.shape[1]
    prior_mean = np.mean([m.mean for m in prior.members], axis=0) if prior else np.zeros((basis.term_count, size))
    targets = summaries - model.predict_rows(prior_mean)
    pooled = model.fit(targets)
    unit = _compute_rms(pooled.extract_noise(targets)) + 1e-6 * summaries.std(0) + 1e-150
    targets /= unit
    fit = model.fit(targets, split_outputs(size, SEPARATE_SUMMARY_COUNT // (1 + (size > 16))))
    noise = fit.extract_noise(targets)
    weights = np.bincount(training.owner, noise.weights)
    # The floor keeps a summary that has no noise at all within the range of float32.
    squares = (training.average_rows(noise.residuals**2) + 1e-12 * targets.var(0) + 1e-30) * unit**2
    log_variance = fit_log_variance(basis, model.terms, squares, weights)
    width = np.exp(training.expand_to_rows(evaluate_log_variance(log_variance, model.terms)) / 2)
    residuals, count = noise.residuals * unit / width, max(float(weights.sum()), 2.0)
    sample = (residuals.T * noise.weights) @ residuals / weights.sum() + 1e-6 * np.eye(size)

    def compute_whitening(shrinkage: float) -> np.ndarray:
        # In the summaries' own units, a compressor that whitens gives equal variances, which can then be pooled.
        level = np.exp(log_variance[0] / 2)
        covariance = CovarianceStructure(np.zeros(size, int), shrinkage).regularise(
            sample * level * level[:, None], count
        )
        return linalg.solve_triangular(linalg.cholesky(covariance / level / level[:, None]), np.eye(size))

    whitening = compute_whitening(1.0)
    noise = NoiseSample(residuals @ whitening, noise.weights)
    # Shrinkage leaves of the sampling error only the fraction that the estimate keeps of the sample's correlations.
    kept = _sum_squared_correlations(linalg.inv(whitening @ whitening.T)) / (_sum_squared_correlations(sample) + 1e-12)
    covariance_variance = float(np.clip(np.sqrt(kept), max(MIN_KEPT_FRACTION, 1 / size), 1)) / count
    levels = (np.arange(len(kinds)) + 0.5) / len(kinds)
    members, held_out = [], []
    # The three orders differ, so that no member is extreme in all three respects.
    for fold, (kind, (tail, scale)) in enumerate(zip(kinds, _fit_tails(noise, np.roll(levels, 1)), strict=True)):
        mean = prior_mean + model.refit(targets, fit, roughness=scipy.stats.norm.ppf(levels[fold])).coefficients * unit
        whitening = compute_whitening(np.exp(0.4 * scipy.stats.norm.ppf(np.roll(levels, 2)[fold]))) / scale
        # The uncertainty of the noise's variance adds to the tails.
        members.append(Member(kind, mean, whitening, 1 / (1 / tail + 1 / (count * np.sqrt(size)))))
        held_out.append(replace(members[-1], mean=prior_mean + model.refit(targets, fit, fold).coefficients * unit))
    prior_error = prior.mean_error if prior else np.empty((basis.term_count, 0, size))
    error = np.concatenate([_draw_mean_errors(fit) * unit, prior_error], axis=1)
    zoom = np.maximum(basis.scale / np.sqrt(np.diag(training.posterior_gaussian.covariance)) / 2, 1)
    ensemble = Ensemble(basis, zoom, log_variance, error, members)
    validation = replace(ensemble, mean_error=error * np.sqrt(len(kinds) / (len(kinds) - 1)), members=held_out)
    return Baseline(ensemble, validation, fit, unit, noise, prior_error, covariance_variance)


def _sum_squared_correlations(covariance: np.ndarray) -> float:
    return float(np.sum(np.triu(covariance**2 / np.diag(covariance) / np.diag(covariance)[:, None], 1)))


def _compute_rms(noise: NoiseSample) -> np.ndarray:
    return np.sqrt(noise.weights @ noise.residuals**2 / noise.weights.sum())


def _fit_tails(noise: NoiseSample, levels: np.ndarray) -> list[tuple[float, float]]:
    """Return the degrees of freedom at these quantiles of their posterior, each with its best scale."""
    squares, size = np.sum(noise.residuals**2, axis=1), noise.residuals.shape[1]
    tails, variances = TAIL_GRID[:, None], np.ones((len(TAIL_GRID), 1))
    for _ in range(20):
        influence = noise.weights * (tails + size) / (tails + squares / variances)
        variances = np.maximum((influence @ squares / size / influence.sum(1))[:, None], 1e-3)
    log_density = (
        special.gammaln((tails + size) / 2) - special.gammaln(tails / 2) - size / 2 * np.log(tails * variances)
    )
    log_density = log_density - (tails + size) / 2 * np.log1p(squares / variances / tails)
    indices = np.searchsorted(np.cumsum(special.softmax(log_density @ noise.weights + np.log(TAIL_PRIOR))), levels)
    return [(float(TAIL_GRID[index]), float(np.sqrt(variances[index, 0]))) for index in indices]


def _draw_mean_errors(fit: MeanFit) -> np.ndarray:
    """Return `Ensemble.mean_error` in the fit's units. With repeated points, one more probe holds a new one's error."""
    rng, term_count, parts = np.random.default_rng(0), fit.model.basis.term_count, []
    count = int(np.clip(PROBE_COUNT // len(fit.level), 4, 8))
    for solution in fit.solutions:
        draws = rng.standard_normal((len(solution.root), count + 1, solution.coefficients.shape[1]))
        # A constant error is the largest near the posterior, so its variance is made exact.
        direction = solution.root[0] / np.linalg.norm(solution.root[0])
        along = np.tensordot(direction, draws, 1)
        draws += np.multiply.outer(direction, np.sign(along) - along)
        errors = np.tensordot(solution.root[:term_count], draws, 1) / np.sqrt(count)
        errors[:, -1] = 0
        errors[0, -1] = np.sqrt(fit.get_variances(solution)[Variance.POINT])
        parts.append(errors[:, : count + bool(len(fit.model.shared_points))])
    return np.concatenate(parts, axis=2)
