"""Division of a simulation budget into batches."""

import math

import numpy as np

MIN_SIMULATIONS = 16
"""Minimum number of successful simulations for a fit."""


def compute_min_simulation_count(member_count: int) -> int:
    """Return the minimum number of successful simulations: `MIN_SIMULATIONS`, and four per validation fold.

    Args:
        member_count: Number of ensemble members, which equals the number of folds.
    """
    return max(MIN_SIMULATIONS, 4 * member_count)


def compute_batch_sizes(budget: int, parameter_count: int, existing_count: int = 0) -> list[int]:
    """Split a budget into batches whose cumulative size grows geometrically.

    Early rounds locate the posterior and later rounds sample it densely. If there are too few existing rows for a fit,
    the first batch completes the Sobol design.

    Args:
        budget: Number of new simulations.
        parameter_count: Number of inferred parameters.
        existing_count: Number of simulations already in the store.

    Returns:
        Positive batch sizes whose sum is `budget`.
    """
    total = existing_count + budget
    first_size = max(
        existing_count, min(total, max(MIN_SIMULATIONS, min(2 * parameter_count + 4, total // 2), total // 10))
    )
    round_count = math.ceil(math.log(total / first_size) / math.log(1.5))
    ends = np.geomspace(first_size, total, round_count + 1).round().astype(int)
    return [int(size) for size in np.diff(ends, prepend=existing_count) if size]
