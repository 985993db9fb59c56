"""Read and validate an approximate covariance of the data vector."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.text import read_table
from lensloop.simulators.io.two_point import is_two_point_location, read_two_point_covariance

MAX_ASYMMETRY = 1e-3
"""Of a correlation coefficient. It allows for a matrix that was printed with four digits."""
MIN_EIGENVALUE = 1e-10
"""Of the correlation matrix."""
MAX_SIZE = 5000


def read_covariance(path: Path, feature_names: Sequence[str] | None = None) -> np.ndarray:
    """Return a covariance, (feature, feature).

    Args:
        path: Text or .npy with a matrix, or one row or column of variances; or a two-point FITS or sacc file.
        feature_names: The names of the data vector, by which the rows of a two-point or sacc file are matched.
    """
    values = read_two_point_covariance(path, feature_names) if is_two_point_location(path) else read_table(path)[1]
    if max(values.shape) > MAX_SIZE:
        raise SimulatorError(f"{path} has shape {values.shape}; expected a square matrix of at most {MAX_SIZE} rows")
    return validate_covariance(np.diag(values.ravel()) if min(values.shape) == 1 else values, str(path))


def validate_covariance(matrix: np.ndarray, source: str) -> np.ndarray:
    """Return `matrix` made exactly symmetric; raise, naming `source`, unless it is symmetric and positive definite."""
    if matrix.shape[0] != matrix.shape[1]:
        raise SimulatorError(
            f"{source} has {matrix.shape[0]} rows of {matrix.shape[1]} columns; expected a square matrix "
            "with no index column, or one row or column of variances"
        )
    if (invalid := np.argwhere(~np.isfinite(matrix))).size:
        row, column = invalid[0]
        raise SimulatorError(
            f"{source}: row {row + 1}, column {column + 1} is {matrix[row, column]}; expected a finite number"
        )
    variances = np.diag(matrix)
    if variances.min() <= 0:
        raise SimulatorError(
            f"{source}: the variance in row {variances.argmin() + 1} is {variances.min():g}; expected a positive number"
        )
    # Features may differ by many orders of magnitude, so the tolerances apply to the correlations.
    correlation = matrix / np.sqrt(variances) / np.sqrt(variances)[:, None]
    if (asymmetry := np.abs(correlation - correlation.T)).max() > MAX_ASYMMETRY:
        row, column = np.unravel_index(asymmetry.argmax(), asymmetry.shape)
        raise SimulatorError(
            f"{source} is not symmetric: row {row + 1}, column {column + 1} is {matrix[row, column]:g}, and its "
            f"transposed entry is {matrix[column, row]:g}; write the whole covariance, not a triangle or a factor"
        )
    if (eigenvalue := np.linalg.eigvalsh(correlation)[0]) < MIN_EIGENVALUE:
        raise SimulatorError(
            f"{source} is not positive definite: its correlation matrix has the eigenvalue {eigenvalue:.2g}; expected "
            f"at least {MIN_EIGENVALUE:g}. Estimate it from more realisations than features, write more digits, "
            "or give only the variances"
        )
    return (matrix + matrix.T) / 2
