"""Validate an external HEALPix map, and bring it to the resolution that the survey needs."""

import functools
from dataclasses import dataclass, field
from typing import Self

import ducc0
import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.external_maps import ExternalMap, get_full_sky_nside
from lensloop.simulators.io.healpix_ordering import is_smoother_as_nested
from lensloop.simulators.numerics import sphere

_CHUNK_SIZE = 2**22


@dataclass(frozen=True, eq=False)
class PixelAveragedRings(sphere.Rings):
    """A HEALPix grid whose maps hold means over pixels. Its own resolution may exceed that of its band limit."""

    inverse_window: np.ndarray = field(kw_only=True)

    @classmethod
    def from_resolutions(cls, map_nside: int, sky_nside: int) -> Self:
        """Return the full-sky grid of resolution `map_nside`, with the band limit of `sky_nside`."""
        grid, lmax = sphere.Rings.from_cap(map_nside), sphere.LMAX_PER_NSIDE * sky_nside
        areas = np.full(len(grid.geometry["theta"]), sphere.get_pixel_side(map_nside) ** 2)
        inverse_window = sphere.expand_to_alm(1 / sphere.compute_pixel_window(map_nside)[: lmax + 1])
        return cls(sky_nside, grid.pixel_count, grid.geometry, areas, inverse_window=inverse_window)

    def analyse_scalar(self, values: np.ndarray) -> np.ndarray:
        """Return the a_ℓm (mode,) of the field whose pixel means are `values` (pixel,)."""
        # The quadrature is approximate, and would leak a large monopole into the other modes.
        return super().analyse_scalar(values - values.mean(dtype=float).astype(np.float32)) * self.inverse_window


def require_nside(source: ExternalMap, label: str) -> int:
    """Return the resolution of `source`, or raise an error that names it as `label`."""
    if source.values.ndim != 1 or not (nside := get_full_sky_nside(len(source.values))):
        raise SimulatorError(
            f"{label} has shape {source.values.shape}; expected a full-sky HEALPix map, 12 nside² values"
        )
    return nside


def average_to_nside(source: ExternalMap, target_nside: int, label: str) -> np.ndarray:
    """Return the means of `source` over the pixels of `target_nside`: float32, in RING order.

    Averaging keeps the power that sub-pixel modes alias onto the grid, as a gridded catalogue does.

    Raises:
        SimulatorError: If the map, which the message names as `label`, has the wrong resolution or order, or a gap.
    """
    nside, values = require_nside(source, label), source.values
    if nside % target_nside:
        raise SimulatorError(
            f"{label} has nside {nside}; expected {target_nside} or a multiple of it. Use finer maps, or "
            "lower survey.nside or the summaries' highest multipole"
        )
    if source.is_nested and nside.bit_count() != 1:
        raise SimulatorError(f"{label} is declared NESTED with nside {nside}; expected a power of two, or RING")
    # HEALPix marks a missing pixel with -1.6e30.
    if not -1e29 < float(values.min()) <= float(values.max()) < 1e29:
        raise SimulatorError(f"{label} has NaN, infinite or UNSEEN pixels; expected the full sky, without a mask")
    if not source.is_nested and is_smoother_as_nested(values):
        raise SimulatorError(
            f"{label} is smoother in NESTED order; expected RING order. Convert it with healpy.reorder(map, n2r=True), "
            'or declare a file as "FILE.npy[NESTED]"'
        )
    if nside == target_nside and not source.is_nested:
        return values.astype(np.float32)
    parents, sums = _get_parent_pixels(nside, bool(source.is_nested), target_nside), np.zeros(12 * target_nside**2)
    for start in range(0, len(values), _CHUNK_SIZE):
        sums += np.bincount(parents[start : start + _CHUNK_SIZE], values[start : start + _CHUNK_SIZE], len(sums))
    return (sums * (target_nside / nside) ** 2).astype(np.float32)


@functools.lru_cache(maxsize=1)
def _get_parent_pixels(nside: int, is_nested: bool, target_nside: int) -> np.ndarray:
    """Return the RING pixel at `target_nside` that contains each pixel at `nside`."""
    base = ducc0.healpix.Healpix_Base(nside, "NEST" if is_nested else "RING")
    target_base, parents = ducc0.healpix.Healpix_Base(target_nside, "RING"), np.empty(base.npix(), np.int32)
    for start in range(0, len(parents), sphere.PIXEL_CHUNK_SIZE):
        pixels = np.arange(start, min(start + sphere.PIXEL_CHUNK_SIZE, len(parents)))
        parents[pixels] = target_base.ang2pix(base.pix2ang(pixels))
    return parents
