"""Resampling and statistics of weighted samples. Imports only NumPy."""

import numpy as np


def find_tempering_exponent(
    log_base: np.ndarray, log_likelihood: np.ndarray, min_sample_size: float, max_exponent: float = 1.0
) -> float:
    """Return the largest β at which the weights ∝ base × likelihood^β keep an effective sample size, by bisection.

    Args:
        log_base: Log weights at β = 0, (point,).
        log_likelihood: Log likelihood, (point,), up to a constant.
        min_sample_size: The required effective sample size.
        max_exponent: Upper limit on β.
    """
    low, high = np.log(max_exponent) - 60, np.log(max_exponent)

    def has_enough_samples(log_exponent: float) -> bool:
        log_weights = log_base + np.exp(log_exponent) * log_likelihood
        weights = np.exp(log_weights - log_weights.max())
        return compute_effective_sample_size(weights / weights.sum()) >= min_sample_size

    if has_enough_samples(high):
        return max_exponent
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if has_enough_samples(middle) else (low, middle)
    return float(np.exp(low))


def resample_systematic(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return indices in random order, (count,). Each index occurs within 1 of its expected number of times.

    Args:
        weights: Non-negative weights, (point,), with any normalisation.
        count: Number of draws.
        rng: Source of all random numbers.
    """
    cumulative = np.cumsum(weights, dtype=float)
    return rng.permutation(np.searchsorted(cumulative, (np.arange(count) + 1 - rng.random()) / count * cumulative[-1]))


def resample_multinomial(
    cumulative_weights: np.ndarray, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Return independent draws of indices, with probabilities proportional to the weights.

    Args:
        cumulative_weights: Cumulative sum of the weights, (point,), which repeated calls can share.
        shape: Shape of the result.
        rng: Source of all random numbers.
    """
    return np.searchsorted(cumulative_weights, rng.random(shape) * cumulative_weights[-1])


def compute_effective_sample_size(weights: np.ndarray) -> float:
    """Return Kish's effective sample size, (Σw)² / Σw².

    Args:
        weights: Non-negative weights, (point,), with any normalisation.
    """
    return float(weights.sum() ** 2 / np.sum(weights**2))


def compute_mean_and_error(values: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
    """Return the weighted mean and its standard error.

    Args:
        values: Independent values, (point,).
        weights: Non-negative weights, (point,), with any normalisation.
    """
    mean = np.average(values, weights=weights)
    variance = np.sum((weights * (values - mean)) ** 2) / weights.sum() ** 2
    return float(mean), float(np.sqrt(variance / max(1 - 1 / compute_effective_sample_size(weights), 1e-9)))
