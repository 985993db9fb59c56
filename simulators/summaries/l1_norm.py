"""The wavelet ℓ1-norm of the Kaiser–Squires E map (Ajani, Starck & Pettorino 2021)."""

import numpy as np

from lensloop.simulators.summaries.multiscale.histograms import HistogramSettings, MapHistogram


class L1NormSettings(HistogramSettings):
    """`[summaries.l1_norm]`."""


class L1Norm(MapHistogram):
    """The sum of |w| over the footprint's wavelet coefficients w in each interval of height. It includes voids."""

    name = "l1_norm"
    default_thresholds = (-2.0, -1.0, 0.0, 1.0, 2.0, 3.0)

    def compute_histogram(self, values: np.ndarray, mask: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Return the sum of |`values`| inside `mask` between each pair of `edges`."""
        from lensloop.simulators.summaries.multiscale import kernels

        return kernels.sum_magnitudes_by_height(values, mask, edges)
