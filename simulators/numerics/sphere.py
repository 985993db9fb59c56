"""HEALPix geometry and spherical harmonics, in float32.

Maps are in RING order, and a_ℓm in healpy's order. Shear components refer to x = +RA and y = +DEC.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

import ducc0
import numpy as np

from lensloop.simulators.numerics import threads

LMAX_PER_NSIDE = 2
"""The band limit ℓmax / nside, up to which a sum over pixels is an accurate quadrature."""
RESOLVED_ELL_PER_NSIDE = 1.5
"""The ℓ / nside up to which a band-limited map approximates a pixel-averaged one."""
PIXEL_CHUNK_SIZE = 2**18
"""Pixels per call of ducc0's HEALPix functions, which return 64-bit arrays."""


def get_nside(pixel_count: int) -> int:
    """Return the nside of a full-sky HEALPix map with `pixel_count` pixels."""
    return math.isqrt(pixel_count // 12)


def get_pixel_side(nside: int) -> float:
    """Return the square root of the pixel area at resolution `nside`, in radians."""
    return float(np.sqrt(np.pi / 3)) / nside


@cache
def get_alm_multipoles(lmax: int) -> np.ndarray:
    """Return the ℓ of each a_ℓm up to `lmax`, (mode,). The first `lmax` + 1 entries have m = 0."""
    return np.concatenate([np.arange(m, lmax + 1) for m in range(lmax + 1)])


def expand_to_alm(table: np.ndarray) -> np.ndarray:
    """Expand `table` (..., ℓ), a function of ℓ from 0, to its float32 value for each a_ℓm, (..., mode)."""
    return table.astype(np.float32).take(get_alm_multipoles(table.shape[-1] - 1), axis=-1)


def sample_white_alm(lmax: int, rng: np.random.Generator) -> np.ndarray:
    """Return Gaussian a_ℓm with C_ℓ = 1, (mode,), up to `lmax`, drawn from the generator `rng`."""
    components = rng.standard_normal((len(get_alm_multipoles(lmax)), 2), dtype=np.float32)
    components[lmax + 1 :] *= np.float32(0.5**0.5)
    components[: lmax + 1, 1] = 0
    return components.view(np.complex64)[:, 0]


@cache
def get_shear_factor(lmax: int) -> np.ndarray:
    """Return the ratio of E-mode shear to convergence, -√((ℓ + 2)(ℓ - 1) / (ℓ (ℓ + 1))), for each a_ℓm up to `lmax`.

    The sign is for components along RA and DEC, which are the negatives of HEALPix's Q and U.
    """
    ell = np.arange(2, lmax + 1)
    return expand_to_alm(np.r_[0, 0, -np.sqrt((ell + 2) * (ell - 1) / (ell * (ell + 1)))])


@dataclass(frozen=True, eq=False)
class Rings:
    """Spherical harmonic transforms on a contiguous range of iso-latitude rings.

    Attributes:
        nside: HEALPix resolution, which sets the band limit.
        pixel_count: Length of a map. Maps hold the first pixels of the sphere, and are 0 outside the rings.
        geometry: The ring arguments of `ducc0.sht`: `theta`, `nphi`, `phi0` and `ringstart`.
        areas: Pixel area of each ring in steradians, (ring,); None for HEALPix's equal areas.
    """

    nside: int
    pixel_count: int
    geometry: dict[str, np.ndarray]
    areas: np.ndarray | None = None

    @classmethod
    def from_cap(cls, nside: int, radius: float = np.pi) -> Self:
        """Return the HEALPix rings of resolution `nside` within `radius` radians of the north pole."""
        rings = ducc0.healpix.Healpix_Base(nside, "RING").sht_info()
        geometry = {name: values[rings["theta"] <= radius] for name, values in rings.items()}
        return cls(nside, int(geometry["nphi"].sum()), geometry)

    @classmethod
    def from_gauss_legendre(cls, nside: int, bands: Sequence[tuple[float, float]] = ((0, np.pi),)) -> Self:
        """Return a Gauss–Legendre grid, for scalar maps that are only an intermediate between two sets of a_ℓm.

        It has about as many points as HEALPix, half the aliasing, and transforms that take two thirds of the time.

        Args:
            nside: Resolution of the equivalent HEALPix grid.
            bands: The ranges of colatitude, in radians, whose rings are kept.
        """
        ring_count = 3 * nside
        theta = ducc0.misc.GL_thetas(ring_count)
        is_kept = np.any([(north <= theta) & (theta <= south) for north, south in bands], axis=0)
        theta = theta[is_kept]
        # Lengths with small prime factors, which HEALPix's polar rings lack.
        point_counts = np.array(
            [ducc0.fft.good_size(round(n), True) for n in (2 * ring_count - 16) * np.sin(theta) + 16], "u8"
        )
        geometry = {
            "theta": theta,
            "nphi": point_counts,
            "phi0": 0 * theta,
            "ringstart": point_counts.cumsum() - point_counts,
        }
        return cls(
            nside, int(point_counts.sum()), geometry, ducc0.misc.GL_weights(ring_count, 1)[is_kept] / point_counts
        )

    @classmethod
    def from_footprint(cls, footprint: np.ndarray) -> Self:
        """Return the HEALPix rings that contain a boolean `footprint` (pixel,) and the neighbours of its pixels."""
        nside = get_nside(len(footprint))
        rings = ducc0.healpix.Healpix_Base(nside, "RING").sht_info()
        occupied = np.flatnonzero(np.logical_or.reduceat(footprint, rings["ringstart"].astype(int)))
        ring_range = slice(max(occupied[0] - 2, 0), occupied[-1] + 3)
        return cls(nside, len(footprint), {name: values[ring_range] for name, values in rings.items()})

    @property
    def lmax(self) -> int:
        """The band limit."""
        return LMAX_PER_NSIDE * self.nside

    def compute_directions(self) -> np.ndarray:
        """Return the unit vectors of the HEALPix pixels, (3, pixel)."""
        base, result = ducc0.healpix.Healpix_Base(self.nside, "RING"), np.empty((3, self.pixel_count), np.float32)
        for start in range(0, self.pixel_count, PIXEL_CHUNK_SIZE):
            pixels = np.arange(start, min(start + PIXEL_CHUNK_SIZE, self.pixel_count))
            result[:, pixels] = base.pix2vec(pixels).T
        return result

    def synthesise_scalar(self, alm: np.ndarray) -> np.ndarray:
        """Return the map (pixel,) of `alm` (mode,)."""
        return ducc0.sht.synthesis(
            alm=alm[None], map=np.zeros((1, self.pixel_count), np.float32), spin=0, **self._options
        )[0]

    def synthesise_shear(self, kappa: np.ndarray) -> np.ndarray:
        """Return the shear (component, pixel) of the convergence a_ℓm `kappa` (mode,)."""
        alm, out = (kappa * get_shear_factor(self.lmax))[None], np.zeros((2, self.pixel_count), np.float32)
        return ducc0.sht.synthesis(alm=alm, map=out, spin=2, mode="GRAD_ONLY", **self._options)

    def analyse_scalar(self, values: np.ndarray) -> np.ndarray:
        """Return the a_ℓm (mode,) of the scalar map `values` (pixel,)."""
        areas = (
            np.full(len(self.geometry["theta"]), get_pixel_side(self.nside) ** 2) if self.areas is None else self.areas
        )
        return ducc0.sht.adjoint_synthesis(map=values[None], spin=0, ringfactor=areas, **self._options)[0]

    def analyse_shear(self, shear: np.ndarray, with_b: bool) -> np.ndarray:
        """Return the Kaiser–Squires a_ℓm of κE, and optionally of κB, as (1 or 2, mode).

        Args:
            shear: Shear map, (component, pixel).
            with_b: Whether to compute κB as well.
        """
        factor = get_shear_factor(self.lmax)
        sums = ducc0.sht.adjoint_synthesis(
            map=shear, spin=2, mode="STANDARD" if with_b else "GRAD_ONLY", **self._options
        )
        return sums * np.divide(np.float32(get_pixel_side(self.nside) ** 2), factor, where=factor != 0, out=0 * factor)

    @property
    def _options(self) -> dict[str, object]:
        return {**self.geometry, "lmax": self.lmax, "nthreads": threads.get_thread_count()}


@cache
def compute_pixel_window(nside: int) -> np.ndarray:
    """Return the HEALPix pixel window amplitude at resolution `nside`, (ℓ,), up to the band limit.

    Its square is the mean of P_ℓ(cos θ) ≈ J0((ℓ + ½) θ) over pairs of points in a pixel. Pixel shapes do not depend
    on nside, so those of nside 16 are used, each sampled at its 64 subpixels. healpy would download its tables.
    """
    from scipy.special import j0

    reference_nside, subdivision = 16, 8
    # One of the eight polar faces and one of the four equatorial ones.
    face = np.arange((reference_nside * subdivision) ** 2).reshape(-1, subdivision**2)
    points = ducc0.healpix.Healpix_Base(reference_nside * subdivision, "NEST").pix2vec(
        np.stack([face, face + 4 * face.size])
    )
    separations = np.linalg.norm(points[:, :, :, None] - points[:, :, None], axis=-1).reshape(2, -1)
    # Points at the subpixel centres omit the variance within each subpixel.
    separations *= reference_nside / nside / np.sqrt(1 - subdivision**-2)
    face_weights = np.broadcast_to([[2], [1]], separations.shape)
    weights, moments = (
        np.histogram(separations, 400, weights=w)[0] for w in (face_weights, face_weights * separations)
    )
    angles, weights = moments[weights > 0] / weights[weights > 0], weights[weights > 0]
    ell = np.arange(LMAX_PER_NSIDE * nside + 1)
    return np.sqrt(np.average(j0((ell[:, None] + 0.5) * angles), axis=1, weights=weights))
