"""Detect a simulator whose result follows its seed alone, as that of one which caches by seed does."""

from collections.abc import Mapping

import numpy as np

from lensloop.orchestrator.config.schema.root import Config
from lensloop.orchestrator.errors import RunError

MIN_INTEGER_ROW_COUNT = 8
"""Integer results can be equal at nearby points. They are flagged once half of at least this many are repeats."""
CACHE_REMEDY = (
    "Points share a seed under simulator.matched_seeds = true, so a simulator must not cache or name its files by seed "
    "alone. Add the parameters to those names, or set matched_seeds = false. If results can agree by chance, set "
    "simulator.discrete = true"
)


def describe_repeated_result(config: Config, columns: Mapping[str, np.ndarray]) -> str | None:
    """Describe two points with the matched seed and one slow-stage result; None if there is no such pair.

    Args:
        config: The run's config.
        columns: The store's `digest`, `theta` and `seed`.
    """
    space, rows = config.space, np.flatnonzero(columns["digest"])
    is_compared = np.isin(space.names, space.inferred) & ~np.isin(space.names, space.fast)
    if config.declarations.discrete or not is_compared.any():
        return None
    digests, points = columns["digest"][rows], columns["theta"][rows][:, is_compared]
    _, first_indices, labels = np.unique(digests, return_index=True, return_inverse=True)
    # On a grid, two points may differ only in parameters that the slow stage does not read.
    is_repeat = (points != points[first_indices[labels]]).all(axis=1)
    is_integer = digests < 0
    if is_integer.sum() < MIN_INTEGER_ROW_COUNT or 2 * np.sum(is_repeat & is_integer) < is_integer.sum():
        is_repeat &= ~is_integer
    if not is_repeat.any():
        return None
    index = is_repeat.argmax()
    return (
        f"rows {rows[first_indices[labels[index]]]} and {rows[index]} have the seed {columns['seed'][rows[index]]} and "
        "different parameters, but the simulator returned the same result for both"
    )


def require_distinct_results(config: Config, columns: Mapping[str, np.ndarray], location: str) -> None:
    """Raise `RunError` if a store holds one point's result for another, which no fit may use.

    Args:
        config: The run's config.
        columns: The store's `digest`, `theta` and `seed`.
        location: The store, for the message.
    """
    if description := describe_repeated_result(config, columns):
        raise RunError(
            f"{location}: {description}. {CACHE_REMEDY}. Otherwise these results are wrong: start a new store"
        )
