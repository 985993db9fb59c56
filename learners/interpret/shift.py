"""The parameter shift (Raveri & Doux 2021, arXiv:2105.03324): the mass of the differences with a density above that
at zero.

Each flow is trained on most blocks of the chains and validated on the others, and defines the contour through zero.
The mass outside that contour is counted among held-out differences. Where too few lie outside, it is estimated from
the flow by importance sampling.
"""

from dataclasses import dataclass

import numpy as np
from scipy import special

from lensloop.learners.interpret.differences import Differences, estimate_mean_and_variance
from lensloop.learners.interpret.fitting import FoldFit, generate_cross_validated_fits
from lensloop.learners.interpret.flows import Flow
from lensloop.learners.interpret.gaussian import compute_shift_statistic, convert_log_p_to_sigma

MIXTURE_COMPONENT_COUNT = 6
IMPORTANCE_DRAWS = 8192
TARGET_ERROR_SIGMA = 0.03
"""Flows are added until the standard error of their mean is below this, in σ. The target is looser above 3σ."""
MAX_FLOW_COUNT = 24
FLOW_PSEUDO_COUNT = 10.0
"""Weight of the flows' tail mass, as a number of independent differences outside the contour."""
MIN_TAIL_COUNT = 2.0
"""With fewer independent differences outside the contour, the result is extrapolated."""
RELATIVE_SMOOTHING_BIAS = 0.015
"""All flows oversmooth a curved tail, which lowers σ by about this fraction and is absent from their scatter."""
SPARSE_TAIL_ERROR_SIGMA = 0.25
"""Where samples are sparse, all flows overestimate the density at zero, which neither their scatter nor the tail count
shows. The upper error has a term of this size × √(parameter count) / ∛(tail count), calibrated on known shifts."""
BOUND_CONFIDENCE = 0.95
KS_TOLERANCE = 0.02
"""Allowed difference between predicted and observed mass inside any contour, in addition to sampling noise."""


@dataclass(frozen=True)
class FitCheck:
    """Comparison of the mass that the flows predict inside their contours with that of the held-out differences."""

    passed: bool
    distance: float
    """Kolmogorov–Smirnov distance between predicted and observed mass, over all contours."""
    allowed: float
    tail_ratio: float | None
    """Observed over predicted mass outside the contour through zero. None if the expected count is too small."""


@dataclass(frozen=True)
class Shift:
    sigma: float
    sigma_low: float
    sigma_high: float | None
    """± one standard error. For an extrapolated value: the bound that the samples support, and None."""
    extrapolated: bool
    errors: dict[str, float]
    """In σ: from the scatter between `flows`, the `chains`' length, `monte_carlo` noise, the flows' `misfit`, and
    `sparse_tail`, which applies to the upper end alone."""
    flows: list[float]
    """Each flow's estimate, in σ."""
    fit: FitCheck


@dataclass(frozen=True)
class _FoldEstimate:
    log_tail: float
    """The flow's log mass outside the contour through zero."""
    tail_error: float
    """Its relative Monte Carlo error."""
    blocks: np.ndarray
    is_in_tail: np.ndarray
    """(draw,): whether each held-out difference is outside that contour."""
    ranks: np.ndarray
    """(draw,): the flow's mass outside the contour through each. Uniform, for a perfect flow."""
    is_gaussian: bool


def estimate_parameter_shift(differences: Differences, seed: int = 0) -> Shift:
    """Return the parameter shift, in Gaussian σ, with its errors and fit check.

    Args:
        differences: The distribution of the parameter differences.
        seed: Seed for folds, flows and importance sampling.
    """
    rng = np.random.default_rng(seed)
    folds: list[_FoldEstimate] = []
    for fits in generate_cross_validated_fits(differences, MIXTURE_COMPONENT_COUNT, rng):
        folds += [_estimate_fold(differences, fit, rng) for fit in fits]
        flow_sigmas = np.array([convert_log_p_to_sigma(fold.log_tail) for fold in folds])
        if (
            len(flow_sigmas) >= MAX_FLOW_COUNT
            or flow_sigmas.std(ddof=1) / len(flow_sigmas) ** 0.5
            < TARGET_ERROR_SIGMA * max(flow_sigmas.mean() / 3, 1) ** 3
        ):
            break
    return _combine_folds(folds, differences.effective_size, len(differences.mean))


def _estimate_fold(differences: Differences, fit: FoldFit, rng: np.random.Generator) -> _FoldEstimate:
    flow, log_densities = fit.flow, fit.log_densities
    log_density_at_zero = flow.compute_log_density(fit.whiten(np.zeros((1, flow.dimension))))[0]
    sample_log_densities, log_weights = _draw_importance_samples(
        flow, np.sqrt(2 * np.clip(log_densities.max() - log_density_at_zero, 0, 1e8)), rng
    )
    if (outside := log_weights[sample_log_densities < log_density_at_zero]).size:
        log_tail = special.logsumexp(outside)
        error = np.sqrt(max(np.exp(2 * (outside - log_tail)).sum() - 1 / len(sample_log_densities), 0))
    else:
        # Zero is too many σ from the samples for float32; use the Gaussian estimate.
        log_tail, error = (
            special.log_ndtr(-compute_shift_statistic(differences.mean, differences.covariance).sigma),
            1.0,
        )
    order = np.argsort(sample_log_densities)
    ranks = np.interp(log_densities, sample_log_densities[order], np.cumsum(np.exp(log_weights[order])))
    return _FoldEstimate(
        float(log_tail), float(error), fit.blocks, log_densities < log_density_at_zero, ranks, fit.is_gaussian
    )


def _draw_importance_samples(flow: Flow, zero_radius: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the log densities of samples from `flow`, and their normalised log weights.

    Half have a latent radius that is uniform out to beyond `zero_radius`, so that distant tails are sampled too.
    """
    dimension, max_radius = flow.dimension, 1.3 * np.hypot(zero_radius, np.sqrt(flow.dimension)) + 4
    noise = rng.standard_normal((IMPORTANCE_DRAWS, dimension))
    noise_radius, half = np.linalg.norm(noise, axis=1), IMPORTANCE_DRAWS // 2
    radius = np.r_[noise_radius[:half], (np.arange(half) + rng.random(half)) * max_radius / half]
    log_chi = (
        special.xlogy(dimension - 1, radius)
        - radius**2 / 2
        - (dimension / 2 - 1) * np.log(2)
        - special.gammaln(dimension / 2)
    )
    log_weights = log_chi - np.logaddexp(log_chi, np.where(radius < max_radius, -np.log(max_radius), -np.inf))
    log_densities = flow.compute_sample_log_density(rng.random(len(noise)), noise * (radius / noise_radius)[:, None])
    return np.nan_to_num(log_densities, nan=-np.inf), log_weights - special.logsumexp(log_weights)


def _combine_folds(folds: list[_FoldEstimate], effective_size: float, dimension: int) -> Shift:
    log_tails = np.array([fold.log_tail for fold in folds])
    flow_sigmas, predicted_mass = [convert_log_p_to_sigma(tail) for tail in log_tails], np.exp(log_tails).mean()
    is_in_tail, blocks = np.hstack([fold.is_in_tail for fold in folds]), np.hstack([fold.blocks for fold in folds])
    observed_mass, variance = estimate_mean_and_variance(is_in_tail.astype(float), blocks)
    # The mass of one independent difference, from the scatter between blocks where there is any.
    sample_mass = variance / (observed_mass * (1 - observed_mass)) if 0 < observed_mass < 1 else 1 / effective_size
    observed_count, expected_count = observed_mass / sample_mass, predicted_mass / sample_mass
    log_flows = float(np.log(2) + special.log_ndtr(-np.mean(flow_sigmas)))
    log_tail = min(log_flows + np.log((observed_count + FLOW_PSEUDO_COUNT) / (expected_count + FLOW_PSEUDO_COUNT)), 0.0)
    sigma = convert_log_p_to_sigma(log_tail)
    # d sigma / d log(tail).
    gradient = np.sqrt(np.pi / 2) * special.erfcx(sigma / np.sqrt(2))
    errors = {
        "flows": float(np.std(flow_sigmas, ddof=1)),
        # A Gaussian's fitted mean and width are the least uncertain that the chains can give.
        "chains": float(
            max(
                gradient * np.sqrt((1 - observed_mass) / (observed_count + FLOW_PSEUDO_COUNT)),
                np.sqrt((1 + sigma**2 / 2) / effective_size),
            )
        ),
        "monte_carlo": float(gradient * np.linalg.norm([fold.tail_error for fold in folds]) / len(folds)),
        "misfit": max(abs(sigma - convert_log_p_to_sigma(log_flows)), RELATIVE_SMOOTHING_BIAS * sigma),
    }
    error = float(np.linalg.norm(list(errors.values())))
    flow_fraction = np.mean([not fold.is_gaussian for fold in folds])
    errors["sparse_tail"] = float(
        SPARSE_TAIL_ERROR_SIGMA * flow_fraction * np.sqrt(dimension) / np.cbrt(observed_count + FLOW_PSEUDO_COUNT)
    )
    high = sigma + float(np.hypot(error, errors["sparse_tail"]))
    low, extrapolated = max(sigma - error, 0.0), bool(observed_count < MIN_TAIL_COUNT)
    if extrapolated:
        low = min(
            low,
            convert_log_p_to_sigma(
                np.log(special.gammaincinv(observed_count + 1, BOUND_CONFIDENCE) * max(sample_mass, 1 / effective_size))
            ),
        )
    fit = check_fit(np.concatenate([fold.ranks for fold in folds]), effective_size, observed_count, expected_count)
    return Shift(sigma, low, None if extrapolated else high, extrapolated, errors, flow_sigmas, fit)


def check_fit(ranks: np.ndarray, effective_size: float, observed_count: float, expected_count: float) -> FitCheck:
    """Test the flows against held-out differences, in the bulk and in the tail.

    Args:
        ranks: (draw,), the predicted mass outside the contour through each held-out difference.
        effective_size: Effective sample size of the differences.
        observed_count: Independent differences outside the contour through zero.
        expected_count: The flows' prediction of `observed_count`.
    """
    distance = float(np.abs(np.sort(ranks) - np.linspace(0, 1, len(ranks))).max())
    # 1.95 / √n is the Kolmogorov–Smirnov critical value for p = 0.001.
    allowed = float(KS_TOLERANCE + 1.95 / np.sqrt(effective_size))
    tail_agrees = (
        expected_count / 2 - 3 * np.sqrt(expected_count)
        <= observed_count
        <= 2 * expected_count + 3 * np.sqrt(expected_count) + 3
    )
    ratio = float(observed_count / expected_count) if expected_count >= MIN_TAIL_COUNT else None
    return FitCheck(bool(distance <= allowed and tail_agrees), distance, allowed, ratio)
