"""Survey maps from a sky's a_ℓm: gnomonic patches, or a HEALPix footprint at several orientations."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Self

import ducc0
import numpy as np
from scipy.spatial.transform import Rotation

from lensloop.simulators.models.patch_field import PatchField, compute_aliased_modes, get_max_multipole
from lensloop.simulators.models.shells.layout import apply_placement
from lensloop.simulators.models.shells.size import SkySize
from lensloop.simulators.numerics import fourier, packed_cholesky, sphere, threads
from lensloop.simulators.numerics.packed_cholesky import Spectra
from lensloop.simulators.survey import Survey


class PatchView:
    """Gnomonic patches of a sky. At the centre of a patch, x points east and y north.

    Args:
        survey: A flat survey.
        size: The sky's resolution and the patch centres.
    """

    def __init__(self, survey: Survey, size: SkySize) -> None:
        self._survey, self._lmax = survey, sphere.LMAX_PER_NSIDE * size.nside
        self.ell_max = get_max_multipole(survey.pixel)
        self._shape: tuple[int, ...] = len(size.centres), *survey.shape
        y, x = ((np.arange(n) - (n - 1) / 2) * survey.pixel for n in survey.shape)
        self._angles, self._spin_rotation = np.empty((*self._shape, 2)), np.empty(self._shape, np.complex64)
        for angles, rotation, position in zip(self._angles, self._spin_rotation, size.centres, strict=True):
            centre, east, north = _compute_local_frame(*position)
            points = centre + x[:, None] * east + y[:, None, None] * north
            points /= np.linalg.norm(points, axis=-1, keepdims=True)
            angles[:] = ducc0.healpix.vec2ang(points)
            # Parallel-transport the x axis from the centre, and express it in each pixel's local frame.
            axis = east - (np.vecdot(points, east) / (1 + np.vecdot(points, centre)))[..., None] * (points + centre)
            _, local_east, local_north = _compute_local_frame(angles[..., 0], angles[..., 1])
            rotation[:] = (np.vecdot(axis, local_east) - 1j * np.vecdot(axis, local_north)) ** 2
        self._angles[..., 1] %= 2 * np.pi
        ell, azimuths = np.arange(self._lmax + 1)[:, None], (np.arange(8) + 0.5) * np.pi / 32
        window = fourier.compute_pixel_window(ell * np.sin(azimuths), ell * np.cos(azimuths), survey.pixel).mean(axis=1)
        self._window = sphere.expand_to_alm(np.sqrt(window) * self.compute_taper(ell[:, 0]))

    def select_patches(self, indices: np.ndarray) -> Self:
        """Return the view of only the patches `indices`."""
        result = copy.copy(self)
        result._angles, result._spin_rotation = self._angles[indices], self._spin_rotation[indices]
        result._shape = result._spin_rotation.shape
        return result

    def sample_gaussian_shear(self, spectra: Spectra, rng: np.random.Generator) -> np.ndarray:
        """Return shear (patch, bin, component, y, x) of a Gaussian convergence with `spectra`, drawn from `rng`."""
        return self._sample_gaussian_maps(spectra, rng)["shear"]

    def synthesise_scalar(self, alm: np.ndarray) -> np.ndarray:
        """Return the pixel-averaged maps (patch, y, x) of `alm` (mode,)."""
        return self._interpolate_alm(alm, 0)[0]

    def synthesise_shear(self, kappa: np.ndarray) -> np.ndarray:
        """Return the shear (patch, component, y, x), in each patch's axes, of the convergence a_ℓm `kappa` (mode,)."""
        gamma1, gamma2 = self._interpolate_alm(kappa * sphere.get_shear_factor(self._lmax), 2)
        cos, sin = self._spin_rotation.real, self._spin_rotation.imag
        return np.stack([cos * gamma1 - sin * gamma2, sin * gamma1 + cos * gamma2], axis=1)

    def sample_maps(
        self, kappa: np.ndarray, residual_spectra: Spectra | None, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return `kappa` (bin, y, x) and `shear` (patch, bin, component, y, x).

        Args:
            kappa: Convergence a_ℓm, (bin, mode).
            residual_spectra: Spectra of a Gaussian field that is added to the convergence; None for no field.
            rng: Source of random numbers.
        """
        if residual_spectra:
            maps = self._sample_gaussian_maps(residual_spectra, rng)
        else:
            shape = len(kappa), *self._survey.shape
            maps = {"kappa": np.zeros(shape, "f4"), "shear": np.zeros((self._shape[0], shape[0], 2, *shape[1:]), "f4")}
        for index, alm in enumerate(kappa):
            maps["kappa"][index] += self._interpolate_alm(alm, 0, patch_count=1)[0, 0]
            maps["shear"][:, index] += self.synthesise_shear(alm)
        return maps

    def compute_taper(self, ell: np.ndarray) -> np.ndarray:
        """Return the amplitude filter at `ell`. It falls to 0 at the band limit, which prevents ringing at haloes."""
        start = sphere.RESOLVED_ELL_PER_NSIDE / sphere.LMAX_PER_NSIDE
        return np.cos(np.pi / 2 * np.clip((ell / self._lmax - start) / (1 - start), 0, 1))

    def _sample_gaussian_maps(self, spectra: Spectra, rng: np.random.Generator) -> dict[str, np.ndarray]:
        return PatchField(self._survey.shape, self._survey.pixel, spectra, None).sample_maps(self._shape[0], rng)

    def _interpolate_alm(self, alm: np.ndarray, spin: int, patch_count: int | None = None) -> np.ndarray:
        values = ducc0.sht.synthesis_general(
            alm=(alm * self._window)[None],
            spin=spin,
            lmax=self._lmax,
            loc=self._angles[:patch_count].reshape(-1, 2),
            epsilon=1e-4,
            mode="GRAD_ONLY" if spin else "STANDARD",
            nthreads=threads.get_thread_count(),
        )
        return values.reshape(len(values), -1, *self._shape[1:])


class FootprintView:
    """HEALPix maps of one sky, each rotated so that the footprint covers a different region.

    Args:
        survey: A survey on the sphere.
        size: The sky's resolution and the footprint centres.
    """

    def __init__(self, survey: Survey, size: SkySize) -> None:
        footprint = survey.footprint.any(axis=0)
        self._full_sky, self._rings = sphere.Rings.from_cap(size.nside), sphere.Rings.from_footprint(footprint)
        self.ell_max = get_max_multipole(survey.pixel)
        self._window = sphere.expand_to_alm(sphere.compute_pixel_window(size.nside))
        lmax = self._rings.lmax
        self._rotations: list[Callable[[np.ndarray], np.ndarray]]
        if size.layout:
            self._rotations = [
                partial(apply_placement, lmax=lmax, is_flipped=is_flipped, shift=shift)
                for is_flipped, shift in size.layout.placements
            ]
            return
        centroid = self._full_sky.compute_directions().sum(axis=1, where=footprint, dtype=float)
        pole_to_centroid = Rotation.from_euler(
            "yz", [np.arctan2(np.hypot(*centroid[:2]), centroid[2]), np.arctan2(*centroid[1::-1])]
        )
        rotations = (
            pole_to_centroid * Rotation.from_euler("yz", position).inv() * pole_to_centroid.inv()
            for position in size.centres[1:]
        )
        self._rotations = [np.asarray, *(partial(_rotate_alm, lmax=lmax, rotation=value) for value in rotations)]

    def select_patches(self, indices: np.ndarray) -> Self:
        """Return the view of only the footprints `indices`."""
        result = copy.copy(self)
        result._rotations = [self._rotations[index] for index in indices]
        return result

    def sample_gaussian_shear(self, spectra: Spectra, rng: np.random.Generator) -> np.ndarray:
        """Return independent shear maps (patch, bin, component, pixel) with the convergence `spectra`, from `rng`."""
        total = spectra(np.arange(self._full_sky.lmax + 1)) + self._compute_aliased_spectra(spectra)
        return np.array(
            [
                [self._rings.synthesise_shear(alm * self._window) for alm in _sample_gaussian_alm(total, rng)]
                for _ in self._rotations
            ]
        )

    def synthesise_scalar(self, alm: np.ndarray) -> np.ndarray:
        """Return the pixel-averaged maps (patch, pixel) of `alm` (mode,)."""
        return np.stack([self._rings.synthesise_scalar(rotated) for rotated in self._iterate_rotated_alm(alm)])

    def synthesise_shear(self, kappa: np.ndarray) -> np.ndarray:
        """Return the shear (patch, component, pixel) of the convergence a_ℓm `kappa` (mode,)."""
        return np.stack([self._rings.synthesise_shear(rotated) for rotated in self._iterate_rotated_alm(kappa)])

    def sample_maps(
        self, kappa: np.ndarray, residual_spectra: Spectra | None, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return `kappa` (bin, pixel) and `shear` (patch, bin, component, pixel).

        Args:
            kappa: Convergence a_ℓm, (bin, mode).
            residual_spectra: Spectra of a Gaussian field that is added to the convergence; None for no field.
            rng: Source of random numbers.
        """
        observed = kappa
        if residual_spectra:
            kappa = kappa + _sample_gaussian_alm(residual_spectra(np.arange(self._full_sky.lmax + 1)), rng)
            observed = kappa + _sample_gaussian_alm(self._compute_aliased_spectra(residual_spectra), rng)
        shear = np.empty((len(self._rotations), len(kappa), 2, self._rings.pixel_count), np.float32)
        for index, alm in enumerate(observed):
            shear[:, index] = self.synthesise_shear(alm)
        return {
            "kappa": np.stack([self._full_sky.synthesise_scalar(alm * self._window) for alm in kappa]),
            "shear": shear,
        }

    def compute_taper(self, ell: np.ndarray) -> np.ndarray:
        """Return the amplitude filter at `ell`: 1 up to slightly above the band limit, and 0 beyond."""
        return ell < 1.1 * self._full_sky.lmax

    def _compute_aliased_spectra(self, spectra: Spectra) -> np.ndarray:
        nside = self._full_sky.nside
        return compute_aliased_power(nside, spectra) / sphere.compute_pixel_window(nside) ** 2

    def _iterate_rotated_alm(self, alm: np.ndarray) -> Iterator[np.ndarray]:
        alm = alm * self._window
        return (rotate(alm) for rotate in self._rotations)


def compute_aliased_power(nside: int, spectra: Spectra) -> np.ndarray:
    """Return the E power (pair, ℓ) that sub-pixel modes alias into pixel-averaged shear, assuming square pixels.

    Args:
        nside: HEALPix resolution.
        spectra: Convergence spectra of every pair of bins.
    """
    ell, azimuths = np.arange(sphere.LMAX_PER_NSIDE * nside + 1)[:, None], (np.arange(2) + 0.5) * np.pi / 8
    power, angle = compute_aliased_modes(
        ell * np.sin(azimuths), ell * np.cos(azimuths), sphere.get_pixel_side(nside), spectra
    )
    return (power * np.cos(angle - 2 * azimuths) ** 2).sum(axis=1).mean(axis=-1)


def _rotate_alm(alm: np.ndarray, lmax: int, rotation: Rotation) -> np.ndarray:
    angles = rotation.as_euler("zyz", suppress_warnings=True)
    return ducc0.sht.rotate_alm(alm, lmax, *angles, nthreads=threads.get_thread_count())


def _sample_gaussian_alm(spectra: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return Gaussian a_ℓm (bin, mode) with the packed `spectra` (pair, ℓ)."""
    factor, bin_count, lmax = (
        packed_cholesky.compute_factor(spectra),
        packed_cholesky.get_matrix_size(spectra),
        spectra.shape[1] - 1,
    )
    alms = np.zeros((bin_count, len(sphere.get_alm_multipoles(lmax))), np.complex64)
    for j in range(bin_count):
        noise = sphere.sample_white_alm(lmax, rng)
        for i in range(j, bin_count):
            alms[i] += sphere.expand_to_alm(factor[packed_cholesky.get_pair_index(i, j)]) * noise
    return alms


def _compute_local_frame(colatitude: np.ndarray, longitude: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the radial, east and north unit vectors, each (..., 3)."""
    sin, cos = np.sin(colatitude), np.cos(colatitude)
    radial = np.stack([sin * np.cos(longitude), sin * np.sin(longitude), cos], axis=-1)
    east = np.stack([-np.sin(longitude), np.cos(longitude), 0 * cos], axis=-1)
    return radial, east, np.cross(radial, east)
