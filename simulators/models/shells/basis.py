"""Combinations of shells that span the Born weights at every value of the fast systematics."""

import itertools
from collections import ChainMap
from collections.abc import Mapping

import numpy as np

from lensloop.simulators.cosmology.matter_power import THREAD_CONTROLLER
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.models.shells.windows import Shells

_SHIFT_COUNT, _SLOPE_COUNT = 17, 4
_TOLERANCE = 3e-3
"""Of a bin's weights, relative to their norm. The error is orthogonal to them, so the power changes much less."""
_MAX_DRAW_ERROR = 0.1
"""Which is 1% of the power. Within the priors, the ragged n(z) of a real survey leaves errors below 0.02."""


def compute_basis(
    shells: Shells, params: Mapping[str, float], fast_ranges: Mapping[str, tuple[float, float]]
) -> np.ndarray:
    """Return orthonormal weights (component, shell). Alignments with redshift shifts need the most components.

    Args:
        shells: The shells, on a line of sight that covers every redshift shift.
        params: The values of the other parameters.
        fast_ranges: Minimum and maximum of each fast parameter.
    """
    # A bin's weights depend only on its own shift, so all shifts can vary together. They are linear in `a_ia`.
    shift_names = [name for name in fast_ranges if name.startswith("dz")]
    axes = [(shift_names, _SHIFT_COUNT), (["eta_ia"], _SLOPE_COUNT), (["a_ia"], 2)]
    grids = [
        [{name: np.interp(step, [0, 1], fast_ranges[name]) for name in names} for step in np.linspace(0, 1, count)]
        for names, count in axes
        if fast_ranges.keys() & names
    ]
    points = [params, *(ChainMap(*values, dict(params)) for values in itertools.product(*grids))]
    weights = np.vstack([shells.with_systematics(point).compute_born_weights() for point in points]).astype(float)
    weights /= np.linalg.norm(weights, axis=1, keepdims=True)
    with THREAD_CONTROLLER.limit(limits=1):
        left, singular_values, right = np.linalg.svd(weights, full_matrices=False)
    tail_errors = np.sqrt(np.cumsum((left * singular_values)[:, ::-1] ** 2, axis=1).max(axis=0))
    basis = right[: np.count_nonzero(tail_errors > _TOLERANCE)]
    return (basis * weights.any(axis=0)).astype(np.float32)


def project_weights(weights: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the coefficients (bin, component) of Born `weights` (bin, shell) in `basis` (component, shell).

    Raises:
        SimulatorError: If the basis was made for narrower priors than those of `weights`.
    """
    coefficients = np.einsum("bs,cs->bc", weights, basis)
    errors = np.linalg.norm(weights - np.einsum("bc,cs->bs", coefficients, basis), axis=1)
    if (error := (errors / np.linalg.norm(weights, axis=1)).max()) > _MAX_DRAW_ERROR:
        raise SimulatorError(
            f"the kept maps reproduce the lensing kernels at these fast parameters only to {error:.0%}; expected "
            f"{_MAX_DRAW_ERROR:.0%}. Restore the priors that they were simulated with, or start a new store"
        )
    return coefficients
