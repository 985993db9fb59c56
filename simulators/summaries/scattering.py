"""The scattering transform (Mallat 2012) of the Kaiser–Squires E map, to second order.

The wavelets are circular harmonics, ψ_j(ℓ) exp(i m φ), as in the solid harmonic scattering of Eickenberg et al. 2018.
Their modulus is a scalar under rotations. It needs no sum over orientations, and on the sphere it is that of a field of
spin m, which has no preferred pole.
"""

from typing import Annotated

import numpy as np
from pydantic import BeforeValidator, Field, field_validator

from lensloop.simulators.kaiser_squires import Modes
from lensloop.simulators.settings import Weighting, wrap_in_list
from lensloop.simulators.summaries.multiscale.combinations import BinCombinations, CombinationSettings
from lensloop.simulators.summaries.multiscale.scales import Scales
from lensloop.simulators.summaries.multiscale.transforms import crop_masks, make_transforms
from lensloop.simulators.survey import Survey

type Harmonic = Annotated[int, Field(ge=0, le=4)]


class ScatteringSettings(CombinationSettings):
    """`[summaries.scattering]`."""

    harmonics: Annotated[tuple[Harmonic, ...], BeforeValidator(wrap_in_list), Field(min_length=1)] = (1,)
    """The angular orders m of the wavelets: 0 responds to clumps, 1 to edges and 2 to filaments."""

    @field_validator("harmonics")
    @classmethod
    def _sort_harmonics(cls, harmonics: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(set(harmonics)))


class ScatteringTransform:
    """S1(j) = ⟨U_j⟩ with U_j = |κ ⋆ ψ_j|, and S2(j, k) = ⟨|U_j ⋆ ψ_k|⟩ for each coarser scale k.

    Means are over the footprint. Outside it U_j is replaced by its mean, so that the mask's edges do not dominate S2.

    Args:
        survey: Provides the geometry, the noise and the redshifts.
        settings: The table `[summaries.scattering]`.
    """

    weighting: Weighting = "inverse_variance"

    def __init__(self, survey: Survey, settings: ScatteringSettings) -> None:
        self.scales, self.transforms = Scales(survey, settings, "scattering"), make_transforms(survey)
        self.combinations = BinCombinations(survey, settings, "scattering")
        self.ell_max = self.scales.ell_max
        self._filters, self._harmonics = self.scales.make_wavelet_filters(), settings.harmonics
        self._masks = crop_masks(self.transforms, self.combinations.footprints)
        self._pixel_counts = self._masks.sum(axis=1).tolist()
        self.names = tuple(
            f"scattering/{label}/m={harmonic}/scale={first}{f'-{second}' * (second > first)}"
            for label in self.combinations.labels
            for harmonic in self._harmonics
            for first in range(len(self._filters))
            for second in range(first, len(self._filters))
        )

    def __call__(self, modes: Modes) -> np.ndarray:
        """Return the coefficients of `modes`, (feature,), ordered by combination, harmonic, and first scale."""
        from lensloop.simulators.summaries.multiscale import kernels

        coefficients, cutoffs = [], self.scales.cutoffs
        combined_modes = self.combinations.combine_maps(modes.e.reshape(len(modes.e), -1))
        for field_modes, mask, pixel_count in zip(combined_modes, self._masks, self._pixel_counts, strict=True):
            for harmonic in self._harmonics:
                for first in range(len(cutoffs)):
                    modulus = kernels.compute_modulus(self._convolve(field_modes, first, harmonic))
                    coefficients.append(kernels.compute_masked_mean(modulus, mask, pixel_count))
                    if first + 1 == len(cutoffs):
                        break
                    kernels.subtract_mean(modulus, mask, coefficients[-1])
                    modulus_modes = self.transforms.analyse_scalar(modulus, cutoffs[first + 1])
                    for second in range(first + 1, len(cutoffs)):
                        modulus = kernels.compute_modulus(self._convolve(modulus_modes, second, harmonic))
                        coefficients.append(kernels.compute_masked_mean(modulus, mask, pixel_count))
        return np.array(coefficients)

    def _convolve(self, modes: np.ndarray, scale: int, harmonic: int) -> np.ndarray:
        """Return the real components of one map's wavelet coefficients, (1 or 2, pixel)."""
        wavelet, cutoff = self._filters[scale], self.scales.cutoffs[scale]
        filtered = modes.reshape(wavelet.shape) * wavelet
        if harmonic:
            return self.transforms.synthesise_spin(filtered, harmonic, cutoff)
        return self.transforms.synthesise_scalar(filtered[None], cutoff)
