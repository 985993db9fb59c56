"""Radial windows and Born weights of matter shells.

A shell is the mean of δ under a triangular window that extends to the centres of its neighbours. A kernel is then
approximated by a piecewise linear function of distance, which is accurate with few shells.
"""

import copy
from collections.abc import Mapping
from typing import Self

import numpy as np

from lensloop.simulators.cosmology.line_of_sight import LineOfSight

_MAX_EXCLUDED_FRACTION = 0.01
"""Fraction of a bin's galaxies allowed beyond the last shell. The lensing by matter there is much smaller still."""


class Shells:
    """Shells at equal steps of comoving distance.

    Args:
        line_of_sight: Distances and source distributions.
        shell_count: Number of shells.
        z_max: Redshift at which the shells end, if the sources extend further.

    Attributes:
        radii: Distance of each shell's centre in Mpc/h, (shell,).
        spacing: Distance between adjacent centres in Mpc/h.
        max_distance: Outer limit of the last shell in Mpc/h.
    """

    def __init__(self, line_of_sight: LineOfSight, shell_count: int, z_max: float = np.inf) -> None:
        self.line_of_sight = line_of_sight
        # Interpolated, so that the radii are continuous in the parameters.
        cumulative_fraction = np.maximum.accumulate(np.cumsum(line_of_sight.source_fractions, axis=1).min(axis=0))
        source_distance = np.interp(
            1 - _MAX_EXCLUDED_FRACTION, cumulative_fraction, line_of_sight.chi + line_of_sight.widths / 2
        )
        self.max_distance = min(source_distance, np.interp(z_max, line_of_sight.z, line_of_sight.chi, right=np.inf))
        self.spacing = self.max_distance / shell_count
        self.radii = self.spacing * np.arange(1, shell_count + 1)

    def with_systematics(self, params: Mapping[str, float]) -> Self:
        """Return the same shells on a line of sight with the redshift shifts and alignments of `params`."""
        result = copy.copy(self)
        result.line_of_sight = self.line_of_sight.with_systematics(params)
        return result

    def compute_born_weights(self) -> np.ndarray:
        """Return each shell's weight in each bin's convergence, alignments included, (bin, shell)."""
        return self.compute_weights(self.line_of_sight.kernels)

    def compute_windows(self, chi: np.ndarray) -> np.ndarray:
        """Return the windows (shell, distance) at `chi` in Mpc/h. Each integrates to 1; the last is one-sided."""
        triangles = np.maximum(1 - np.abs(chi - self.radii[:, None]) / self.spacing, 0) * (chi <= self.max_distance)
        triangles[-1] *= 2
        return triangles / self.spacing

    def compute_weights(self, kernels: np.ndarray) -> np.ndarray:
        """Return the Born weights (kernel, shell) that minimise the error's power, for `kernels` (kernel, cell)."""
        windows = self.compute_windows(self.line_of_sight.chi)
        weighted = windows * self.line_of_sight.widths / (self.line_of_sight.chi + self.spacing) ** 2
        normal_matrix, projected = (np.einsum("sc,kc->sk", weighted, other) for other in (windows, kernels))
        return np.linalg.solve(normal_matrix, projected).T.astype(np.float32)

    def compute_spectra(self, lmax: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the Limber C_ℓ up to `lmax` of each shell, (shell, ℓ), and between neighbours, (shell - 1, ℓ).

        Shells that do not overlap are uncorrelated.
        """
        windows = self.compute_windows(self.line_of_sight.chi)
        table = self.line_of_sight.compute_limber_spectra(np.vstack([windows**2, windows[:-1] * windows[1:]]), lmax)(
            np.arange(lmax + 1)
        )
        return table[: len(windows)], table[len(windows) :]

    def compute_source_planes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return each shell's fraction of the galaxies, (bin, shell), and Born weights for its κ, (shell, shell)."""
        line_of_sight = self.line_of_sight
        fractions = np.maximum(np.einsum("bc,sc->bs", line_of_sight.source_fractions, self._assign_cells()), 0)
        weights = self.compute_weights(line_of_sight.compute_lensing_kernels(self.radii)) + np.diag(
            np.interp(self.radii, line_of_sight.chi, line_of_sight.alignment)
        )
        return (fractions / fractions.sum(axis=1, keepdims=True)).astype(np.float32), weights.astype(np.float32)

    def _assign_cells(self) -> np.ndarray:
        """Return the fraction of each cell's sources that belongs to each shell, (shell, cell)."""
        return np.array([np.interp(self.line_of_sight.chi, self.radii, row) for row in np.eye(len(self.radii))])


class TopHatShells(Shells):
    """Contiguous shells that each hold the mean of δ between two redshifts, as N-body light cones do.

    Args:
        line_of_sight: Distances and source distributions.
        z_edges: Increasing redshifts of the boundaries, (shell + 1,). They may extend beyond the line of sight.
    """

    def __init__(self, line_of_sight: LineOfSight, z_edges: np.ndarray) -> None:
        self.line_of_sight, cell_edges = line_of_sight, line_of_sight.z_edges
        self._overlaps = np.diff(((z_edges[:, None] - cell_edges[:-1]) / np.diff(cell_edges)).clip(0, 1), axis=0)
        distances = np.interp(z_edges, cell_edges, np.r_[0, np.cumsum(line_of_sight.widths)])
        self.radii, self.max_distance = (distances[:-1] + distances[1:]) / 2, distances[-1]

    def compute_weights(self, kernels: np.ndarray) -> np.ndarray:
        """Return the integral of `kernels` (kernel, cell) over each shell, (kernel, shell)."""
        return np.einsum("kc,sc->ks", kernels * self.line_of_sight.widths, self._overlaps).astype(np.float32)

    def estimate_power_losses(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the fractions of each bin's power, (bin,), that lie outside the shells and that their thickness omits.

        It is Limber's integral for P ∝ a² k^-2, so it needs no spectrum and holds roughly at every multipole.
        """
        line_of_sight = self.line_of_sight
        measure = self._overlaps * line_of_sight.widths
        power = line_of_sight.a**2
        total = np.einsum("bc,c->b", line_of_sight.kernels**2, line_of_sight.widths * power)
        inside = np.einsum("bc,sc->b", line_of_sight.kernels**2, measure * power)
        mean_kernels = self.compute_born_weights() / np.maximum(measure.sum(axis=1), 1e-30)
        resolved = np.einsum("bs,sc->b", mean_kernels**2, measure * power)
        return 1 - inside / total, np.abs(inside - resolved) / total

    def _assign_cells(self) -> np.ndarray:
        return self._overlaps
