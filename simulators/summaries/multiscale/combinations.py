"""Weighted sums of redshift bins, through which a statistic of one map measures correlations across bins."""

from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeInt

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import (
    compute_fiducial_spectrum,
    compute_pixel_weights,
    get_mode_table,
    sum_pixels,
)
from lensloop.simulators.summaries.multiscale.scales import ScaleSettings
from lensloop.simulators.survey import Survey

type BinIndices = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)]


class CombinationSettings(ScaleSettings):
    """The keys of a statistic that is measured on each of several maps."""

    combinations: Annotated[tuple[BinIndices, ...], Field(min_length=1, max_length=256)] | None = None
    """The bins that are summed in each map; by default each bin alone, and all together."""


class BinCombinations:
    """The maps that one statistic is measured on. A bin's weight is its fiducial signal amplitude over its noise power.

    Args:
        survey: Provides the footprints, the noise and the redshifts.
        settings: The statistic's table.
        name: The statistic's name, for error messages.

    Attributes:
        labels: One for each combination, such as "2" or "0+1+2".
        weights: (combination, bin). Each row sums to 1.
        footprints: True where any of a combination's bins has galaxies, (combination, y, x).
    """

    def __init__(self, survey: Survey, settings: CombinationSettings, name: str) -> None:
        self._survey, all_bins = survey, tuple(range(survey.bins))
        combinations = settings.combinations or dict.fromkeys([*((index,) for index in all_bins), all_bins])
        self._members = [sorted(indices) for indices in combinations]
        for position, indices in enumerate(self._members):
            if indices[-1] >= survey.bins or len(set(indices)) < len(indices) or indices in self._members[:position]:
                raise SimulatorError(
                    f"summaries.{name}.combinations contains {indices}; expected distinct lists of distinct bins "
                    f"from 0 to {survey.bins - 1}"
                )
        self.labels = ["+".join(map(str, indices)) for indices in self._members]
        self.footprints = np.array([survey.footprint[indices].any(axis=0) for indices in self._members])
        weighted_noise = compute_pixel_weights(survey, "inverse_variance") * survey.noise
        self._noise_variance = sum_pixels(weighted_noise**2) / sum_pixels(survey.footprint)
        amplitudes = np.sqrt(compute_fiducial_spectrum(survey, np.array(1000.0)))
        weights = (
            np.array([np.isin(all_bins, indices) for indices in self._members]) * amplitudes / self._noise_variance
        )
        self.weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)

    def combine_maps(self, maps: np.ndarray) -> list[np.ndarray]:
        """Return the map (pixel,) of each combination of `maps` (bin, pixel). That of a single bin is a view."""
        return [
            maps[indices[0]] if len(indices) == 1 else weights @ maps
            for indices, weights in zip(self._members, self.weights, strict=True)
        ]

    def compute_expected_rms(self, filters: np.ndarray) -> np.ndarray:
        """Return the rms of the filtered maps, (filter, combination), from the noise and a fixed approximate signal.

        Args:
            filters: (filter, *modes).
        """
        survey, (ell, multiplicity) = self._survey, get_mode_table(self._survey)
        response = (filters**2 * multiplicity).reshape(len(filters), -1) / np.prod(survey.shape)
        signal_rms = np.sqrt(response @ compute_fiducial_spectrum(survey, ell.ravel()).T) / survey.pixel
        noise_variance = np.outer(response.sum(axis=1), self.weights**2 @ self._noise_variance)
        return np.sqrt(noise_variance + (signal_rms @ self.weights.T) ** 2)
