"""The observed fraction of each sky position, from a HEALPix map, a HealSparse map or a polygon."""

import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ducc0
import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.arrays import read_array
from lensloop.simulators.io.containers import detect_format, format_names, open_fits, split_selectors
from lensloop.simulators.io.headers import parse_angle_unit, require_equatorial_frame
from lensloop.simulators.io.healpix import (
    HealpixMaps,
    infer_nside,
    is_healsparse_file,
    read_healpix_table,
    read_healsparse,
    wrap_healpix_array,
)
from lensloop.simulators.io.tables import list_tables
from lensloop.simulators.io.text import read_table
from lensloop.simulators.settings import SPHERE_DEG2
from lensloop.simulators.survey.maps import ROUND_OFF
from lensloop.simulators.survey.tangent_plane import BoundingBox, TangentPlane, to_ra_dec, to_unit_vectors

MAX_MASKED_FRACTION = 0.5
"""A mask that excludes more of the galaxies belongs to other data, or is inverted."""
_RANGE_TOLERANCE = 1e-3
"""Resampling leaves a mask's values slightly outside 0 to 1."""
_MAX_POLYGON_PIXELS = 2**21
"""A polygon is rasterised at a resolution that puts at most this many pixels in its bounding circle."""
_SUBSAMPLE_COUNT = 4
"""Samples along each side of a flat pixel."""


class Mask:
    """The observed fraction of each HEALPix pixel.

    Args:
        path: The mask's file, for error messages.
        sparse_map: A `HealSparseMap` of fractions.
        threshold: Pixels at or below this fraction are masked.
    """

    def __init__(self, path: Path, sparse_map: Any, threshold: float) -> None:
        self.path, self._sparse_map, self._threshold = path, sparse_map, max(threshold, ROUND_OFF)
        self.nside: int = sparse_map.nside_sparse
        total_coverage = sum(float(coverage.sum()) for _, coverage in self._iter_blocks())
        self.area_deg2 = total_coverage * SPHERE_DEG2 / (12 * self.nside**2)
        if not self.area_deg2:
            raise SimulatorError(f"{path} has no pixel above {threshold:g}; expected each pixel's observed fraction")

    def get_coverage(self, ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
        """Return the observed fraction at `ra` and `dec`, each (point,) in degrees."""
        coverage = self._sparse_map.get_values_pos(ra % 360, dec)
        return np.where(coverage > self._threshold, coverage, 0.0)

    def resample_to_sphere(self, nside: int) -> np.ndarray:
        """Return the observed fraction of each pixel of `nside`, (pixel,) in RING order."""
        if nside >= self.nside or nside.bit_count() != 1:
            return self.get_coverage(*_compute_pixel_centres(nside, "RING", np.arange(12 * nside**2)))
        resampled, child_count = np.zeros(12 * nside**2), (self.nside // nside) ** 2
        base = ducc0.healpix.Healpix_Base(nside, "NEST")
        for pixels, coverage in self._iter_blocks():
            np.add.at(resampled, base.nest2ring(pixels // child_count), coverage / child_count)
        return resampled

    def resample_to_patch(self, pixel_size: float, max_pixel_count: int) -> np.ndarray:
        """Return the observed fraction (y, x) on the smallest flat patch that contains the mask.

        Args:
            pixel_size: The side of a pixel in radians.
            max_pixel_count: A larger patch is an error.
        """
        bounds = BoundingBox()
        for pixels, _ in self._iter_blocks():
            bounds.add_points(*_compute_pixel_centres(self.nside, "NEST", pixels))
        plane, corners = TangentPlane.from_bounds(bounds), []
        for pixels, _ in self._iter_blocks():
            x, y, _ = plane.project_points(*_compute_pixel_centres(self.nside, "NEST", pixels))
            corners += [(x.min(), y.min()), (x.max(), y.max())]
        low, high = np.min(corners, axis=0) - 1 / self.nside, np.max(corners, axis=0) + 1 / self.nside
        column_count, row_count = np.ceil((high - low) / pixel_size).astype(int)
        if row_count * column_count > max_pixel_count:
            raise SimulatorError(
                f"{self.path} needs {row_count} × {column_count} pixels, and the limit is {max_pixel_count:,}; "
                "increase survey.pixel_arcmin, or set survey.nside"
            )
        x, y = low[0] + pixel_size * np.arange(column_count), low[1] + pixel_size * np.arange(row_count)[:, None]
        offsets = pixel_size * (np.arange(_SUBSAMPLE_COUNT) + 0.5) / _SUBSAMPLE_COUNT
        samples = (
            self.get_coverage(*map(np.ravel, plane.unproject_points(x + dx, y + dy)))
            for dx in offsets
            for dy in offsets
        )
        return np.reshape(sum(samples), (row_count, column_count)) / _SUBSAMPLE_COUNT**2

    def require_overlap(self, masked_fraction: float) -> None:
        """Raise if `masked_fraction`, the fraction of the galaxies that the mask excludes, is too large."""
        if masked_fraction > MAX_MASKED_FRACTION:
            raise SimulatorError(
                f"survey.mask: {self.path} excludes {masked_fraction:.0%} of the galaxies; expected at most "
                f"{MAX_MASKED_FRACTION:.0%}: check its ORDERING, its frame, and that it is 1 where observed"
            )

    def _iter_blocks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield unmasked NESTED pixels and their fractions, in blocks: a fine mask's would not fit in memory."""
        for pixels in self._sparse_map.iter_valid_pixels_by_covpix():
            coverage = self._sparse_map.get_values_pix(pixels).astype(float)
            if (invalid := coverage[(coverage < -_RANGE_TOLERANCE) | (coverage > 1 + _RANGE_TOLERANCE)]).size:
                raise SimulatorError(
                    f"{self.path} holds the value {invalid[0]:g}; expected each pixel's observed fraction, from 0 to 1"
                )
            if (is_observed := coverage > self._threshold).any():
                yield pixels[is_observed], coverage[is_observed]


def read_mask(location: Path, threshold: float = 0.0) -> Mask:
    """Read a mask.

    Args:
        location: `FILE`, `FILE[COLUMN]` for a table with several maps, or `FILE[NESTED]` for an array.
        threshold: Pixels at or below this fraction are masked.
    """
    path, selectors = split_selectors(location)
    match detect_format(path):
        case "text":
            maps = _rasterise_polygon(path, _read_polygon(path))
        case "NumPy":
            array = read_array(path)
            if array.ndim != 1 or not infer_nside(array.shape):
                raise SimulatorError(f"{path} has shape {array.shape}; expected one full-sky HEALPix map")
            maps = wrap_healpix_array(path, array, selectors)
        case "FITS" if not is_healsparse_file(path):
            maps = read_healpix_table(path, selectors or _find_coverage_column(path))
        case _:
            return Mask(path, read_healsparse(path, selectors), threshold)
    return Mask(path, _to_sparse_map(path, maps), threshold)


def _find_coverage_column(path: Path) -> list[str]:
    """Return the column whose name identifies it as the mask, if there is exactly one."""
    with open_fits(path) as hdus:
        names = hdus[1].columns.names if len(hdus) > 1 and not hdus[1].is_image else []
    matches = [name for name in names if name.lower().startswith(("frac", "mask"))]
    return matches if len(matches) == 1 else []


def _to_sparse_map(path: Path, maps: HealpixMaps) -> Any:
    import healsparse

    if len(maps.values) > 1:
        raise SimulatorError(f'{path} holds {len(maps.values)} maps; name the mask\'s column, as "{path.name}[NAME]"')
    if maps.nside.bit_count() != 1:
        raise SimulatorError(f"{path} has NSIDE = {maps.nside}; resample it to a power of two")
    nonzero = np.flatnonzero(np.abs(maps.values[0]) > 0)
    pixels = nonzero if maps.pixels is None else maps.pixels[nonzero]
    if not maps.is_nested:
        pixels = ducc0.healpix.Healpix_Base(maps.nside, "RING").ring2nest(pixels)
    sparse_map = healsparse.HealSparseMap.make_empty(max(maps.nside // 256, 1), maps.nside, np.float32)
    sparse_map.update_values_pix(pixels, maps.values[0, nonzero].astype(np.float32))
    return sparse_map


def _read_polygon(path: Path) -> np.ndarray:
    """Return the vertices, (vertex, 2), as RA and DEC in degrees."""
    names, vertices = read_table(path)
    if vertices.shape[1] != 2 or len(vertices) < 3:
        columns = f" ({format_names(names)})" if names else ""
        raise SimulatorError(
            f"{path} has shape {vertices.shape}{columns}; expected a polygon of three or more rows of RA and DEC"
        )
    table = list_tables(path)[""]
    require_equatorial_frame(path, table.header)
    if names:
        if any(re.match(r"(?i)([lb]|[ge]_?l(on|at)|lambda|beta)(\b|_)", name) for name in names):
            raise SimulatorError(f"{path} has the columns {format_names(names)}; rotate them to RA and DEC")
        vertices = vertices * [parse_angle_unit(table.units.get(name, "")) or 1.0 for name in names]
        if names[0].lower().startswith(("de", "lat")) and names[1].lower().startswith(("r", "alpha", "lon")):
            vertices = vertices[:, ::-1]
    if (invalid := np.flatnonzero(~(np.isfinite(vertices[:, 0]) & (abs(vertices[:, 1]) <= 90)))).size:
        raise SimulatorError(
            f"{path}: vertex {invalid[0] + 1} is {vertices[invalid[0]].tolist()}; expected RA and DEC in degrees"
        )
    return vertices


def _rasterise_polygon(path: Path, vertices: np.ndarray) -> HealpixMaps:
    """Return the interior of the polygon of `vertices`, (vertex, 2) in degrees, whose edges are great circles."""
    from matplotlib.path import Path as Polygon

    bounds = BoundingBox()
    bounds.add_points(*vertices.T)
    basis, vertex_vectors = TangentPlane.from_centre(bounds.centre).basis, to_unit_vectors(*vertices.T)
    radius = max(float(np.arccos(np.clip((basis[2] @ vertex_vectors).min(), -1, 1))), 1e-4)
    if radius > np.radians(85):
        raise SimulatorError(
            f"{path} is a polygon of radius {np.degrees(radius):.0f}°, and beyond 85° its interior is ambiguous; "
            "give a HEALPix mask"
        )
    nside = 2 ** min(int(math.log2(_MAX_POLYGON_PIXELS / (6 * (1 - math.cos(radius)))) / 2), 15)
    base = ducc0.healpix.Healpix_Base(nside, "RING")
    pixels = np.concatenate([np.arange(*span) for span in base.query_disc(ducc0.healpix.vec2ang(basis[2]), radius)])
    # Great circles are straight in the gnomonic projection.
    outline, points = basis @ vertex_vectors, basis @ base.pix2vec(pixels).T
    is_inside = Polygon((outline[:2] / outline[2]).T).contains_points((points[:2] / points[2]).T)
    return HealpixMaps(nside, False, pixels, is_inside[None].astype(np.float32))


def _compute_pixel_centres(nside: int, ordering: str, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return to_ra_dec(ducc0.healpix.Healpix_Base(nside, ordering).pix2vec(pixels).T)
