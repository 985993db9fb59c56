"""Maps of galaxy counts and of observed shear."""

import itertools
import math
from pathlib import Path
from typing import Any

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.io.arrays import read_array
from lensloop.simulators.io.containers import detect_format, format_names, open_fits, prefix_errors, split_selectors
from lensloop.simulators.io.headers import get_pixel_arcmin, parse_map_unit, replace_nulls, require_equatorial_frame
from lensloop.simulators.io.healpix import infer_nside, is_healpix_file, read_healpix, wrap_healpix_array
from lensloop.simulators.settings import MAX_NSIDE, MIN_NSIDE, MIN_SIDE, SPHERE_DEG2, ShearSettings
from lensloop.simulators.survey.geometry import Survey

MAX_SHEAR = 10.0
"""Above any ellipticity estimate, and below the usual null values, such as -99."""
ROUND_OFF = 1e-6
"""Relative to a map's maximum, smaller values are the round-off of a zero in float32 arithmetic."""
_PIXEL_SIZE_TOLERANCE = 0.02


def read_counts(location: Path, pixel_arcmin: float | None) -> np.ndarray:
    """Return galaxies per pixel, (bin, y, x) or (bin, pixel), with 0 where masked.

    Args:
        location: `FILE`, `FILE[COLUMN, ...]` or `FILE[NESTED]`.
        pixel_arcmin: The configured pixel size of a flat patch.
    """
    counts = _read_maps(location, pixel_arcmin, null_value=0.0)
    if not np.isfinite(counts).all() or counts.min() < -ROUND_OFF * counts.max():
        raise SimulatorError(
            f"{location} has NaN, infinite or negative values; expected galaxies per pixel, 0 where masked"
        )
    for bin_counts in counts:
        bin_counts[bin_counts < ROUND_OFF * bin_counts.max()] = 0
        if not bin_counts.any():
            raise SimulatorError(f"{location} has a map with no galaxies; expected galaxies per pixel, 0 where masked")
    return counts


def read_shear(settings: ShearSettings, survey: Survey, directory: str | Path) -> np.ndarray:
    """Return observed shear as (bin, component, y, x), with the sign flips applied and 0 outside the footprint.

    Args:
        settings: The files and the sign flips.
        survey: The grid and the footprint.
        directory: The base of relative paths.
    """
    with prefix_errors("observation.shear"):
        if not settings.shear:
            raise SimulatorError('no maps are named; write shear = ["g1.fits", "g2.fits"]')
        maps = [_read_component([Path(directory, pair[index]) for pair in settings.shear], survey) for index in (0, 1)]
        for (first_path, first), (second_path, second) in itertools.combinations(maps[0] + maps[1], 2):
            # Bins have different footprints, so only the pixels that both maps cover are compared.
            is_shared = (first != 0) & (second != 0)
            if np.array_equal(first, second) or (is_shared.any() and (first == second)[is_shared].all()):
                raise SimulatorError(
                    f"{first_path} and {second_path} hold the same values; expected a distinct map for each component "
                    "of each bin: list γ1's file, then γ2's"
                )
    shear = np.stack([[values for _, values in component] for component in maps], axis=1)
    for index, flip in enumerate((settings.flip_e1, settings.flip_e2)):
        if flip:
            shear[:, index] *= -1
    return shear


def check_shear(label: str, values: np.ndarray, footprint: np.ndarray, survey: Survey) -> None:
    """Raise if shear has NaN or null values inside the footprint.

    Args:
        label: The name of the shear in the error message.
        values: Shear, (..., y, x) or (..., pixel).
        footprint: True where `values` must be valid; broadcasts against it.
        survey: The grid.
    """
    if (invalid := np.argwhere(footprint & ~(np.abs(values) <= MAX_SHEAR))).size:
        value, index = values[tuple(invalid[0])], invalid[0]
        position = f"pixel {index[-1]} (RING)" if survey.nside else f"row {index[-2]}, column {index[-1]}"
        raise SimulatorError(
            f"{label} has {len(invalid)} value(s) inside the footprint that are not within ±{MAX_SHEAR:g}, the first "
            f"{'NaN' if np.isnan(value) else f'{value:g}'} at {position}; "
            "correct them, or set survey.counts to 0 there"
        )


def _read_maps(location: Path, pixel_arcmin: float | None, null_value: float = np.nan) -> np.ndarray:
    """Return (bin, y, x), or (bin, pixel) in RING order, as pure numbers with `null_value` for declared nulls."""
    path, selectors = split_selectors(location)
    if is_healpix_file(path):
        maps = read_healpix(path, selectors)
        return np.where(np.isnan(maps), null_value, maps)
    array, header = read_array(path), _read_image_header(path)
    require_equatorial_frame(path, header)
    null_values = [header.get(key) for key in ("BAD_DATA", "BLANK")]
    # Astropy has applied the BLANK of an integer image, which refers to values before scaling.
    array = replace_nulls(array, null_values[: 1 if header.get("BITPIX", 0) > 0 else 2])
    if infer_nside(array.shape):
        orderings = selectors or ([str(header["ORDERING"])] if "ORDERING" in header else [])
        maps, pixel_area_deg2 = wrap_healpix_array(path, array, orderings).to_ring(), SPHERE_DEG2 / array.shape[-1]
    else:
        if selectors or array.ndim not in (2, 3) or not array.size or min(array.shape[-2:]) < MIN_SIDE:
            raise SimulatorError(
                f"{location} has shape {array.shape}; expected a flat patch, (y, x) or (bin, y, x), of at least "
                f"{MIN_SIDE} pixels a side and with no selector, or a HEALPix map, (pixel,) or (bin, pixel), of nside "
                f"{MIN_NSIDE} to {MAX_NSIDE}"
            )
        declared_arcmin = get_pixel_arcmin(header)
        if (
            pixel_arcmin
            and declared_arcmin
            and not math.isclose(declared_arcmin, pixel_arcmin, rel_tol=_PIXEL_SIZE_TOLERANCE)
        ):
            raise SimulatorError(
                f"{path} declares pixels of {declared_arcmin:.4g} arcmin, but survey.pixel_arcmin is "
                f"{pixel_arcmin:g}; correct the key or the header"
            )
        maps, pixel_area_deg2 = array.reshape(-1, *array.shape[-2:]), ((pixel_arcmin or 1) / 60) ** 2
    if maps.ndim == 2 or null_values != [None, None]:
        maps[np.isnan(maps)] = null_value
    maps *= parse_map_unit(str(header.get("BUNIT", "")), pixel_area_deg2)
    return maps


def _read_image_header(path: Path) -> dict[str, Any]:
    """Return the keywords of a FITS file's primary header and its image; none for a .npy file."""
    if detect_format(path) != "FITS":
        return {}
    with open_fits(path) as hdus:
        return {**hdus[0].header, **next(hdu.header for hdu in hdus if hdu.is_image and hdu.shape)}


def _read_component(paths: list[Path], survey: Survey) -> list[tuple[Path, np.ndarray]]:
    """Return one shear component of each bin, as its file and its map with 0 outside the footprint."""
    maps = [(path, values) for path in paths for values in _read_maps(path, survey.pixel_arcmin)]
    for path, values in maps:
        if values.shape != survey.shape:
            raise SimulatorError(f"{path} has shape {values.shape}, but the survey has {survey.shape}; use one grid")
    if len(maps) != survey.bins:
        raise SimulatorError(
            f"{len(maps)} map(s) in {format_names(list(map(str, paths)))}, but the survey has {survey.bins} bin(s); "
            "give a pair of files for each bin, or one pair of (bin, y, x) arrays"
        )
    for (path, values), footprint in zip(maps, survey.footprint, strict=True):
        check_shear(str(path), values, footprint, survey)
    return [
        (path, np.where(footprint, values, 0.0))
        for (path, values), footprint in zip(maps, survey.footprint, strict=True)
    ]
