"""The Kaiser & Squires 1993 inversion from shear to E and B modes, on a flat patch or the sphere.

On the sphere, the axes y and x of every map are one axis of HEALPix pixels in RING order.
"""

from functools import cached_property
from typing import Protocol

import numpy as np

from lensloop.simulators.numerics import fourier, sphere
from lensloop.simulators.settings import Weighting
from lensloop.simulators.survey import ARCMIN, Survey


def compute_pixel_weights(survey: Survey, weighting: Weighting) -> np.ndarray:
    """Return pixel weights (bin, y, x) that are 0 where masked and have a mean of 1 over each bin's footprint.

    Args:
        survey: Provides the galaxy counts.
        weighting: "inverse_variance" for weights proportional to the counts, or "uniform".
    """
    weights = survey.counts if weighting == "inverse_variance" else survey.footprint
    return (weights.T * (sum_pixels(survey.footprint) / sum_pixels(weights))).T


def sum_pixels(maps: np.ndarray) -> np.ndarray:
    """Return the sum over pixels of `maps` (bin, ...), as (bin,)."""
    return maps.reshape(len(maps), -1).sum(axis=1)


def get_mode_table(survey: Survey) -> tuple[np.ndarray, np.ndarray]:
    """Return the ℓ and the multiplicity of each stored mode of `survey`. Modes that shear lacks have multiplicity 0."""
    if survey.nside:
        lmax = sphere.LMAX_PER_NSIDE * survey.nside
        ell = sphere.get_alm_multipoles(lmax)
        return ell.astype(float), np.where(np.arange(len(ell)) > lmax, 2, 1) * (ell > 1)
    ell = np.hypot(*fourier.get_multipoles(survey.shape, survey.pixel))
    return ell, fourier.get_multiplicity(survey.shape) * (ell > 0)


def compute_fiducial_spectrum(survey: Survey, ell: np.ndarray) -> np.ndarray:
    """Return a fixed power-law C_ℓ, (bin, *ell.shape), for filters that must not depend on parameters or data.

    Args:
        survey: Provides each bin's mean redshift.
        ell: Multipoles.
    """
    mean_redshift = np.trapezoid(survey.n_of_z * survey.z, survey.z)
    return np.multiply.outer(4e-10 * mean_redshift**1.6, (np.maximum(ell, 30) / 1000) ** -1.2)


def compute_signal_to_noise(survey: Survey) -> np.ndarray:
    """Return the approximate signal-to-noise power ratio of count-weighted shear on `survey`, (bin, *modes)."""
    ell = get_mode_table(survey)[0]
    noise = survey.shape_noise**2 * survey.pixel**2 * sum_pixels(survey.counts) / sum_pixels(survey.counts**2)
    # The two factors approximate the pixel window and the steeper slope of the one-halo term.
    signal = compute_fiducial_spectrum(survey, ell) * np.exp(-((ell * survey.pixel) ** 2) / 12) / (1 + ell / 2000)
    return (signal.T / noise).T.astype(np.float32)


class Modes(Protocol):
    """The modes of one weighted shear map: (bin, ℓy, ℓx) on a patch, and (bin, a_ℓm) on the sphere."""

    @property
    def e(self) -> np.ndarray: ...

    @property
    def b(self) -> np.ndarray: ...

    def to_maps(self, modes: np.ndarray) -> np.ndarray:
        """Return the maps (bin, y, x) of `modes`: `e` or `b`, optionally filtered.

        On the sphere the maps are 0 on rings far from the footprint.
        """


class _FlatModes:
    """Fourier modes of a patch. `e` and `b` are computed on first access."""

    def __init__(self, shear: np.ndarray, cos: np.ndarray, sin: np.ndarray) -> None:
        self._gamma1, self._gamma2 = fourier.compute_rfft2(shear).swapaxes(0, 1)
        self._cos, self._sin, self._column_count = cos, sin, shear.shape[-1]

    @cached_property
    def e(self) -> np.ndarray:
        return self._cos * self._gamma1 + self._sin * self._gamma2

    @cached_property
    def b(self) -> np.ndarray:
        return self._cos * self._gamma2 - self._sin * self._gamma1

    def to_maps(self, modes: np.ndarray) -> np.ndarray:
        return fourier.compute_irfft2(modes, self._column_count)


class _SphereModes:
    """Spherical harmonic coefficients. `e` has its own transform, which is cheaper without B modes."""

    def __init__(self, shear: np.ndarray, rings: sphere.Rings) -> None:
        self._shear, self._rings = shear, rings

    @cached_property
    def e(self) -> np.ndarray:
        return np.array([self._rings.analyse_shear(shear, with_b=False)[0] for shear in self._shear])

    @cached_property
    def b(self) -> np.ndarray:
        return np.array([self._rings.analyse_shear(shear, with_b=True)[1] for shear in self._shear])

    def to_maps(self, modes: np.ndarray) -> np.ndarray:
        return np.array([self._rings.synthesise_scalar(alm) for alm in modes])


class KaiserSquires:
    """The transform from shear to `Modes`.

    Args:
        survey: Provides the geometry and the galaxy counts.
        weighting: The pixel weights that are applied before the transform.
    """

    def __init__(self, survey: Survey, weighting: Weighting) -> None:
        self._weights = compute_pixel_weights(survey, weighting).astype(np.float32)[:, None]
        self._rings = sphere.Rings.from_footprint(survey.footprint.any(axis=0)) if survey.nside else None
        if not survey.nside:
            # Stored as complex64, which saves a conversion for every map.
            self._cos, self._sin = (phase.astype(np.complex64) for phase in fourier.compute_spin_phase(survey.shape))

    def __call__(self, shear: np.ndarray) -> Modes:
        """Return the modes of `shear` (bin, component, y, x), which must be finite in masked pixels too."""
        weighted = np.multiply(shear, self._weights, dtype=np.float32)
        return _SphereModes(weighted, self._rings) if self._rings else _FlatModes(weighted, self._cos, self._sin)


def smoothing_kernel(survey: Survey, sigma_arcmin: float) -> np.ndarray:
    """Return the transform of a Gaussian with unit integral, shaped as one bin of `Modes.e`.

    Args:
        survey: Provides the geometry.
        sigma_arcmin: Standard deviation of the Gaussian in arcminutes.
    """
    ell = get_mode_table(survey)[0]
    kernel = np.exp(-0.5 * ell * (ell + bool(survey.nside)) * (sigma_arcmin * ARCMIN) ** 2)
    # The tail would give subnormal float32 numbers, which some processors multiply slowly.
    return np.where(kernel > 1e-12, kernel, 0).astype(np.float32)


def mass_maps(
    survey: Survey, shear: np.ndarray, smoothing_arcmin: float = 0.0, weighting: Weighting = "uniform"
) -> tuple[np.ndarray, np.ndarray]:
    """Return the E and the B map, each (bin, y, x).

    Args:
        survey: Provides the geometry and the galaxy counts.
        shear: Finite shear, (bin, component, y, x).
        smoothing_arcmin: Standard deviation of the Gaussian smoothing kernel in arcminutes.
        weighting: The pixel weights that are applied before the transform.
    """
    modes = KaiserSquires(survey, weighting)(shear)
    kernel = smoothing_kernel(survey, smoothing_arcmin)
    return modes.to_maps(modes.e * kernel), modes.to_maps(modes.b * kernel)
