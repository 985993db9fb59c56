"""Second and third moments of the smoothed Kaiser–Squires E maps, within and across redshift bins."""

import itertools

import numpy as np

from lensloop.simulators.kaiser_squires import Modes
from lensloop.simulators.settings import Weighting
from lensloop.simulators.summaries.multiscale.scales import Scales, ScaleSettings
from lensloop.simulators.summaries.multiscale.transforms import crop_masks, make_transforms
from lensloop.simulators.survey import Survey


class MomentSettings(ScaleSettings):
    """`[summaries.moments]`."""

    cross_bins: bool = True
    """Whether to include products of different bins."""


class Moments:
    """The central moments ⟨κi κj⟩ and ⟨κi κj κk⟩ for i ≤ j ≤ k on each scale, over the union of the footprints.

    Args:
        survey: Provides the geometry.
        settings: The table `[summaries.moments]`.
    """

    weighting: Weighting = "inverse_variance"

    def __init__(self, survey: Survey, settings: MomentSettings) -> None:
        self.scales, self.transforms = Scales(survey, settings, "moments"), make_transforms(survey)
        self.ell_max = self.scales.ell_max
        self._filters = self.scales.make_low_pass_filters()
        self._mask = crop_masks(self.transforms, survey.footprint.any(axis=0, keepdims=True))[0]
        self._pixel_count = int(self._mask.sum())
        self._pairs, self._triples = (
            np.array(
                [
                    indices
                    for indices in itertools.combinations_with_replacement(range(survey.bins), order)
                    if settings.cross_bins or indices[0] == indices[-1]
                ]
            )
            for order in (2, 3)
        )
        self.names = tuple(
            f"moments/{'-'.join(map(str, indices))}/scale={scale}"
            for indices in (*self._pairs, *self._triples)
            for scale in range(len(self._filters))
        )

    def __call__(self, modes: Modes) -> np.ndarray:
        """Return the moments of `modes`, (feature,), ordered by the pair or triple of bins and then by scale."""
        from lensloop.simulators.summaries.multiscale import kernels

        sums = []
        for low_pass, cutoff in zip(self._filters, self.scales.cutoffs, strict=True):
            maps = self.transforms.synthesise_scalar(modes.e * low_pass, cutoff)
            for values in maps:
                mean = kernels.compute_masked_mean(values, self._mask, self._pixel_count)
                kernels.subtract_mean(values, self._mask, mean)
            sums.append(np.concatenate(kernels.sum_moments(maps, self._pairs, self._triples)))
        return np.transpose(sums).ravel() / self._pixel_count
