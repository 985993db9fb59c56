"""The coordinate frames, units and null values that file headers declare."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from lensloop.simulators.errors import SimulatorError

_DEGREES_PER_UNIT = {
    r"d|deg(ree)?s?|°": 1.0,
    r"rad(ian)?s?": 180 / math.pi,
    r"arcm(in(ute)?s?)?": 1 / 60,
    r"arcs(ec(ond)?s?)?": 1 / 3600,
    r"mas": 1 / 3.6e6,
    r"h|hrs?|hours?|hourangle": 15.0,
}
_SQUARE_DEGREES_PER_UNIT = {"arcmin": 60.0**-2, "arcsec": 3600.0**-2, "deg": 1.0, r"\bsr|sterad": (180 / math.pi) ** 2}
_FRAME_KEYS = ("COORDSYS", "COORD", "FRAME", "RADESYS", "RADECSYS", "CTYPE1", "CTYPE2", "EQUINOX")
_OTHER_FRAMES = re.compile(r"[GE]|\w*(GALACTIC|ECLIPTIC)\w*|GAL|ECL|FK4.*|[GES]L(ON|AT)(-.*)?|B?1950(\.0*)?")
"""HEALPix writes G and E for Galactic and ecliptic coordinates, and C or Q for equatorial ones."""


def require_equatorial_frame(path: Path, header: Mapping[str, Any]) -> None:
    """Raise if `header` of the file `path` declares Galactic, ecliptic or B1950 coordinates."""
    for key, value in header.items():
        if key.upper() in _FRAME_KEYS and _OTHER_FRAMES.fullmatch(str(value).strip().upper()):
            raise SimulatorError(
                f"{path} has {key} = {value}; expected J2000 equatorial coordinates: rotate it to RA and DEC, "
                "including any shear components"
            )


def parse_angle_unit(unit: str) -> float | None:
    """Return the size of `unit` in degrees, or None if it is not a known angle."""
    unit = unit.strip(" []()").lower()
    return next((size for pattern, size in _DEGREES_PER_UNIT.items() if re.fullmatch(pattern, unit)), None)


def parse_dimensionless_unit(unit: str) -> float:
    """Return the factor that `unit`, such as "%" or "1e-3", stands for; 1 for any other unit."""
    unit = unit.strip(" []()").lower()
    if unit in ("%", "percent", "per cent"):
        return 0.01
    match = re.fullmatch(r"(?:1(?:\.0*)?e|10(?:\*\*|\^|(?=[-+])))\(?([-+]?\d+)", unit)
    return 10.0 ** int(match[1]) if match else 1.0


def parse_map_unit(unit: str, pixel_area_deg2: float) -> float:
    """Return the factor that converts map values in `unit` to pure numbers.

    A surface density becomes a count per pixel of `pixel_area_deg2`, and an area becomes a fraction of that pixel.
    """
    unit = unit.lower()
    for pattern, area_deg2 in _SQUARE_DEGREES_PER_UNIT.items():
        if re.search(pattern, unit) and re.search(r"2|²|sq|sr|sterad", unit):
            is_density = re.search(r"/(?!\s*pix)|\bper\b(?!\s*pix)|[-⁻][12¹²]", unit)
            return pixel_area_deg2 / area_deg2 if is_density else area_deg2 / pixel_area_deg2
    return parse_dimensionless_unit(unit)


def get_pixel_arcmin(header: Mapping[str, Any]) -> float | None:
    """Return the pixel size along y that an image's WCS `header` declares, in arcminutes, or None."""
    is_celestial = str(header.get("CTYPE2", "")).upper().startswith(("DEC", "RA"))
    unit_degrees = parse_angle_unit(str(header.get("CUNIT2") or "deg" * is_celestial))
    if unit_degrees and "CD2_2" in header:
        return 60 * unit_degrees * math.hypot(header.get("CD1_2", 0), header["CD2_2"])
    if unit_degrees and "CDELT2" in header:
        x_step = header.get("CDELT1", 1) * header.get("PC1_2", 0)
        return 60 * unit_degrees * math.hypot(x_step, header["CDELT2"] * header.get("PC2_2", 1))
    return None


def replace_nulls(values: np.ndarray, null_values: Iterable[Any]) -> np.ndarray:
    """Return `values` with NaN wherever they equal one of `null_values`. Non-numeric null values are skipped."""
    for null_value in null_values:
        try:
            number = float(np.asarray(null_value).item())
        except TypeError, ValueError:
            continue
        if values.dtype.kind in "iuf":
            # A header prints a float32 null value with fewer digits than it has.
            tolerance = 1e-6 * (values.dtype.kind == "f")
            values = np.where(np.isclose(values, number, rtol=tolerance, atol=0), np.nan, values)
    return values
