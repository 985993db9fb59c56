"""Read `acquisition.candidates`, the table of the only points that a run may propose."""

import logging
from pathlib import Path

import numpy as np

from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.orchestrator.config.columns import find_parameter_columns, read_parameter_table
from lensloop.orchestrator.config.schema.common import MAX_SIMULATIONS
from lensloop.orchestrator.errors import InputError
from lensloop.simulators.io.text import read_table

logger = logging.getLogger("lensloop")

FIXED_VALUE_TOLERANCE = 1e-4
"""Relative."""


def read_candidates(path: Path, space: ParameterSpace, seed: int) -> np.ndarray:
    """Return the distinct rows of a table that lie inside the prior, as rows of `theta`: (candidate, parameter).

    Args:
        path: A text table whose header names the slow parameters, or a .npy array of them in the config's order.
        space: The run's parameters. Fast ones get the middle of their range, which each proposal replaces.
        seed: The config's seed. A nuisance parameter that has no column is drawn from its prior.
    """
    # SciPy's statistics take a second to load, which other configs need not pay.
    from lensloop.learners.priors.design import sample_prior_sobol

    slow_names = [name for name in space.names if name not in space.fast]
    required_names = [name for name in slow_names if name in space.inferred]
    if not required_names:
        raise InputError("every inferred parameter is fast, so there is nothing to choose; remove this key")
    columns = (
        _read_npy(path, space, slow_names) if path.suffix.lower() == ".npy" else _read_text(path, space, required_names)
    )
    if (row_count := len(columns[required_names[0]])) > MAX_SIMULATIONS:
        raise InputError(f"{path} has {row_count:,} rows, and the limit is {MAX_SIMULATIONS:,}; thin it")
    low, high = np.array([space.ranges[name] for name in space.names]).T
    theta = np.column_stack(
        [columns.get(name, np.full(row_count, np.mean(space.ranges[name]))) for name in space.names]
    )
    is_allowed = ((low <= theta) & (theta <= high)).all(axis=1)
    is_allowed[is_allowed] = space.is_in_support(theta[is_allowed][:, np.isin(space.names, space.inferred)])
    for name in space.fixed.keys() & columns.keys():
        is_allowed &= np.isclose(columns[name], space.fixed[name], rtol=FIXED_VALUE_TOLERANCE, atol=0)
    if not is_allowed.any():
        ranges = ", ".join(f"{name} from {values.min():g} to {values.max():g}" for name, values in columns.items())
        raise InputError(f"{path} has no row inside the prior: it has {ranges}; correct [parameters]")
    if not is_allowed.all():
        logger.warning(
            "%s: %d of %d candidates are outside the prior, and are skipped", path, np.sum(~is_allowed), row_count
        )
    theta = theta[is_allowed]
    theta = theta[np.sort(np.unique(theta, axis=0, return_index=True)[1])]
    if missing := [space.names.index(name) for name in slow_names if name not in columns]:
        theta[:, missing] = np.random.default_rng(seed).permutation(sample_prior_sobol(space, len(theta), seed))[
            :, missing
        ]
    return theta


def _read_npy(path: Path, space: ParameterSpace, slow_names: list[str]) -> dict[str, np.ndarray]:
    values = read_table(path)[1]
    names = space.names if values.shape[1] == len(space.names) else slow_names
    if values.shape[1] != len(names) or not np.isfinite(values).all():
        raise InputError(f"{path} has shape {values.shape}; expected finite values in the columns {', '.join(names)}")
    return {name: values[:, names.index(name)] for name in slow_names}


def _read_text(path: Path, space: ParameterSpace, required_names: list[str]) -> dict[str, np.ndarray]:
    """Return the (row,) values of each slow or fixed parameter that has a column."""
    table, names = read_parameter_table(path, required_names, " ".join(required_names))
    known_names = [name for name in (*space.names, *space.fixed) if name not in space.fast]
    indices = find_parameter_columns(path, names, known_names, required_names, table.text_columns)
    values = table.values[:, list(indices.values())]
    has_point = ~np.isnan(values).all(axis=1)
    if (invalid := np.argwhere(~np.isfinite(values) & has_point[:, None])).size:
        row, column = invalid[0]
        raise InputError(
            f"{path}: line {table.line_numbers[row]} has no finite value of {list(indices)[column]}; "
            "complete or delete the row"
        )
    if not has_point.any():
        raise InputError(f"{path} has no values of {', '.join(required_names)}; add one row for each candidate")
    return dict(zip(indices, values[has_point].T, strict=True))
