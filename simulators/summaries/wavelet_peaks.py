"""Counts of the local maxima of the Kaiser–Squires E map's wavelet coefficients, on several scales."""

import numpy as np

from lensloop.simulators.summaries.multiscale.histograms import HistogramSettings, MapHistogram
from lensloop.simulators.summaries.peaks import list_healpix_neighbours
from lensloop.simulators.survey import Survey


class WaveletPeakSettings(HistogramSettings):
    """`[summaries.wavelet_peaks]`."""


class WaveletPeakCounts(MapHistogram):
    """Peak counts by height. A peak is a footprint pixel, not on a patch's border, above all its neighbours.

    Args:
        survey: Provides the geometry, the noise and the redshifts.
        settings: The table `[summaries.wavelet_peaks]`.
    """

    name = "wavelet_peaks"
    default_thresholds = (1.0, 1.5, 2.0, 2.5, 3.0)

    def __init__(self, survey: Survey, settings: WaveletPeakSettings) -> None:
        super().__init__(survey, settings)
        self._column_count = None if survey.nside else survey.shape[1]
        if survey.nside:
            pixels, neighbours = list_healpix_neighbours(survey.footprint.any(axis=0))
            first_pixel = self.transforms.pixel_range.start
            self._pixels, self._neighbours = pixels - first_pixel, neighbours - first_pixel
        else:
            masks = self._masks.reshape(-1, *survey.shape)
            masks[:, [0, -1]] = masks[:, :, [0, -1]] = 0

    def compute_histogram(self, values: np.ndarray, mask: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Return the number of peaks of `values` inside `mask` between each pair of `edges`."""
        from lensloop.simulators.summaries.multiscale import kernels

        if self._column_count:
            is_peak = kernels.mark_flat_peaks(values, mask, self._column_count)
        else:
            is_peak = kernels.mark_sphere_peaks(values, mask, self._pixels, self._neighbours)
        return kernels.count_by_height(values.take(is_peak.nonzero()[0]), edges)
