"""Place several footprints on one sky by rotations that map iso-latitude rings to rings.

Such a rotation costs no transform, and the footprints then see only some of the rings.
"""

import math
from dataclasses import dataclass

import ducc0
import numpy as np

from lensloop.simulators.numerics import sphere

_COARSE_NSIDE = 32
_MAX_OVERLAP = 0.05
"""The fraction of the footprints' area that may repeat, as measured on coarse pixels."""
_OFFSET_COUNT = 16
_MARGIN, _MARGIN_PIXELS = math.radians(4), 8
"""The matter that is simulated beyond a footprint is the wider of these."""


@dataclass(frozen=True)
class RingLayout:
    """Footprints that differ by rotations about the polar axis, and by exchanging the poles.

    Attributes:
        placements: For each footprint, whether the sky is first rotated by π about the y axis, and the longitude in
            radians by which it is then rotated. The first is the identity.
        bands: The ranges of colatitude that contain the footprints and a margin, in radians.
    """

    placements: tuple[tuple[bool, float], ...]
    bands: tuple[tuple[float, float], ...]


def find_ring_layout(footprint: np.ndarray, patch_count: int) -> RingLayout | None:
    """Return a layout of `patch_count` copies of a boolean `footprint` (pixel,), or None if they would overlap."""
    nside = sphere.get_nside(len(footprint))
    base, coarse_base = (ducc0.healpix.Healpix_Base(value, "RING") for value in (nside, min(nside, _COARSE_NSIDE)))
    pixels, areas = np.flatnonzero(footprint), np.zeros(coarse_base.npix())
    for start in range(0, len(pixels), sphere.PIXEL_CHUNK_SIZE):
        parents = coarse_base.ang2pix(base.pix2ang(pixels[start : start + sphere.PIXEL_CHUNK_SIZE]))
        areas += np.bincount(parents, minlength=len(areas))
    colatitude, longitude = coarse_base.pix2ang(np.flatnonzero(areas)).T

    def compute_overlap(placements: tuple[tuple[bool, float], ...]) -> float:
        covered, total = np.zeros(len(areas)), 0.0
        for is_flipped, shift in placements:
            source = (np.pi - colatitude, np.pi - longitude + shift) if is_flipped else (colatitude, longitude - shift)
            cells = coarse_base.ang2pix(np.column_stack([source[0], source[1] % (2 * np.pi)]))
            total += np.minimum(covered[cells], areas[areas > 0]).sum()
            covered[cells] = np.maximum(covered[cells], areas[areas > 0])
        return total / (patch_count * len(pixels))

    margin = max(_MARGIN, _MARGIN_PIXELS * sphere.get_pixel_side(nside))
    north, south = base.pix2ang(pixels[[0, -1]])[:, 0] + [-margin, margin]
    placements = tuple((False, 2 * np.pi * index / patch_count) for index in range(patch_count))
    if compute_overlap(placements) <= _MAX_OVERLAP:
        return RingLayout(placements, ((north, south),))
    step = 2 * np.pi / math.ceil(patch_count / 2)
    candidates = (
        tuple(
            (bool(index % 2), step * (index // 2 + index % 2 * offset / _OFFSET_COUNT)) for index in range(patch_count)
        )
        for offset in range(_OFFSET_COUNT)
    )
    if compute_overlap(placements := min(candidates, key=compute_overlap)) <= _MAX_OVERLAP:
        return RingLayout(placements, ((north, south), (np.pi - south, np.pi - north)))
    return None


def apply_placement(alm: np.ndarray, lmax: int, is_flipped: bool, shift: float) -> np.ndarray:
    """Return `alm` (mode,), up to `lmax`, after the placement `is_flipped` and `shift` of a `RingLayout`."""
    if is_flipped:
        alm = alm.conj() * sphere.expand_to_alm((-1.0) ** np.arange(lmax + 1))
    orders = np.arange(lmax + 1)
    return alm * np.repeat(np.exp(-1j * shift * orders).astype(np.complex64), lmax + 1 - orders) if shift else alm
