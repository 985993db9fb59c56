"""The gnomonic projection of a flat patch, with x towards the east (+RA) and y towards the north."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from lensloop.simulators.errors import SimulatorError

MAX_WIDTH_DEG = 40.0
"""At the edge of a wider gnomonic patch, lengths are distorted by more than 13%."""


def to_unit_vectors(ra: np.ndarray, dec: np.ndarray) -> np.ndarray:
    """Return unit vectors (3, point) for `ra` and `dec`, each (point,) in degrees."""
    ra, dec = np.radians(ra), np.radians(dec)
    cos_dec = np.cos(dec)
    return np.array([cos_dec * np.cos(ra), cos_dec * np.sin(ra), np.sin(dec)])


def to_ra_dec(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return RA and DEC in degrees for `vectors` (3, ...) of any length."""
    x, y, z = vectors
    return np.degrees(np.arctan2(y, x)) % 360, np.degrees(np.arctan2(z, np.hypot(x, y)))


class BoundingBox:
    """The Cartesian bounding box of unit vectors. It is continuous at RA = 0 and independent of their order."""

    def __init__(self) -> None:
        self._low, self._high = np.full(3, np.inf), np.full(3, -np.inf)

    def add_points(self, ra: np.ndarray, dec: np.ndarray) -> None:
        """Extend the box to `ra` and `dec`, each (point,) in degrees."""
        if len(ra):
            vectors = to_unit_vectors(ra, dec)
            self._low, self._high = np.minimum(self._low, vectors.min(1)), np.maximum(self._high, vectors.max(1))

    @property
    def centre(self) -> np.ndarray:
        """(3,), not normalised."""
        return (self._low + self._high) / 2

    @property
    def radius(self) -> float:
        """An upper bound on the angle between the centre and any point, in radians."""
        half_diagonal, distance = np.linalg.norm(self._high - self._low) / 2, np.linalg.norm(self.centre)
        return float(np.arcsin(half_diagonal / distance)) if half_diagonal < distance else np.pi

    @property
    def width_deg(self) -> float:
        """The angle that the longest side subtends."""
        return float(np.degrees(2 * np.arcsin(min((self._high - self._low).max() / 2, 1))))


@dataclass(frozen=True)
class TangentPlane:
    """A gnomonic projection."""

    basis: np.ndarray
    """(3, 3). The rows are the unit vectors east, north and radial at the tangent point."""

    @classmethod
    def from_centre(cls, centre: np.ndarray) -> Self:
        """Return the plane that is tangent in the direction `centre`, (3,)."""
        ra, dec = to_ra_dec(centre)
        return cls(to_unit_vectors(np.array([ra + 90, ra, ra]), np.array([0, dec + 90, dec])).T)

    @classmethod
    def from_bounds(cls, bounds: BoundingBox) -> Self:
        """Return the plane that is tangent at the centre of `bounds`, if they are narrow enough for a flat patch."""
        if bounds.width_deg > MAX_WIDTH_DEG:
            raise SimulatorError(
                f"the survey is {bounds.width_deg:.0f}° wide, and the limit for a flat patch is {MAX_WIDTH_DEG:g}°; "
                "set survey.nside instead of survey.pixel_arcmin"
            )
        return cls.from_centre(bounds.centre)

    def project_points(self, ra: np.ndarray, dec: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Project `ra` and `dec`, each (point,) in degrees.

        Returns:
            x and y in radians, and the phase that rotates e1 + i e2 from each point's local axes to the patch's.
            The patch's x axis is parallel-transported along the great circle from the tangent point.
        """
        ra, dec = np.radians(ra) - np.arctan2(-self.basis[0, 0], self.basis[0, 1]), np.radians(dec)
        sin_0, cos_0 = self.basis[2, 2], self.basis[1, 2]
        sin_ra, cos_ra, sin_dec, cos_dec = np.sin(ra), np.cos(ra), np.sin(dec), np.cos(dec)
        radial = sin_0 * sin_dec + cos_0 * cos_dec * cos_ra
        axis = (cos_0 * cos_dec + (1 + sin_0 * sin_dec) * cos_ra + 1j * (sin_dec + sin_0) * sin_ra) / (1 + radial)
        return cos_dec * sin_ra / radial, (cos_0 * sin_dec - sin_0 * cos_dec * cos_ra) / radial, axis**2

    def unproject_points(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return RA and DEC in degrees for `x` and `y` in radians, which broadcast."""
        return to_ra_dec(np.tensordot(self.basis.T, np.array(np.broadcast_arrays(x, y, 1.0)), 1))
