"""Burn-in detection for Markov chains."""

import numpy as np

from lensloop.learners.interpret.samples import compute_autocorrelation_time

SIGNIFICANCE_THRESHOLD_SIGMA = 5.0
MAX_BURN_IN_FRACTION = 0.7
"""Upper limit of the search, as a fraction of the chain. The remainder estimates the stationary distribution."""
SAFETY_FACTOR = 1.5
"""Multiplies the detected burn-in length: the residual of a transient is small, but biases the tails."""
MIN_STEPS = 20
MAX_MAGNITUDE = 1e100
"""Finite values are clipped here, so that sums of their squares do not overflow."""


def detect_burn_in(log_posterior: np.ndarray, values: np.ndarray) -> int:
    """Return the number of steps to discard, which is 0 for a chain that is stationary from its first step.

    Args:
        log_posterior: (step,), in nats, up to a constant.
        values: (step, parameter), the sampled parameters.
    """
    step_count = len(values)
    if step_count < MIN_STEPS:
        return 0
    log_posterior, values = (
        np.where(np.isfinite(array), array.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE), array)
        for array in (log_posterior, values)
    )
    # Samplers write a log posterior of -inf, or a huge negative number, for walkers that start outside the prior.
    floor = np.nan if np.isnan(log_posterior).all() else np.nanmedian(log_posterior) - 1e6
    clipped_log_posterior = np.maximum(np.nan_to_num(log_posterior, nan=-np.inf), floor)
    end = _find_transient_end(clipped_log_posterior) if np.isfinite(clipped_log_posterior).all() else 0
    for series in values.T[np.isfinite(values).all(0)]:
        series_end = _find_transient_end(series)
        # A long stationary segment at a typical log posterior is a second mode, not a transient.
        if series_end > end and (
            series_end < MIN_STEPS or _has_mean_shift(series[:series_end], series_end // 3, series[series_end:])
        ):
            end = series_end
    return int(min(SAFETY_FACTOR * end, max(end, step_count // 2)))


def _find_transient_end(series: np.ndarray) -> int:
    """Return the cut that minimises the standard error of the remaining mean (MSER, White 1997), or 0 if the prefix
    of `series` is not significantly different.
    """
    series = series - series[len(series) // 2 :].mean()
    remaining_counts = np.arange(len(series), 0, -1)
    mean, mean_square = (np.cumsum(power[::-1])[::-1] / remaining_counts for power in (series, series**2))
    cut = int(np.argmin(((mean_square - mean**2) / remaining_counts)[: int(MAX_BURN_IN_FRACTION * len(series))]))
    # The optimal cut may include stationary steps, which dilute a short transient, so test shorter prefixes too.
    ends = [end for end in (cut, cut // 2, cut // 4) if end]
    return cut if any(_has_mean_shift(np.r_[series[:end], series[cut:]], end, series[cut:]) for end in ends) else 0


def _has_mean_shift(series: np.ndarray, split: int, stationary: np.ndarray) -> bool:
    """Return whether the means of `series` before and after `split` differ, given the noise of `stationary`."""
    autocorrelation_time = compute_autocorrelation_time(stationary)
    variance = stationary.var() * (
        min(autocorrelation_time / split, 1) + min(autocorrelation_time / (len(series) - split), 1)
    )
    return bool((series[:split].mean() - series[split:].mean()) ** 2 > SIGNIFICANCE_THRESHOLD_SIGMA**2 * variance)
