"""The fast parameters of a suite, which may have one value for each realisation."""

from collections.abc import Mapping, Sequence

import numpy as np

from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.orchestrator.errors import InputError
from lensloop.storage.outcome import Outcome
from lensloop.storage.reader import Store

FAST_SEED_COLUMN = "fast_seed"
"""`propose` writes each draw's seed in it, and `import` ignores it."""


def split_fast_values(
    source: str, columns: Mapping[str, np.ndarray], summary: np.ndarray, space: ParameterSpace
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return a suite's `theta`, (entry, parameter), and its (entry, realisation, fast parameter) values or None.

    Args:
        source: The suite's name, for error messages.
        columns: Each parameter's values, (entry,); those of a fast one may be (entry, realisation).
        summary: (entry, realisation, feature). The fast parameters of a realisation that is all NaN may be NaN too.
        space: The run's parameters. In `theta`, a fast one has the value of the first realisation.
    """
    values = {}
    for name in space.fast:
        column = np.broadcast_to(columns[name].reshape(len(summary), -1), summary.shape[:2])
        is_finite = np.isfinite(column)
        if not is_finite.any() or not np.isnan(summary[~is_finite]).all():
            entry = np.argmax((~is_finite & ~np.isnan(summary).all(axis=2)).any(axis=1))
            raise InputError(f"{source}: {name} is not finite in row {entry + 1} of numbers; correct it")
        values[name] = np.where(is_finite, column, column[is_finite][0])
    theta = np.column_stack([values[name][:, 0] if name in values else columns[name] for name in space.names])
    return theta, np.stack(list(values.values()), axis=-1) if values else None


def align_fast_values(store: Store, outcomes: Sequence[Outcome], theta: np.ndarray, space: ParameterSpace) -> None:
    """Give the `fast` of another store's results the columns of this run's fast parameters, in place.

    Args:
        store: The source.
        outcomes: Its results.
        theta: Its points, (row, parameter), in this run's column order.
        space: This run's parameters.
    """
    source_names = store.manifest.fast_parameters
    if missing := [name for name in source_names if name not in space.fast]:
        raise InputError(
            f"{store.location} has a value of {missing[0]} for each realisation; "
            f"set fast = true in parameters.{missing[0]}"
        )
    for outcome in outcomes if space.fast else ():
        if outcome.summary is not None:
            fast = np.tile(theta[outcome.row, np.isin(space.names, space.fast)], (len(outcome.summary), 1))
            if outcome.fast is not None:
                fast[:, [space.fast.index(name) for name in source_names]] = outcome.fast
            outcome.fast = fast
