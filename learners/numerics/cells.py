"""Rectangular grids with non-uniform cell edges. Imports only NumPy."""

from functools import reduce

import numpy as np


def compute_cell_centres(edges: np.ndarray) -> np.ndarray:
    """Return the centre of each cell, (cell, axis), in C order.

    Args:
        edges: Cell edges, (axis, edge).
    """
    return _build_mesh((edges[:, 1:] + edges[:, :-1]) / 2)


def compute_cell_widths(edges: np.ndarray) -> np.ndarray:
    """Return the width of each cell along each axis, (cell, axis), in C order.

    Args:
        edges: Cell edges, (axis, edge).
    """
    return _build_mesh(np.diff(edges))


def compute_cell_volumes(edges: np.ndarray) -> np.ndarray:
    """Return the volume of each cell, as an array with one dimension per axis.

    Args:
        edges: Cell edges, (axis, edge).
    """
    return reduce(np.multiply.outer, np.diff(edges))


def _build_mesh(values: np.ndarray) -> np.ndarray:
    return np.stack(np.meshgrid(*values, indexing="ij"), axis=-1).reshape(-1, len(values))
