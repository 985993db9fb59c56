"""The cumulative distribution of the pixels of the smoothed Kaiser–Squires E map.

A smoothed map keeps the coupling of small scales to large ones, which a wavelet's band separates. Unlike a third
moment, the statistic grows only linearly with a peak's height, so its noise is close to Gaussian.
"""

import numpy as np

from lensloop.simulators.summaries.multiscale.histograms import HistogramSettings, MapHistogram


class CdfSettings(HistogramSettings):
    """`[summaries.cdf]`. Each scale includes the coarser ones, so a third adds little information."""

    max_default_scale_count = 2


class CumulativeDistribution(MapHistogram):
    """∫ N(κ > t) dt over each interval of the height t, where N counts the footprint's pixels.

    The integral makes it continuous in each pixel's value, so it has none of a histogram's counting noise.
    """

    name = "cdf"
    default_thresholds = (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0)
    is_first_interval_open = False

    def make_filters(self) -> np.ndarray:
        """Return each scale's filter, (scale, *modes), which keeps every multipole below its cutoff."""
        return self.scales.make_step_filters()

    def compute_histogram(self, values: np.ndarray, mask: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Return the sum inside `mask` of the part of `values` that lies between each pair of `edges`."""
        from lensloop.simulators.summaries.multiscale import kernels

        return kernels.sum_excess_by_height(values, mask, edges)
