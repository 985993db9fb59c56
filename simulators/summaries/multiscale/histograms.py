"""The base of statistics that divide the filtered map of each scale by height."""

from abc import ABC, abstractmethod

import numpy as np

from lensloop.simulators.kaiser_squires import Modes
from lensloop.simulators.settings import Edges, Weighting
from lensloop.simulators.summaries.multiscale.combinations import BinCombinations, CombinationSettings
from lensloop.simulators.summaries.multiscale.scales import Scales
from lensloop.simulators.summaries.multiscale.transforms import crop_masks, make_transforms
from lensloop.simulators.survey import Survey


class HistogramSettings(CombinationSettings):
    """The keys of a statistic that has intervals of height."""

    thresholds: Edges | None = None
    """Heights between the intervals, in units of each map's expected rms. The last interval is open."""


class MapHistogram(ABC):
    """One value for each scale, combination of bins, and interval of height.

    Args:
        survey: Provides the geometry, the noise and the redshifts.
        settings: The statistic's table.

    Attributes:
        edges: The intervals of height in κ, (scale, combination, interval + 1).
    """

    name: str
    default_thresholds: tuple[float, ...]
    is_first_interval_open = True
    weighting: Weighting = "inverse_variance"

    def __init__(self, survey: Survey, settings: HistogramSettings) -> None:
        self.scales = Scales(survey, settings, self.name)
        self.combinations = BinCombinations(survey, settings, self.name)
        self.transforms = make_transforms(survey)
        self.ell_max = self.scales.ell_max
        filters = self.make_filters()
        # NumPy would convert real filters in every product with the modes.
        self._filters = filters.astype(np.complex64)
        self._masks = crop_masks(self.transforms, self.combinations.footprints)
        heights = np.r_[[-np.inf] * self.is_first_interval_open, settings.thresholds or self.default_thresholds, np.inf]
        self.edges = (self.combinations.compute_expected_rms(filters)[..., None] * heights).astype(np.float32)
        self.names = tuple(
            f"{self.name}/{label}/scale={scale}/{interval}"
            for label in self.combinations.labels
            for scale in range(len(self._filters))
            for interval in range(len(heights) - 1)
        )

    def __call__(self, modes: Modes) -> np.ndarray:
        """Return the statistic of `modes`, (feature,), ordered by combination, then scale, then height."""
        histograms = []
        for response, cutoff, edges in zip(self._filters, self.scales.cutoffs, self.edges, strict=True):
            maps = self.combinations.combine_maps(self.transforms.synthesise_scalar(modes.e * response, cutoff))
            histograms.append(list(map(self.compute_histogram, maps, self._masks, edges, strict=True)))
        return np.swapaxes(histograms, 0, 1).ravel()

    def make_filters(self) -> np.ndarray:
        """Return each scale's filter, (scale, *modes); by default its wavelet."""
        return self.scales.make_wavelet_filters()

    @abstractmethod
    def compute_histogram(self, values: np.ndarray, mask: np.ndarray, edges: np.ndarray) -> np.ndarray:
        """Return the statistic of one map, (interval,).

        Args:
            values: The filtered map, (pixel,).
            mask: 1 inside the map's footprint, (pixel,).
            edges: Heights in κ, (interval + 1,).
        """
