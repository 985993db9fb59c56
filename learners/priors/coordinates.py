"""The coordinates in which the likelihood is learned.

σ8 is replaced by S8 (Jeffrey, Alsing & Lanusse 2021), and scale parameters by their logarithms. Lensing power laws and
the degeneracy of (Ωm, σ8) are nearly linear in these coordinates.
"""

from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np

from lensloop.learners.priors.parameters import ParameterSpace, compute_s_8


@dataclass(frozen=True)
class Coordinates:
    """The bijection between the inferred parameters and points in learning coordinates, both (..., parameter)."""

    space: ParameterSpace

    @cached_property
    def axes(self) -> tuple[str, ...]:
        """The quantity of each coordinate: the inferred parameters, with "s_8" replacing "sigma_8"."""
        names = self.space.inferred
        has_s_8_axis = {"omega_m", "sigma_8"} <= set(names)
        return tuple("s_8" if has_s_8_axis and name == "sigma_8" else name for name in names)

    @cached_property
    def is_logarithmic(self) -> np.ndarray:
        """(parameter,) of bool: whether a coordinate is the logarithm of its quantity."""

        def is_scale_parameter(axis: str) -> bool:
            if axis in ("omega_m", "s_8") and self.space.has_s_8:
                return self.space.ranges[axis][0] > 0
            return self.space.priors[axis].log_uniform is not None

        return np.array([is_scale_parameter(axis) for axis in self.axes])

    @cached_property
    def bounds(self) -> np.ndarray:
        """(2, parameter): the minimum and maximum of each coordinate. The support may be smaller than this box."""
        return self.from_axis_values(np.array([self.space.ranges[axis] for axis in self.axes]).T)

    @cached_property
    def columns(self) -> list[int]:
        """The indices of the inferred parameters in a row of `theta`."""
        return [self.space.names.index(name) for name in self.space.inferred]

    def from_axis_values(self, values: Any, xp: ModuleType = np) -> Any:
        """Return learning coordinates, by taking the logarithm of the logarithmic axes.

        Args:
            values: Values of the quantities in `axes`, (..., parameter).
            xp: Array module: `numpy`, or `jax.numpy` inside traced code.
        """
        return xp.where(self.is_logarithmic, xp.log(xp.where(self.is_logarithmic, values, 1.0)), values)

    def to_axis_values(self, points: Any, xp: ModuleType = np) -> Any:
        """Return the values of the quantities in `axes`, (..., parameter).

        Args:
            points: Points in learning coordinates, (..., parameter).
            xp: Array module: `numpy`, or `jax.numpy` inside traced code.
        """
        return xp.where(self.is_logarithmic, xp.exp(xp.where(self.is_logarithmic, points, 0.0)), points)

    def to_points(self, parameters: Any, xp: ModuleType = np) -> Any:
        """Return learning coordinates, (..., parameter).

        Args:
            parameters: Values of the inferred parameters, (..., parameter).
            xp: Array module: `numpy`, or `jax.numpy` inside traced code.
        """
        return self.from_axis_values(parameters * self._compute_amplitude_factor(parameters, xp), xp)

    def to_parameters(self, points: Any, xp: ModuleType = np) -> Any:
        """Return the values of the inferred parameters, (..., parameter).

        Args:
            points: Points in learning coordinates, (..., parameter).
            xp: Array module: `numpy`, or `jax.numpy` inside traced code.
        """
        values = self.to_axis_values(points, xp)
        return values / self._compute_amplitude_factor(values, xp)

    def is_in_support(self, points: np.ndarray) -> np.ndarray:
        """Return whether each point is in the prior's support: (...) of bool.

        Args:
            points: Points in learning coordinates, (..., parameter).
        """
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
            return self.space.is_in_support(self.to_parameters(points))

    def from_theta(self, theta: np.ndarray) -> np.ndarray:
        """Return the learning coordinates of stored rows. They are not finite where a logarithm is undefined.

        Args:
            theta: Values of all free parameters, (row, parameter), with the columns of `space.names`.
        """
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.to_points(theta[:, self.columns].astype(float))

    def jitter_points(self, points: np.ndarray, extent: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Move each point uniformly within its cell and the prior's support. After 20 rejections it stays unchanged.

        Args:
            points: Cell centres in learning coordinates, (point, parameter).
            extent: Side lengths of each cell, (point, parameter).
            rng: Source of all random numbers.
        """
        result, remaining = points.copy(), np.arange(len(points))
        for _ in range(20):
            moved = points[remaining] + extent[remaining] * rng.uniform(-0.5, 0.5, (len(remaining), points.shape[1]))
            allowed = self.is_in_support(moved)
            result[remaining[allowed]] = moved[allowed]
            remaining = remaining[~allowed]
        return result

    @cached_property
    def grid_axes(self) -> list[int]:
        """The indices of the one or two coordinates of the posterior grid: those of Ωm and S8 if both are inferred."""
        has_s_8_axis = self.axes != self.space.inferred
        return (
            [self.axes.index("omega_m"), self.axes.index("s_8")]
            if has_s_8_axis
            else list(range(min(2, len(self.axes))))
        )

    def compute_log_jacobian(self, points: Any, xp: ModuleType = np) -> Any:
        """Return ln |∂parameters / ∂points|, (...).

        Args:
            points: Points in learning coordinates, (..., parameter).
            xp: Array module: `numpy`, or `jax.numpy` inside traced code.
        """
        factor = self._compute_amplitude_factor(self.to_axis_values(points, xp), xp)
        return xp.sum(xp.where(self.is_logarithmic, points, 0.0) - xp.log(factor), axis=-1)

    def _compute_amplitude_factor(self, values: Any, xp: ModuleType) -> Any:
        """Return S8 / σ8 in the column of the "s_8" axis, and 1 in the other columns."""
        if self.axes == self.space.inferred:
            return xp.ones_like(values)
        omega_m = values[..., self.axes.index("omega_m"), None]
        return xp.where(np.array(self.axes) == "s_8", compute_s_8(omega_m, xp.ones_like(omega_m)), 1.0)
