"""From matter shells to a survey's maps: the Born sum, intrinsic alignments, source clustering and shear."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from lensloop.simulators.cosmology.line_of_sight import LineOfSight
from lensloop.simulators.cosmology.matter_power import THREAD_CONTROLLER
from lensloop.simulators.fast_stage import DrawRenderer
from lensloop.simulators.models.shells.basis import compute_basis, project_weights
from lensloop.simulators.models.shells.matter import MatterShells, Overdensities, SplitField
from lensloop.simulators.models.shells.size import SkySize
from lensloop.simulators.models.shells.views import FootprintView, PatchView
from lensloop.simulators.numerics import sphere
from lensloop.simulators.numerics.packed_cholesky import Spectra
from lensloop.simulators.survey import Survey

_MIN_SOURCE_DENSITY = 0.01
"""Lower bound on the source density over its mean, which a linear bias would make negative in voids."""


class SkyRenderer:
    """Computes `kappa` and `shear`, as `LensingSimulator.maps` specifies them, from any model's sky.

    Args:
        survey: The geometry of the maps.
        size: The sky's resolution and the patch centres.

    Attributes:
        view: Converts convergence a_ℓm to the survey's maps.
    """

    def __init__(self, survey: Survey, size: SkySize) -> None:
        self.view = FootprintView(survey, size) if survey.nside else PatchView(survey, size)
        self._bin_count, self._map_shape = survey.bins, survey.shape
        self._unmasked_pixels = np.flatnonzero(survey.footprint.any(axis=0))
        self._mode_count = len(sphere.get_alm_multipoles(sphere.LMAX_PER_NSIDE * size.nside))

    def render_gaussian(self, line_of_sight: LineOfSight, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return the maps of a Gaussian convergence with the spectra of `line_of_sight`, drawn from `rng`."""
        zero_alm = np.zeros((self._bin_count, self._mode_count), np.complex64)
        return self.view.sample_maps(zero_alm, line_of_sight.compute_spectra(self.view.ell_max), rng)

    def render_shells(
        self, matter: MatterShells, source_bias: float | None, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return the maps that a set of shells produces.

        Args:
            matter: The shells. Their line of sight provides the lensing and alignment kernels.
            source_bias: Linear bias of the source galaxies; None for no source clustering.
            rng: Source of random numbers for the residual Gaussian field.
        """
        weights = matter.shells.compute_born_weights()
        residual_spectra = self._compute_residual_spectra(matter, weights)
        if source_bias is None:
            kappa = compute_born_sum(matter.rings, weights, matter.overdensities)
            return self.view.sample_maps(kappa, residual_spectra, rng)
        shell_alms = self._project_shells(matter, np.eye(weights.shape[1], dtype=np.float32))
        maps = self.view.sample_maps(np.array([_sum_alms(row, shell_alms) for row in weights]), residual_spectra, rng)
        fractions, plane_weights = matter.shells.compute_source_planes()
        planes = (
            (column, self.view.synthesise_scalar(alm), self.view.synthesise_shear(_sum_alms(row, shell_alms)))
            for column, alm, row in zip(fractions.T, shell_alms, plane_weights, strict=True)
            if column.any()
        )
        _add_source_clustering(maps["shear"], planes, source_bias)
        return maps

    def render_basis(
        self,
        matter: MatterShells,
        params: Mapping[str, float],
        fast_ranges: Mapping[str, tuple[float, float]],
        has_source_clustering: bool,
        rng: np.random.Generator,
    ) -> dict[str, np.ndarray]:
        """Return the maps that `make_draw_renderer` combines for any values of the fast parameters.

        Args:
            matter: The shells, on a line of sight that covers every redshift shift.
            params: The values of the other parameters.
            fast_ranges: Minimum and maximum of each fast parameter.
            has_source_clustering: Whether the draws need each shell's own density and shear.
            rng: Source of random numbers for the residual Gaussian field of `kappa` and `shear`.

        Returns:
            `basis_weights` (basis map, shell). On the unmasked pixels, `basis_shear` (patch, basis map, component,
            pixel) and, for source clustering, `basis_density` (patch, shell, pixel). `kappa` and `shear` are those of
            the first patch, without the fast parameters or source clustering.
        """
        matter = replace(matter, shells=matter.shells.with_systematics(params))
        weights = matter.shells.compute_born_weights()
        basis = (
            np.eye(weights.shape[1], dtype=np.float32)
            if has_source_clustering
            else compute_basis(matter.shells, params, fast_ranges)
        )
        alms = self._project_shells(matter, basis)
        kappa = np.array([_sum_alms(row, alms) for row in project_weights(weights, basis)])
        first_view = self.view.select_patches(np.arange(1))
        maps = first_view.sample_maps(kappa, self._compute_residual_spectra(matter, weights), rng)
        maps |= {
            "basis_weights": basis,
            "basis_shear": self._stack_unmasked(map(self.view.synthesise_shear, alms), len(alms)),
        }
        if has_source_clustering:
            maps["basis_density"] = self._stack_unmasked(map(self.view.synthesise_scalar, alms), len(alms))
        return maps

    def make_draw_renderer(self, maps: Mapping[str, np.ndarray], matter: MatterShells) -> DrawRenderer:
        """Return the fast stage for `maps`, the result of `render_basis` for `matter`, whose maps are not read."""
        basis, basis_shear = maps["basis_weights"], maps["basis_shear"]

        def render_draw(params: Mapping[str, float], indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            shells = matter.shells.with_systematics(params)
            weights = shells.compute_born_weights()
            coefficients = project_weights(weights, basis)
            if spectra := self._compute_residual_spectra(replace(matter, shells=shells), weights):
                shear = self.view.select_patches(indices).sample_gaussian_shear(spectra, rng)
            else:
                shear = np.zeros((len(indices), self._bin_count, 2, *self._map_shape), np.float32)
            source_planes = shells.compute_source_planes() if "basis_density" in maps else None
            for patch, index in zip(shear.reshape(*shear.shape[:3], -1), indices, strict=True):
                signal = _combine_maps(coefficients, basis_shear[index])
                if source_planes:
                    plane_shear = _combine_maps(source_planes[1], basis_shear[index])[:, None]
                    planes = zip(source_planes[0].T, maps["basis_density"][index][:, None], plane_shear, strict=True)
                    _add_source_clustering(signal[None], planes, params["b_source"])
                patch[..., self._unmasked_pixels] += signal
            return shear

        return render_draw

    def _project_shells(self, matter: MatterShells, basis: np.ndarray) -> np.ndarray:
        """Return the a_ℓm (basis map, mode) of the combinations `basis` (basis map, shell), reading each shell once."""
        alms = np.zeros((len(basis), self._mode_count), np.complex64)
        for index, delta in matter.overdensities:
            if (rows := np.flatnonzero(basis[:, index])).size:
                alm = compute_born_sum(matter.rings, np.ones((1, 1), np.float32), [(0, delta)])[0]
                for row in rows:
                    alms[row] += basis[row, index] * alm
        return alms

    def _stack_unmasked(self, maps: Iterable[np.ndarray], map_count: int) -> np.ndarray:
        """Return the unmasked pixels of `map_count` `maps` (patch, ..., y, x) as (patch, map, ..., pixel)."""
        result = np.empty(0)
        for index, values in enumerate(maps):
            unmasked = values.reshape(*values.shape[: -len(self._map_shape)], -1)[..., self._unmasked_pixels]
            if index == 0:
                result = np.empty((len(unmasked), map_count, *unmasked.shape[1:]), np.float32)
            result[:, index] = unmasked
        return result

    def _compute_residual_spectra(self, matter: MatterShells, weights: np.ndarray) -> Spectra | None:
        """Return the spectra that the shells omit: missing power, and kernel structure finer than their spacing."""
        if not (power_fraction := matter.power_fraction):
            return None
        line_of_sight, ell_max = matter.shells.line_of_sight, self.view.ell_max

        def compute_rendered_fraction(ell: np.ndarray) -> np.ndarray:
            return self.view.compute_taper(ell) ** 2 * power_fraction(ell)

        windows = matter.shells.compute_windows(line_of_sight.chi)
        kernel_errors = line_of_sight.kernels - np.einsum("bs,sc->bc", weights, windows)
        rows, columns = np.tril_indices(len(kernel_errors))
        missing = line_of_sight.compute_spectra(ell_max, lambda ell: 1 - compute_rendered_fraction(ell))
        products = kernel_errors[rows] * kernel_errors[columns]
        unresolved = line_of_sight.compute_limber_spectra(products, ell_max, compute_rendered_fraction)
        return lambda ell: missing(ell) + unresolved(ell)


def _add_source_clustering(
    shear: np.ndarray, planes: Iterable[tuple[np.ndarray, np.ndarray, np.ndarray]], bias: float
) -> None:
    """Add to `shear` the effect of drawing a pixel's galaxies from n(z) (1 + b δ) instead of n(z).

    That is Σ n (1 + b δ) γ / Σ n (1 + b δ) - Σ n γ, summed over shells (Gatti et al. 2024, MNRAS 527, L115).

    Args:
        shear: (patch, bin, component, ...).
        planes: For each shell, its fractions n of the galaxies (bin,), δ (patch, ...) and γ (patch, component, ...).
        bias: The sources' linear bias b.
    """
    numerator, denominator = np.zeros_like(shear), np.zeros_like(shear[:, :, :1])
    for fractions, delta, plane_shear in planes:
        density = np.maximum(1 + np.float32(bias) * delta, np.float32(_MIN_SOURCE_DENSITY))[:, None]
        for index, fraction in enumerate(fractions):
            shear[:, index] -= fraction * plane_shear
            numerator[:, index] += (fraction * density) * plane_shear
            denominator[:, index] += fraction * density
    shear += np.divide(numerator, denominator, out=numerator)


def compute_born_sum(rings: sphere.Rings, weights: np.ndarray, overdensities: Overdensities) -> np.ndarray:
    """Return the convergence a_ℓm, (bin, mode), keeping one shell in memory at a time.

    Args:
        rings: The grid of the shells' maps.
        weights: Born weights, (bin, shell).
        overdensities: Each shell's index and δ (pixel,).
    """
    kappa = np.zeros((len(weights), rings.pixel_count), np.float32)
    alms = np.zeros((len(weights), len(sphere.get_alm_multipoles(rings.lmax))), np.complex64)
    for index, delta in overdensities:
        is_split = isinstance(delta, SplitField)
        for totals, term in zip((kappa, alms), delta if is_split else [delta], strict=False):
            for total, weight in zip(totals, weights[:, index], strict=True):
                total += weight * term
    for alm, total in zip(alms, kappa, strict=True):
        alm += rings.analyse_scalar(total)
    return alms


def _combine_maps(weights: np.ndarray, maps: np.ndarray) -> np.ndarray:
    """Return the sums (row, ...) of `maps` (map, ...) with `weights` (row, map). BLAS rounds by its thread count."""
    with THREAD_CONTROLLER.limit(limits=1):
        return np.tensordot(weights, maps, 1)


def _sum_alms(weights: np.ndarray, alms: np.ndarray) -> np.ndarray:
    return np.einsum("s,sm->m", weights, alms.view(np.float32)).view(np.complex64)
