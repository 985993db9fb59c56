"""Histograms of the heights of local maxima in the smoothed Kaiser–Squires E map."""

import ducc0
import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import (
    Modes,
    compute_fiducial_spectrum,
    compute_pixel_weights,
    get_mode_table,
    smoothing_kernel,
    sum_pixels,
)
from lensloop.simulators.numerics import sphere
from lensloop.simulators.settings import PeakSettings
from lensloop.simulators.survey import ARCMIN, Survey

MIN_SMOOTHING_PIXELS = 2.0
"""Lower bound on the default smoothing, so that peaks depend on the kernel and not on the pixel grid."""
MIN_SMOOTHING_ARCMIN = 5.0
"""Lower bound on the default smoothing. On smaller scales peaks are single haloes, which no model resolves."""
KERNEL_CUTOFF = 2.0
"""The ℓσ at which the kernel transmits 2% of the power."""
DEFAULT_HEIGHT_EDGES = np.r_[np.arange(0, 3.1, 0.5), np.inf]
"""In units of the smoothed map's expected rms."""


class PeakCounts:
    """Peak counts by height. A peak is a footprint pixel, not on a patch's border, above all its neighbours.

    Args:
        survey: Provides the geometry and the noise level.
        settings: The table `[summaries.peaks]`.
    """

    def __init__(self, survey: Survey, settings: PeakSettings) -> None:
        self.weighting = settings.weighting
        self.smoothing_arcmin = settings.smoothing_arcmin or max(
            MIN_SMOOTHING_PIXELS * survey.pixel_arcmin, MIN_SMOOTHING_ARCMIN
        )
        side = survey.footprint.any(axis=0).sum() ** 0.5 if survey.nside else min(survey.shape)
        if self.smoothing_arcmin > (max_smoothing := side * survey.pixel_arcmin / 4):
            raise SimulatorError(
                f"summaries.peaks: smoothing_arcmin = {self.smoothing_arcmin:g} leaves no peaks on this survey; "
                f"expected a value well below {max_smoothing:g}, a quarter of the survey's side"
            )
        cutoff_ell = KERNEL_CUTOFF / (self.smoothing_arcmin * ARCMIN)
        if survey.nside and cutoff_ell > sphere.RESOLVED_ELL_PER_NSIDE * survey.nside:
            raise SimulatorError(
                f"summaries.peaks: smoothing_arcmin = {self.smoothing_arcmin:g} is not resolved at nside "
                f"{survey.nside}; expected a value above "
                f"{KERNEL_CUTOFF / (sphere.RESOLVED_ELL_PER_NSIDE * survey.nside * ARCMIN):.1f}. "
                "Raise it, or raise nside"
            )
        self.ell_max = np.full(survey.bins, min(cutoff_ell, np.sqrt(2) * np.pi / survey.pixel))
        self._kernel = smoothing_kernel(survey, self.smoothing_arcmin)
        self._sphere_finder = SpherePeakFinder(survey.footprint.any(axis=0)) if survey.nside else None
        self._search_mask = survey.footprint
        if not survey.nside:
            self._search_mask[:, [0, -1]] = self._search_mask[:, :, [0, -1]] = False
        if settings.edges:
            self.edges = np.tile(settings.edges, (survey.bins, 1))
        else:
            self.edges = np.outer(self._compute_expected_rms(survey), DEFAULT_HEIGHT_EDGES)
        self.names = tuple(f"peaks/{i}/{k}" for i in range(survey.bins) for k in range(self.edges.shape[1] - 1))

    def __call__(self, modes: Modes) -> np.ndarray:
        """Return the counts in the E map of `modes`, (feature,), ordered by redshift bin and then by height."""
        maps, find_heights = modes.to_maps(modes.e * self._kernel), self._sphere_finder or find_peak_heights
        counts = [
            np.diff(np.searchsorted(np.sort(find_heights(values, search_mask)), edges))
            for values, search_mask, edges in zip(maps, self._search_mask, self.edges, strict=True)
        ]
        return np.concatenate(counts)

    def _compute_expected_rms(self, survey: Survey) -> np.ndarray:
        """Return the rms of each bin's smoothed map, (bin,): noise plus an approximate signal.

        The signal is a fixed power law, so the height bins do not depend on parameters, data or pyccl's version.
        """
        ell, multiplicity = get_mode_table(survey)
        response = self._kernel.astype(float) ** 2 * multiplicity / np.prod(survey.shape)
        weighted = compute_pixel_weights(survey, self.weighting) * survey.noise
        noise = sum_pixels(weighted**2) / sum_pixels(survey.footprint) * response.sum()
        signal = sum_pixels(response * compute_fiducial_spectrum(survey, ell)) / survey.pixel**2
        return np.sqrt(noise + signal)


def list_healpix_neighbours(footprint: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the RING indices of a boolean `footprint` (pixel,), (index,), and of their neighbours, (8, index)."""
    pixels = np.flatnonzero(footprint).astype(np.int32)
    base = ducc0.healpix.Healpix_Base(sphere.get_nside(len(footprint)), "RING")
    neighbours = np.empty((8, len(pixels)), np.int32)
    for start in range(0, len(pixels), sphere.PIXEL_CHUNK_SIZE):
        chunk = slice(start, start + sphere.PIXEL_CHUNK_SIZE)
        neighbours[:, chunk] = base.neighbors(pixels[chunk]).T
    # A few pixels have seven neighbours, and -1 for the eighth.
    np.copyto(neighbours, neighbours.max(axis=0), where=neighbours < 0)
    return pixels, neighbours


class SpherePeakFinder:
    """A peak finder for HEALPix maps, restricted to a boolean `footprint` (pixel,)."""

    def __init__(self, footprint: np.ndarray) -> None:
        self._pixels, self._neighbours = list_healpix_neighbours(footprint)

    def __call__(self, values: np.ndarray, search_mask: np.ndarray) -> np.ndarray:
        """Return the peak heights of the map `values` (pixel,) where the boolean `search_mask` (pixel,) is true."""
        heights = values.take(self._pixels)
        candidates = np.flatnonzero(
            (heights > values.take(self._neighbours[0])) & (heights > values.take(self._neighbours[4]))
        )
        for direction in (2, 6, 1, 5, 3, 7):
            candidates = candidates[heights[candidates] > values.take(self._neighbours[direction].take(candidates))]
        return heights[candidates[search_mask[self._pixels[candidates]]]]


def find_peak_heights(values: np.ndarray, search_mask: np.ndarray) -> np.ndarray:
    """Return the heights of the local maxima of a flat map.

    Args:
        values: The map, (y, x).
        search_mask: Pixels that may be peaks, (y, x). It must be false on the border.
    """
    column_count, flat = values.shape[1], values.ravel()
    interior = flat[column_count:-column_count]
    is_candidate = search_mask.ravel()[column_count:-column_count].copy()
    for offset in (-1, 1, -column_count, column_count):
        is_candidate &= interior > flat[column_count + offset : flat.size - column_count + offset]
    # Few candidates remain, so diagonal neighbours are read only for those.
    candidates = np.flatnonzero(is_candidate) + column_count
    diagonals = np.array([-column_count - 1, -column_count + 1, column_count - 1, column_count + 1])
    return flat[candidates[flat[candidates] > flat[candidates + diagonals[:, None]].max(axis=0)]]
