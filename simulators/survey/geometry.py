"""The survey's pixel grid, on a flat patch or the sphere, with its galaxy counts, shape noise and n(z).

On the sphere, the axes y and x of every map are replaced by one axis of HEALPix pixels in RING order.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from lensloop.simulators.errors import SimulatorError

ARCMIN = np.pi / 10800
MAX_PIXEL_PAIRS = 2**24
"""Limit on pixels × bin pairs of a flat patch, which determines a simulation's memory."""
MAX_SPHERE_VALUES = 2**28
"""Limit on pixels × bins on the sphere: five bins at nside 2048."""


@dataclass(frozen=True, eq=False)
class Survey:
    """The properties of a survey that a simulation needs."""

    counts: np.ndarray
    """Galaxies per pixel, (bin, y, x); 0 where masked."""
    pixel_arcmin: float
    """The side of a pixel. On the sphere, the square root of its area."""
    shape_noise: np.ndarray
    """The rms ellipticity per component and galaxy, (bin,)."""
    z: np.ndarray
    n_of_z: np.ndarray
    """(bin, z), normalised to unit integrals, and linear between the samples."""
    rotation: np.ndarray | None = None
    """Noise moments of a catalogue's randomly rotated galaxies, (bin, 2, y, x): the rms, and (Σ a⁴)^¼."""

    @property
    def bins(self) -> int:
        """The number of redshift bins."""
        return len(self.counts)

    @property
    def nside(self) -> int | None:
        """The HEALPix resolution; None on a flat patch."""
        return math.isqrt(self.counts.shape[1] // 12) if self.counts.ndim == 2 else None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one map."""
        return self.counts.shape[1:]

    @property
    def pixel(self) -> float:
        """The side of a pixel in radians."""
        return self.pixel_arcmin * ARCMIN

    @property
    def footprint(self) -> np.ndarray:
        """True where a pixel has galaxies, (bin, y, x)."""
        return self.counts > 0

    @property
    def noise(self) -> np.ndarray:
        """The noise rms of one shear component in each pixel, (bin, y, x); 0 where masked."""
        if self.rotation is not None:
            return self.rotation[:, 0]
        return (self.shape_noise / np.sqrt(np.where(self.footprint, self.counts, np.inf)).T).T

    def to_arrays(self) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
        """Return each field as its dimension names and its array."""
        axes = ("pixel",) if self.nside else ("y", "x")
        return {
            "counts": (("bin", *axes), self.counts),
            **({} if self.rotation is None else {"rotation": (("bin", "moment", *axes), self.rotation)}),
            "pixel_arcmin": ((), np.asarray(self.pixel_arcmin)),
            "shape_noise": (("bin",), self.shape_noise),
            "z": (("z",), self.z),
            "n_of_z": (("bin", "z"), self.n_of_z),
        }

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Restore a survey from `arrays`, the result of `to_arrays` without the dimension names."""
        fields = {name: np.asarray(arrays[name], dtype=float) for name in ("counts", "shape_noise", "z", "n_of_z")}
        return cls(
            pixel_arcmin=float(np.asarray(arrays["pixel_arcmin"]).item()), rotation=arrays.get("rotation"), **fields
        )


def check_map_size(shape: tuple[int, ...], bin_count: int) -> None:
    """Raise if `bin_count` maps of `shape`, (y, x) or (pixel,), exceed the size limit."""
    if len(shape) == 1 and shape[0] * bin_count > MAX_SPHERE_VALUES:
        raise SimulatorError(
            f"survey: {bin_count} bins at nside {math.isqrt(shape[0] // 12)} are over the limit of "
            f"{MAX_SPHERE_VALUES:,} pixels × bins; use a lower nside or fewer bins"
        )
    if len(shape) == 2 and shape[0] * shape[1] * bin_count * (bin_count + 1) // 2 > MAX_PIXEL_PAIRS:
        raise SimulatorError(
            f"survey: {shape[0]} × {shape[1]} pixels in {bin_count} bin(s) are over the limit "
            f"of {MAX_PIXEL_PAIRS:,} pixels × bin pairs; use larger pixels or fewer bins"
        )


def broadcast_to_bins(key: str, values: tuple[float, ...], bin_count: int) -> np.ndarray:
    """Return `values` of the config key `key`, one in all or one per bin, with shape (`bin_count`,)."""
    if len(values) not in (1, bin_count):
        raise SimulatorError(f"{key} has {len(values)} values for {bin_count} bin(s); give one, or one for each bin")
    return np.resize(np.array(values), bin_count)
