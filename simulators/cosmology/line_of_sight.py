"""Lensing kernels and Limber spectra at one cosmology.

The convergence of bin i is κ_i = ∫ dχ K_i(χ) δ, where K includes lensing and intrinsic alignments. Lengths are in
Mpc/h.
"""

import copy
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from typing import Self

import numpy as np
import pyccl
from scipy.integrate import cumulative_trapezoid

from lensloop.simulators.cosmology.matter_power import (
    HUBBLE_DISTANCE,
    MatterPower,
    compute_comoving_distance,
    compute_matter_power,
    make_cosmology,
)
from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.numerics.packed_cholesky import Spectra
from lensloop.simulators.parameters import REDSHIFT_SHIFT_RANGE, SPECTRUM_NAMES, list_redshift_shift_names
from lensloop.simulators.settings import DEFAULT_SPECTRUM, Spectrum

ALIGNMENT_AMPLITUDE = 5e-14 * pyccl.physical_constants.RHO_CRITICAL
"""C1 ρ_crit of the non-linear alignment model (Bridle & King 2007)."""
ALIGNMENT_PIVOT_Z = 0.62
_CELL_COUNT = 512
_MULTIPOLES_PER_DECADE = 100
_FIT_OMEGA_M = 0.25
_FIT_MAX_Z = 4.0

type PowerFraction = Callable[[np.ndarray], np.ndarray | float]
"""A function from multipoles (ℓ, 1) to a fraction of the matter power, (ℓ, cell)."""


class LineOfSight:
    """The line of sight, discretised in cells out to the most distant source.

    Args:
        params: Cosmological and systematic parameter values, by name.
        z: Redshifts at which n(z) is sampled, (z,).
        n_of_z: Source redshift distributions before the shifts `dz`, (bin, z).
        spectrum: The matter power spectrum, which is computed on first use.
        covers_shifts: Whether the cells extend to the sources at any `dz`, as `with_systematics` requires.

    Attributes:
        z_edges: Redshifts of the cells' boundaries, (cell + 1,).
        chi: Comoving distance of each cell, (cell,). `widths`, `z` and `a` are its width, redshift and scale factor.
        source_fractions: Fraction of each bin's galaxies in each cell, (bin, cell).
        kernels: K in h/Mpc, (bin, cell).
        alignment: The effective convergence of intrinsic alignments for δ = 1, (cell,).
    """

    def __init__(
        self,
        params: Mapping[str, float],
        z: np.ndarray,
        n_of_z: np.ndarray,
        spectrum: Spectrum = DEFAULT_SPECTRUM,
        covers_shifts: bool = False,
    ) -> None:
        self.cosmology = cosmology = make_cosmology(params)
        self._power_key = spectrum, tuple((name, params[name]) for name in SPECTRUM_NAMES if name in params)
        self._source_z, self._n_of_z = z, n_of_z
        max_shift = REDSHIFT_SHIFT_RANGE[1] if covers_shifts else max(self._get_shifts(params))
        # Cells are narrower at low z, where high k contributes to low ℓ.
        self.z_edges = np.expm1(np.log1p(max(z[-1] + max_shift, 0.01)) * np.linspace(0, 1, _CELL_COUNT + 1) ** 1.5)
        self.z = (self.z_edges[:-1] + self.z_edges[1:]) / 2
        self.a = 1 / (1 + self.z)
        self.chi = compute_comoving_distance(cosmology, self.z)
        self.widths = np.diff(compute_comoving_distance(cosmology, self.z_edges))
        self._density_over_growth = cosmology["Omega_m"] / cosmology.growth_factor(self.a)
        self._plane_kernels = self.compute_lensing_kernels(self.chi)
        self._apply_systematics(params)

    @property
    def linear(self) -> MatterPower:
        """The linear matter power spectrum."""
        return _get_matter_power(*self._power_key)[0]

    @property
    def power(self) -> MatterPower:
        """The non-linear matter power spectrum."""
        return _get_matter_power(*self._power_key)[1]

    def with_systematics(self, params: Mapping[str, float]) -> Self:
        """Return a copy with the same cosmology and cells, and the redshift shifts and alignments of `params`."""
        result = copy.copy(self)
        result._apply_systematics(params)
        return result

    def _get_shifts(self, params: Mapping[str, float]) -> list[float]:
        return [params.get(name, 0.0) for name in list_redshift_shift_names(len(self._n_of_z))]

    def _apply_systematics(self, params: Mapping[str, float]) -> None:
        self.source_fractions = np.array(
            [
                _integrate_cells(self._source_z + shift, n, self.z_edges)
                for n, shift in zip(self._n_of_z, self._get_shifts(params), strict=True)
            ]
        )
        redshift_scaling = (self.a * (1 + ALIGNMENT_PIVOT_Z)) ** -params.get("eta_ia", 0.0)
        self.alignment = -params.get("a_ia", 0.0) * ALIGNMENT_AMPLITUDE * self._density_over_growth * redshift_scaling
        lensing = np.einsum("bs,sc->bc", self.source_fractions, self._plane_kernels)
        self.kernels = lensing + self.alignment * self.source_fractions / self.widths

    def compute_lensing_kernels(self, source_distances: np.ndarray) -> np.ndarray:
        """Return K = 3/2 Ωm (H0/c)² (1 + z) χ (1 - χ/χs), (source, cell), for `source_distances` χs (source,)."""
        prefactor = 1.5 * self.cosmology["Omega_m"] / HUBBLE_DISTANCE**2 * self.chi / self.a
        return prefactor * np.maximum(1 - self.chi / source_distances[:, None], 0)

    def compute_limber_spectra(
        self, products: np.ndarray, ell_max: float, power_fraction: PowerFraction = lambda _: 1.0
    ) -> Spectra:
        """Return C_ℓ = ∫ dχ K K' P((ℓ + ½) / χ) / χ² as a function of ℓ, in Limber's approximation.

        Args:
            products: Kernel products K K', (pair, cell).
            ell_max: Highest multipole at which the result may be evaluated.
            power_fraction: Multiplies the matter power P.
        """
        step = np.log(10) / _MULTIPOLES_PER_DECADE
        ell = 2 * np.exp(step * np.arange(np.log(ell_max / 2) / step + 2))[:, None]
        power = self.power((ell + 0.5) / self.chi, self.a) * power_fraction(ell)
        # einsum avoids BLAS, whose rounding can depend on the thread count.
        table = np.einsum("pc,lc->pl", products * self.widths / self.chi**2, power)
        slopes = np.diff(table)

        def interpolate_spectra(multipoles: np.ndarray) -> np.ndarray:
            fraction, lower_index = np.modf(np.log(np.maximum(multipoles, 2) / 2) / step)
            return table.take(lower_index.astype(int), axis=1) + fraction * slopes.take(lower_index.astype(int), axis=1)

        return interpolate_spectra

    def compute_spectra(self, ell_max: float, power_fraction: PowerFraction = lambda _: 1.0) -> Spectra:
        """Return the convergence spectra of every pair of bins, in the order of `numpy.tril_indices`.

        Args:
            ell_max: Highest multipole at which the result may be evaluated.
            power_fraction: Multiplies the matter power.
        """
        first, second = np.tril_indices(len(self.kernels))
        return self.compute_limber_spectra(self.kernels[first] * self.kernels[second], ell_max, power_fraction)

    def compute_lognormal_shifts(self) -> np.ndarray:
        """Return the lognormal shift λ of each bin, (bin,), such that κ > -λ.

        Hilbert, Hartlap & Schneider 2011 (eq. 38) fitted λ(z) to ray tracing at Ωm = 0.25. For other cosmologies it is
        scaled as a fixed fraction of the empty-beam convergence. The result is averaged over n(z).
        """
        return (
            self.source_fractions
            * np.interp(self.z, *_get_fitted_shift_fraction())
            * compute_empty_beam_convergence(self.cosmology, self.z)
        ).sum(axis=1)


def compute_empty_beam_convergence(cosmology: pyccl.Cosmology, z: np.ndarray) -> np.ndarray:
    """Return -κ along a line of sight with no matter: 3/2 Ωm (H0/c)² ∫ dχ (1 + z) χ (1 - χ/χs).

    Args:
        cosmology: The result of `make_cosmology`.
        z: Source redshifts, (source,).
    """
    grid = np.linspace(0, z.max(), _CELL_COUNT)
    chi = compute_comoving_distance(cosmology, grid) / HUBBLE_DISTANCE
    first_moment, second_moment = (cumulative_trapezoid((1 + grid) * chi**power, chi) for power in (1, 2))
    return np.interp(z, grid, np.r_[0, 1.5 * cosmology["Omega_m"] * (first_moment - second_moment / chi[1:])])


@lru_cache(maxsize=4)
def _get_matter_power(spectrum: Spectrum, items: tuple[tuple[str, float], ...]) -> tuple[MatterPower, MatterPower]:
    """Return the linear and non-linear spectra at the parameter `items`. A simulation's fast draws share them."""
    params = dict(items)
    return compute_matter_power(make_cosmology(params), spectrum, params.get("log10_mc"), params.get("log10_t_agn"))


@cache
def _get_fitted_shift_fraction() -> tuple[np.ndarray, np.ndarray]:
    """Return z, and the ratio of the fitted shift to the empty-beam convergence, clipped at 1."""
    z = np.linspace(0.05, _FIT_MAX_Z, 80)
    fitted = np.polynomial.polynomial.polyval(z, [0, 0.008, 0.029, -0.0079, 0.00065])
    return z, np.minimum(
        fitted / compute_empty_beam_convergence(make_cosmology({"omega_m": _FIT_OMEGA_M, "sigma_8": 0.9}), z), 1
    )


def _integrate_cells(z: np.ndarray, n: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the fraction of a piecewise linear n(z) between consecutive `edges`, excluding z < 0."""
    knots = np.union1d(z, edges.clip(z[0], z[-1]))
    counts = np.diff(np.interp(edges, knots, cumulative_trapezoid(np.interp(knots, z, n), knots, initial=0)))
    if counts.sum() < 0.5 * np.trapezoid(n, z):
        raise SimulatorError(
            f"a redshift shift (parameters.dz1, dz2, …) leaves {counts.sum() / np.trapezoid(n, z):.0%} of a bin's "
            "galaxies above z = 0; expected at least 50%. Narrow its prior"
        )
    return counts / counts.sum()
