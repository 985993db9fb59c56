"""HEALPix maps in FITS tables, HealSparse files and plain arrays: RING or NESTED, full or partial sky."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ducc0
import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.containers import (
    detect_format,
    open_fits,
    resolve_name,
    suppress_library_output,
    wrap_read_errors,
)
from lensloop.simulators.io.headers import parse_map_unit, replace_nulls, require_equatorial_frame
from lensloop.simulators.io.healpix_ordering import appears_nested
from lensloop.simulators.settings import MAX_BINS, MAX_NSIDE, MIN_NSIDE, SPHERE_DEG2

_UNSEEN = -1.6375e30
_INDEX_COLUMN_NAMES = ("pixel", "pixels", "pix", "hpix", "ipix", "healpix", "hpx")
_ORDERINGS = ("RING", "NEST", "NESTED")


@dataclass(frozen=True)
class HealpixMaps:
    """Maps in the pixel order of their file."""

    nside: int
    is_nested: bool
    pixels: np.ndarray | None
    """(pixel,) indices; None for the full sky."""
    values: np.ndarray
    """(map, pixel), with NaN for null values."""

    def to_ring(self) -> np.ndarray:
        """Return the full-sky maps, (map, pixel) in RING order, with NaN where the file has no value."""
        if self.pixels is None and not self.is_nested:
            return self.values.astype(float, copy=False)
        pixels = np.arange(12 * self.nside**2) if self.pixels is None else self.pixels
        if self.is_nested:
            pixels = ducc0.healpix.Healpix_Base(self.nside, "NEST").nest2ring(pixels)
        maps = np.full((len(self.values), 12 * self.nside**2), np.nan)
        maps[:, pixels] = self.values
        return maps


def infer_nside(shape: tuple[int, ...]) -> int | None:
    """Return the nside of an array of `shape` (pixel,) or (bin, pixel), or None if it holds no HEALPix maps."""
    if len(shape) != 1 and not (len(shape) == 2 and 1 <= shape[0] <= MAX_BINS):
        return None
    nside = math.isqrt(shape[-1] // 12)
    return nside if 12 * nside**2 == shape[-1] and MIN_NSIDE <= nside <= MAX_NSIDE else None


def wrap_healpix_array(path: Path, array: np.ndarray, orderings: Sequence[str]) -> HealpixMaps:
    """Interpret a plain array as HEALPix maps.

    Args:
        path: The array's file, for error messages.
        array: (pixel,) or (map, pixel), over the full sky.
        orderings: The declared ordering, ["RING"] or ["NESTED"]. If it is empty the maps must not appear NESTED.
    """
    values = _replace_unseen(array.reshape(-1, array.shape[-1]))
    nside = math.isqrt(values.shape[1] // 12)
    remedy = f'declare the ordering, as "{path.name}[NESTED]" or "{path.name}[RING]"'
    if orderings:
        if len(orderings) > 1 or orderings[0].upper() not in _ORDERINGS:
            raise SimulatorError(f"{path} is an array, and has no part called {orderings[-1]}; {remedy}")
        return HealpixMaps(nside, _is_nested(path, {"ORDERING": orderings[0]}, nside), None, values)
    if appears_nested(values[0]):
        raise SimulatorError(f"{path} is fragmented in RING order, the default, and smooth in NESTED order; {remedy}")
    return HealpixMaps(nside, False, None, values)


def is_healpix_file(path: Path) -> bool:
    """Return whether `path` is a FITS file whose first extension is a HEALPix or HealSparse map."""
    if detect_format(path) != "FITS":
        return False
    with open_fits(path) as hdus:
        return len(hdus) > 1 and "NSIDE" in hdus[1].header


def is_healsparse_file(path: Path) -> bool:
    """Return whether the FITS file `path` is a HealSparse map."""
    with open_fits(path) as hdus:
        return len(hdus) > 1 and hdus[1].header.get("PIXTYPE") == "HEALSPARSE"


def read_healpix(path: Path, columns: Sequence[str] = ()) -> np.ndarray:
    """Return `columns` (default: all) of the FITS file `path` as (map, pixel) in RING order, with NaN for nulls."""
    with open_fits(path) as hdus:
        nside = hdus[1].header["NSIDE"]
    if not (isinstance(nside, int) and MIN_NSIDE <= nside <= MAX_NSIDE):
        raise SimulatorError(f"{path} has NSIDE = {nside}; expected {MIN_NSIDE} to {MAX_NSIDE}: resample it")
    if not is_healsparse_file(path):
        return read_healpix_table(path, columns).to_ring()
    sparse_map = read_healsparse(path, columns)
    pixels = sparse_map.valid_pixels
    return HealpixMaps(nside, True, pixels, sparse_map.get_values_pix(pixels)[None]).to_ring()


def read_healsparse(path: Path, columns: Sequence[str]) -> Any:
    """Return `path` as a scalar `HealSparseMap`: of a record map, the first of `columns`, or else its primary."""
    import healsparse

    with wrap_read_errors(path, "a HealSparse map"), suppress_library_output():
        sparse_map = healsparse.HealSparseMap.read(str(path))
    require_equatorial_frame(path, sparse_map.metadata or {})
    if sparse_map.is_wide_mask_map:
        raise SimulatorError(
            f"{path} is a wide bit mask, whose bits may mean observed or masked; save a map that is true where observed"
        )
    if sparse_map.is_rec_array:
        column = resolve_name(path, "column", columns[0], sparse_map.dtype.names) if columns else sparse_map.primary
        return sparse_map.get_single(column, copy=True)
    return sparse_map


def read_healpix_table(path: Path, columns: Sequence[str]) -> HealpixMaps:
    """Read `columns` of the HEALPix FITS table `path`, by default all but the pixel indices, as pure numbers."""
    with open_fits(path) as hdus:
        if len(hdus) < 2 or hdus[1].is_image or "NSIDE" not in hdus[1].header:
            raise SimulatorError(f"{path} is not a HEALPix map; expected a first extension that is a table with NSIDE")
        header, table = {**hdus[0].header, **hdus[1].header}, hdus[1].data
        require_equatorial_frame(path, header)
        nside, names = int(header["NSIDE"]), list(table.names)
        pixel_count = 12 * nside**2
        index_name = next((name for name in names if name.lower() in _INDEX_COLUMN_NAMES), None)
        if header.get("INDXSCHM") == "EXPLICIT" or header.get("OBJECT") == "PARTIAL":
            index_name = index_name or names[0]
        columns = [resolve_name(path, "column", column, names) for column in columns]
        pixels = table[index_name].astype(np.int64).ravel() if index_name else None
        maps = []
        for name in columns or [name for name in names if name != index_name]:
            column, null_value = table.columns[name], header.get(f"TNULL{names.index(name) + 1}")
            if isinstance(null_value, int):  # TNULL refers to the stored value, and Astropy returns the scaled one.
                null_value = null_value * (column.bscale or 1) + (column.bzero or 0)
            values = replace_nulls(table[name].ravel(), [null_value, header.get("BAD_DATA")])
            values = _replace_unseen(values.astype(np.promote_types(values.dtype, np.float32)))
            values *= parse_map_unit(column.unit or "", SPHERE_DEG2 / pixel_count)
            maps.append(values)
        values = np.stack(maps)
    if pixels is None and values.shape[1] != pixel_count:
        raise SimulatorError(
            f"{path} has {values.shape[1]} values; expected {pixel_count} for NSIDE = {nside}, "
            "or a column PIXEL for a partial sky"
        )
    if pixels is not None and not ((pixels >= 0) & (pixels < pixel_count)).all():
        raise SimulatorError(
            f"{path}: column {index_name} has indices outside 0 to {pixel_count - 1}, the range of NSIDE = {nside}; "
            "correct the column or the header"
        )
    if pixels is not None and (np.diff(np.sort(pixels)) == 0).any():
        raise SimulatorError(f"{path}: column {index_name} lists a pixel twice; list each once")
    return HealpixMaps(nside, _is_nested(path, header, nside), pixels, values)


def _replace_unseen(values: np.ndarray) -> np.ndarray:
    values[np.abs(values / _UNSEEN - 1) < 1e-5] = np.nan
    return values


def _is_nested(path: Path, header: dict[str, Any], nside: int) -> bool:
    ordering = str(header.get("ORDERING", "")).strip().upper()
    if ordering not in _ORDERINGS and header.get("NEST") not in (0, 1):
        raise SimulatorError(f"{path} has no ORDERING of RING or NESTED (got {ordering!r}); set it in the header")
    is_nested = ordering.startswith("NEST") if ordering in _ORDERINGS else bool(header["NEST"])
    if is_nested and nside.bit_count() != 1:
        raise SimulatorError(f"{path} is declared NESTED with NSIDE = {nside}; expected a power of two, or RING")
    return is_nested
