"""Internal consistency of a chain: outlier rows, stuck walkers, and parts that disagree."""

from collections.abc import Sequence

import numpy as np

from lensloop.learners.interpret.samples import Samples

SIGNIFICANCE_THRESHOLD_SIGMA = 6.0
MIN_MEAN_SHIFT_SIGMA = 0.5
MIN_WIDTH_RATIO = 1.25
MIN_ROW_COUNT = 50
MIN_PARTS_FOR_SCATTER = 8


def find_outlier_rows(samples: Samples) -> np.ndarray:
    """Return the indices of isolated rows that dominate the total weight or a parameter's variance.

    Rows are isolated if a gap separates their contributions from those of all other rows, which a distribution's tail
    does not produce. At most 1% of the rows, or 5, are returned.

    Args:
        samples: Weighted samples, (row, parameter).
    """
    weights = samples.weights
    if len(weights) < MIN_ROW_COUNT:
        return np.empty(0, int)
    max_count = max(5, len(weights) // 100)
    if (rows := _find_isolated_terms(weights, 5, min_gap=10, min_fraction=0.02)).size:
        return rows
    for column in samples.values.T:
        low, median, high = np.quantile(column, [0.16, 0.5, 0.84], weights=weights, method="inverted_cdf")
        # A positive parameter with a wide range has a heavy tail, unless it is measured in logarithms.
        offsets = np.log(column / median) if column.min() > 0 and high > 2 * low else column - median
        squares = np.square(np.clip(offsets, -1e150, 1e150))
        if (rows := _find_isolated_terms(weights * squares, max_count, min_gap=5, min_fraction=0.05)).size:
            variance = np.average(np.delete(squares, rows), weights=np.delete(weights, rows))
            if squares[rows].min() > SIGNIFICANCE_THRESHOLD_SIGMA**2 * variance:
                return rows
    return np.empty(0, int)


def _find_isolated_terms(terms: np.ndarray, max_count: int, min_gap: float, min_fraction: float) -> np.ndarray:
    """Return the indices of the largest `terms` that exceed the next by `min_gap` and `min_fraction` of the rest."""
    order = np.argsort(-terms, kind="stable")
    ranked = terms[order]
    remainders = np.cumsum(ranked[::-1])[::-1][1 : max_count + 1]
    has_gap = ranked[:max_count] > min_gap * ranked[1 : max_count + 1]
    counts = np.flatnonzero(has_gap & (np.cumsum(ranked[:max_count]) > min_fraction * remainders)) + 1
    return order[: counts.max(initial=0)]


def find_stuck_walkers(log_posterior: np.ndarray) -> np.ndarray:
    """Return a (walker,) mask of the walkers that have stopped moving, or remain at a negligible posterior density.

    Args:
        log_posterior: (step, walker), in nats. Only the second half of the steps is used.
    """
    recent = np.clip(np.nan_to_num(log_posterior[len(log_posterior) // 2 :], nan=-np.inf), -1e100, 1e100)
    medians, move_counts = np.median(recent, axis=0), np.count_nonzero(np.diff(recent, axis=0), axis=0)
    is_low = medians < np.median(medians) - 10 - 5 * np.median(recent.std(axis=0))
    return is_low | ((move_counts == 0) & (np.median(move_counts) >= 20))


def find_discrepant_part(parts: Sequence[Samples]) -> tuple[int, int] | None:
    """Return the indices of the part and the parameter that differ most in mean or width from the median part.

    A difference counts if it is both large and significant for the parts' effective sample sizes. Of two parts, the
    second is compared with the first. Returns None if all parts agree.

    Args:
        parts: Samples of one distribution from separate files, chains or walkers, each (row, parameter).
    """
    if len(parts) < 2:
        return None
    means, stds = np.array([part.mean for part in parts]), np.array([part.std for part in parts])
    # The mean absolute deviation is less sensitive to heavy tails than the standard deviation is.
    widths = np.array([np.average(np.abs(part.values - part.mean), axis=0, weights=part.weights) for part in parts])
    std = np.median(stds, axis=0)
    floor = 1e-9 * (std + np.abs(means).max(axis=0)) + 1e-300
    log_widths = np.log(widths + floor)
    row_counts = np.array([len(part.weights) for part in parts])
    # A stuck part's own autocorrelation time is unreliable, so the typical one is used.
    sizes = np.maximum(row_counts * np.median([part.effective_size for part in parts] / row_counts), 1)
    noise = np.sqrt(1 / sizes + 1 / (sizes.sum() - sizes))[:, None]
    tail_factor = np.maximum(np.median(stds / (widths + floor), axis=0) ** 2 - 1, 0.5) ** 0.5

    def compute_scores(statistics: np.ndarray, errors: np.ndarray, min_difference: np.ndarray | float) -> np.ndarray:
        differences = np.abs(statistics - (np.median(statistics, axis=0) if len(parts) > 2 else statistics[0]))
        if len(parts) >= MIN_PARTS_FOR_SCATTER:
            # Short parts underestimate their autocorrelation time, but their scatter includes it.
            errors = np.maximum(errors, 1.4826 * np.median(differences, axis=0))
        return differences / np.maximum(SIGNIFICANCE_THRESHOLD_SIGMA * errors, min_difference)

    scores = np.maximum(
        compute_scores(means, std * noise, MIN_MEAN_SHIFT_SIGMA * std + floor),
        compute_scores(log_widths, tail_factor * noise, np.log(MIN_WIDTH_RATIO)) * (sizes >= 10)[:, None],
    )
    part_index, parameter_index = np.unravel_index(scores.argmax(), scores.shape)
    return (int(part_index), int(parameter_index)) if scores.max() > 1 else None
