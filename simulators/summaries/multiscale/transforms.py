"""Transforms between band-limited modes and maps, with one interface for a patch and the sphere.

A map has one axis of pixels: the rows of a patch, or the HEALPix rings around the footprint.
"""

import math
from typing import Protocol

import ducc0
import numpy as np

from lensloop.simulators.numerics import fourier, sphere, threads
from lensloop.simulators.survey import Survey


class MapTransforms(Protocol):
    """The transforms of one survey. `cutoff` is a multipole above which the modes are 0, or are not needed.

    Attributes:
        pixel_range: The part of a flattened survey map that a map here holds.
    """

    pixel_range: slice

    def synthesise_scalar(self, modes: np.ndarray, cutoff: float) -> np.ndarray:
        """Return the maps (map, pixel) of `modes` (map, *modes)."""

    def synthesise_spin(self, modes: np.ndarray, spin: int, cutoff: float) -> np.ndarray:
        """Return the two components (2, pixel) of the field of positive `spin` whose E modes are `modes` (*modes)."""

    def analyse_scalar(self, values: np.ndarray, cutoff: float) -> np.ndarray:
        """Return the modes (*modes) of the map `values` (pixel,)."""


def make_transforms(survey: Survey) -> MapTransforms:
    """Return the transforms for the geometry of `survey`."""
    return _SphereTransforms(survey) if survey.nside else _FlatTransforms(survey.shape)


def crop_masks(transforms: MapTransforms, masks: np.ndarray) -> np.ndarray:
    """Return boolean `masks` (mask, y, x) on the pixels of `transforms`, as (mask, pixel) of uint8."""
    return masks.reshape(len(masks), -1)[:, transforms.pixel_range].astype(np.uint8, order="C")


class _FlatTransforms:
    pixel_range = slice(None)

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._phases: dict[int, np.ndarray] = {}

    def synthesise_scalar(self, modes: np.ndarray, cutoff: float) -> np.ndarray:
        return fourier.compute_irfft2(modes, self._shape[1]).reshape(len(modes), -1)

    def synthesise_spin(self, modes: np.ndarray, spin: int, cutoff: float) -> np.ndarray:
        if spin not in self._phases:
            angle = spin * np.arctan2(*fourier.get_multipoles(self._shape, 1.0))
            # The factor i^spin makes both components real.
            self._phases[spin] = (1j**spin * np.array([np.cos(angle), np.sin(angle)])).astype(np.complex64)
        return self.synthesise_scalar(self._phases[spin] * modes, cutoff)

    def analyse_scalar(self, values: np.ndarray, cutoff: float) -> np.ndarray:
        return fourier.compute_rfft2(values.reshape(self._shape))


class _SphereTransforms:
    """Each transform stops at its cutoff, so the coarser scales together cost about as much as the finest."""

    def __init__(self, survey: Survey) -> None:
        rings = sphere.Rings.from_footprint(survey.footprint.any(axis=0))
        starts = rings.geometry["ringstart"]
        self.pixel_range = slice(int(starts[0]), int(starts[-1] + rings.geometry["nphi"][-1]))
        self._geometry = rings.geometry | {"ringstart": starts - starts[0]}
        self._pixel_areas = np.full(len(starts), survey.pixel**2)
        self._mode_count = len(sphere.get_alm_multipoles(rings.lmax))
        order = np.arange(rings.lmax + 1, dtype=np.uint64)
        self._order_offsets = order * (2 * rings.lmax + 1 - order) // 2

    def synthesise_scalar(self, modes: np.ndarray, cutoff: float) -> np.ndarray:
        maps = np.empty((len(modes), self.pixel_range.stop - self.pixel_range.start), np.float32)
        for alm, out in zip(modes, maps, strict=True):
            ducc0.sht.synthesis(alm=alm[None], map=out[None], spin=0, **self._make_options(cutoff))
        return maps

    def synthesise_spin(self, modes: np.ndarray, spin: int, cutoff: float) -> np.ndarray:
        return ducc0.sht.synthesis(
            alm=modes[None], spin=spin, mode="GRAD_ONLY", **self._make_options(max(cutoff, spin))
        )

    def analyse_scalar(self, values: np.ndarray, cutoff: float) -> np.ndarray:
        alm = np.zeros((1, self._mode_count), np.complex64)
        options = self._make_options(cutoff)
        return ducc0.sht.adjoint_synthesis(map=values[None], alm=alm, spin=0, ringfactor=self._pixel_areas, **options)[
            0
        ]

    def _make_options(self, cutoff: float) -> dict[str, object]:
        lmax = math.floor(cutoff)
        return {
            **self._geometry,
            "lmax": lmax,
            "mstart": self._order_offsets[: lmax + 1],
            "nthreads": threads.get_thread_count(),
        }
