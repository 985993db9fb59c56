"""Gaussian and shifted-lognormal convergence on flat patches, and its shear.

Fields are sampled in a periodic box with at least twice the sides of a patch, and each quadrant gives one patch. A
patch is therefore not periodic, and includes modes larger than itself and shear from matter outside it.

Internally, spectra are those of the pixel values: C_ℓ over the pixel area, which is 1 for unit-variance white noise.
"""

import ducc0
import numpy as np

from lensloop.simulators.numerics import fourier, packed_cholesky
from lensloop.simulators.numerics.packed_cholesky import Spectra

PATCHES_PER_BOX = 4
_MAX_ALIAS_ORDER = 3
"""Aliased power is summed over this many Nyquist cells on each side."""
_ALIAS_SAMPLE_COUNT = 33


def get_max_multipole(pixel: float) -> float:
    """Return the highest ℓ at which `PatchField` evaluates its spectra, for pixels of side `pixel` radians."""
    return np.sqrt(2) * (2 * _MAX_ALIAS_ORDER + 1) * np.pi / pixel


class PatchField:
    """A sampler of flat patches whose convergence has given spectra.

    Args:
        shape: Shape of a patch in pixels, (y, x).
        pixel: Pixel side in radians.
        spectra: Convergence spectra of every pair of bins, without the pixel window.
        shifts: Lognormal shift λ of each bin, (bin,); None for a Gaussian field.
    """

    def __init__(self, shape: tuple[int, ...], pixel: float, spectra: Spectra, shifts: np.ndarray | None) -> None:
        self._shape = shape
        self._half_shape = ducc0.fft.good_size(shape[0], True), ducc0.fft.good_size(shape[1], True)
        self._box_shape = 2 * self._half_shape[0], 2 * self._half_shape[1]
        self._cos, self._sin = fourier.compute_spin_phase(self._box_shape)
        self._aliased_factor = _compute_aliased_factor(self._half_shape, pixel, spectra)
        target = _compute_resolved_spectra(self._half_shape, pixel, spectra)
        self._bin_count = packed_cholesky.get_matrix_size(target)
        target_factor = packed_cholesky.compute_factor(target)
        self._constant_mode_factor = np.zeros((self._bin_count, self._bin_count))
        self._constant_mode_factor[np.tril_indices(self._bin_count)] = target_factor[:, 0, 0]
        self._shifts = shifts
        if shifts is None:
            self._factor = target_factor.astype(np.float32)
            return
        # κ = λ (exp(g - σ²/2) - 1) has the correlation ξ = λi λj (exp(ξg) - 1).
        scale = np.outer(shifts, shifts)[np.tril_indices(self._bin_count)][:, None, None]
        factor = packed_cholesky.compute_factor(
            _transform_to_spectra(np.log1p(np.maximum(_transform_to_correlation(target) / scale, -0.99)))
        )
        correlation = _transform_to_correlation(packed_cholesky.compute_covariance(factor))
        self._variance = np.array(
            [correlation[packed_cholesky.get_pair_index(i, i), 0, 0] for i in range(self._bin_count)]
        )
        self._factor = factor.astype(np.float32)
        # Some spectra are not attainable by a lognormal field. This linear filter maps the attained spectra to the
        # target, and is the identity where they agree.
        attained_factor = packed_cholesky.compute_factor(_transform_to_spectra(scale * np.expm1(correlation)))
        self._correction = packed_cholesky.divide_factors(target_factor, attained_factor).astype(np.float32)

    def sample_box(self, rng: np.random.Generator) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """Return κ (bin, y, x) and shear (bin, component, y, x) of the four patches of a box drawn from `rng`."""
        column_count = self._box_shape[1]
        modes = packed_cholesky.apply_factor(self._factor, self._sample_white_modes(self._bin_count, rng))
        if self._shifts is not None:
            shifts, variance = (v.astype(np.float32)[:, None, None] for v in (self._shifts, self._variance))
            lognormal = shifts * np.expm1(fourier.compute_irfft2(modes, column_count) - variance / 2)
            modes = packed_cholesky.apply_factor(self._correction, fourier.compute_rfft2(lognormal))
        kappa = fourier.compute_irfft2(modes, column_count)

        shear = self._sample_aliased_shear(rng)
        shear[:, 0] += self._cos * modes
        shear[:, 1] += self._sin * modes
        # Modes larger than the box are a constant shear, with half their power in each component.
        shear[..., 0, 0] = (
            self._constant_mode_factor
            @ rng.standard_normal((self._bin_count, 2))
            * np.sqrt(np.prod(self._box_shape) / 2)
        )
        return self._extract_patches(kappa), self._extract_patches(fourier.compute_irfft2(shear, column_count))

    def sample_maps(self, patch_count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return `kappa` (bin, y, x) of the first patch, and `shear` (patch, bin, component, y, x) of all.

        Args:
            patch_count: Number of patches.
            rng: Source of random numbers.
        """
        maps = {"shear": np.empty((patch_count, self._bin_count, 2, *self._shape), dtype=np.float32)}
        for start in range(0, patch_count, PATCHES_PER_BOX):
            kappa, shear = self.sample_box(rng)
            if start == 0:
                maps["kappa"] = kappa[0].copy()
            for out, patch in zip(maps["shear"][start:], shear, strict=False):
                out[:] = patch
        return maps

    def _sample_white_modes(self, field_count: int, rng: np.random.Generator) -> np.ndarray:
        return fourier.compute_rfft2(rng.standard_normal((field_count, *self._box_shape), dtype=np.float32))

    def _sample_aliased_shear(self, rng: np.random.Generator) -> np.ndarray:
        """Return the shear that sub-pixel modes alias onto the grid, as modes (bin, component, ℓy, ℓx)."""
        modes = self._sample_white_modes(2 * self._bin_count, rng)
        # The factor is for ℓy ≥ 0. Reflecting y negates γ2, so for ℓy < 0 negate γ2 before and after applying it.
        mirrored = modes[self._bin_count :, self._half_shape[0] + 1 :]
        mirrored *= -1
        packed_cholesky.apply_factor(self._aliased_factor, modes)
        mirrored *= -1
        return modes.reshape(2, self._bin_count, *modes.shape[1:]).swapaxes(0, 1)

    def _extract_patches(self, box: np.ndarray) -> list[np.ndarray]:
        rows, columns = self._shape
        return [
            box[..., y : y + rows, x : x + columns] for y in (0, self._half_shape[0]) for x in (0, self._half_shape[1])
        ]


def compute_aliased_modes(
    ell_y: np.ndarray, ell_x: np.ndarray, pixel: float, spectra: Spectra
) -> tuple[np.ndarray, np.ndarray]:
    """Return C_ℓ W² (pair, alias, y, x) and 2φ (alias, y, x) of the modes that square pixels alias onto given modes.

    Args:
        ell_y: Multipoles along y.
        ell_x: Multipoles along x; broadcast against `ell_y` to two dimensions.
        pixel: Pixel side in radians.
        spectra: Convergence spectra of every pair of bins.
    """
    orders = range(-_MAX_ALIAS_ORDER, _MAX_ALIAS_ORDER + 1)
    offsets = 2 * np.pi / pixel * np.array([(i, j) for i in orders for j in orders if i or j])
    ell_y, ell_x = ell_y + offsets[:, 0, None, None], ell_x + offsets[:, 1, None, None]
    return spectra(np.hypot(ell_y, ell_x)) * fourier.compute_pixel_window(ell_y, ell_x, pixel), 2 * np.arctan2(
        ell_y, ell_x
    )


def _transform_to_correlation(spectra: np.ndarray) -> np.ndarray:
    """Return the inverse Fourier transform, which for a function even in both axes is a DCT of one quadrant."""
    return ducc0.fft.dct(spectra, type=1, axes=(1, 2), inorm=2)


def _transform_to_spectra(correlation: np.ndarray) -> np.ndarray:
    return ducc0.fft.dct(correlation, type=1, axes=(1, 2))


def _compute_resolved_spectra(half_shape: tuple[int, int], pixel: float, spectra: Spectra) -> np.ndarray:
    """Return the spectra of the box's modes times the pixel window, (pair, ℓy, ℓx), on one quadrant."""
    ell_y, ell_x = (np.linspace(0, np.pi / pixel, n + 1) for n in half_shape)
    power = spectra(np.hypot(ell_y[:, None], ell_x)) * fourier.compute_pixel_window(ell_y[:, None], ell_x, pixel)
    # The constant mode represents all modes larger than the box, so it gets the mean power of its Fourier cell.
    steps = (np.arange(8) + 0.5) / 16
    power[:, 0, 0] = spectra(np.hypot(steps[:, None] * ell_y[1], steps * ell_x[1])).mean(axis=(1, 2))
    return power / pixel**2


def _compute_aliased_factor(half_shape: tuple[int, int], pixel: float, spectra: Spectra) -> np.ndarray:
    """Return the Cholesky factor of the aliased power in pixel-averaged shear, for γ1 of every bin and then γ2.

    A mode ℓ + 2πn/pixel is aliased to ℓ but keeps the spin phase of its own direction, so it contributes to B modes.
    The sum over n is smooth in ℓ, and is evaluated on a coarse grid.
    """
    ell = np.linspace(0, np.pi / pixel, _ALIAS_SAMPLE_COUNT)
    power, angle = compute_aliased_modes(ell[:, None], ell, pixel, spectra)
    power /= pixel**2
    fields = [
        (phase, index)
        for phase in (np.cos(angle), np.sin(angle))
        for index in range(packed_cholesky.get_matrix_size(power))
    ]
    covariance = [
        (first * second * power[packed_cholesky.get_pair_index(max(i, j), min(i, j))]).sum(axis=0)
        for row, (first, i) in enumerate(fields)
        for second, j in fields[: row + 1]
    ]
    rows, columns = (np.linspace(0, _ALIAS_SAMPLE_COUNT - 1, n + 1).round().astype(int) for n in half_shape)
    return (
        packed_cholesky.compute_factor(np.array(covariance)).astype(np.float32).take(rows, axis=1).take(columns, axis=2)
    )
