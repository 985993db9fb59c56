"""Read `simulator.suite`, the table of a finished suite's parameters and files."""

from pathlib import Path
from typing import Any

import numpy as np

from lensloop.learners.priors.parameters import ParameterSpace
from lensloop.orchestrator.config.columns import find_parameter_columns, format_names, read_parameter_table
from lensloop.orchestrator.errors import InputError
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.containers import split_selectors
from lensloop.simulators.parameters import list_kernel_names, list_shear_bias_names
from lensloop.simulators.settings import MAX_BINS
from lensloop.simulators.user.suite import SuiteSimulator

PATH_COLUMN_NAMES = ("path", "file", "directory")
_DARK_ENERGY_COLUMNS = {"w": ("w", -1.0), "w0": ("w", -1.0), "wa": ("wa", 0.0)}
"""The parameter that each column stands for, and the value that the lensing kernels assume without it."""


def read_suite_table(path: Path, space: ParameterSpace, *, has_shells: bool, runs_here: bool) -> dict[str, Any]:
    """Return the keyword arguments of `SuiteSimulator`, as JSON values.

    Args:
        path: A text table with a column for each slow parameter, and one of paths relative to the table.
        space: The run's parameters.
        has_shells: Whether the files hold shells, whose lensing kernels depend on the cosmology.
        runs_here: Whether the files must exist on this machine.
    """
    systematics = {*list_shear_bias_names(MAX_BINS), *list_kernel_names(MAX_BINS)}
    required_names = [name for name in space.names if name not in systematics]
    table, names = read_parameter_table(path, required_names, " ".join([*required_names, "path"]))
    known_names = [*required_names, *space.fixed]
    indices = find_parameter_columns(path, names, known_names, required_names, table.text_columns)
    path_indices = [index for index, name in enumerate(names) if name.casefold() in PATH_COLUMN_NAMES]
    if len(path_indices) != 1 or path_indices[0] not in table.text_columns:
        raise InputError(
            f"{path} has the columns {format_names(names)}; expected one text column called path, file or directory, "
            "with each simulation's maps"
        )
    values = table.values[:, list(indices.values())]
    rows = np.flatnonzero(~np.isnan(values).all(axis=1))
    for index, column in enumerate(names if has_shells else ()):
        name, default = _DARK_ENERGY_COLUMNS.get(column.casefold(), ("", 0.0))
        if name and name not in space.ranges and not np.allclose(table.values[rows, index], default):
            raise InputError(f"{path} has a column {column}, which the lensing kernels need; add parameters.{name}")
    lines_by_point: dict[bytes, int] = {}
    locations = []
    for row in rows:
        line, cell = int(table.line_numbers[row]), str(table.text_columns[path_indices[0]][row])
        if (first_line := lines_by_point.setdefault(values[row].tobytes(), line)) != line:
            raise InputError(f"{path}: lines {first_line} and {line} have the same parameters; keep one of them")
        if not cell:
            raise InputError(f"{path}: line {line} has no path; complete or delete the row")
        locations.append(location := path.parent / Path(cell).expanduser())
        try:
            if runs_here and not location.is_dir():
                split_selectors(location)
        except SimulatorError as error:
            raise InputError(f"{path}, line {line}: {error}, or delete the row") from None
    if len(set(locations)) < len(locations):
        repeated = next(location for location in locations if locations.count(location) > 1)
        raise InputError(f"{path} lists {repeated} for several points; give each its own maps")
    return {"names": list(indices), "values": values[rows].tolist(), "paths": list(map(str, locations))}


def remove_mock_row(
    candidates: np.ndarray, space: ParameterSpace, suite: dict[str, Any], mock: dict[str, float]
) -> np.ndarray:
    """Return `candidates`, rows of `theta` in `space`, without the simulation of `suite` that the `mock` observes."""
    mock_values = dict(zip(suite["names"], suite["values"][SuiteSimulator(**suite).find_row(mock)], strict=True))
    columns = [index for index, name in enumerate(space.names) if name in mock_values]
    return candidates[(candidates[:, columns] != [mock_values[space.names[index]] for index in columns]).any(axis=1)]
