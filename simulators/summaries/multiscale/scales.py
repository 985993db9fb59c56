"""Isotropic filters at dyadic scales. They are functions of ℓ, so a patch and the sphere share one definition."""

import math
from typing import ClassVar

import numpy as np
from pydantic import Field

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import get_mode_table
from lensloop.simulators.numerics import sphere
from lensloop.simulators.settings import Positive, StrictSettings
from lensloop.simulators.summaries.power import MAX_DEFAULT_ELL
from lensloop.simulators.survey import Survey

DEFAULT_CUTOFF_RATIO, MIN_CUTOFF_RATIO = 8, 2
"""Lower bounds on the last cutoff over the footprint's fundamental multipole. At 8 a wavelet has about 50 modes."""


class ScaleSettings(StrictSettings):
    """The keys that every statistic on several scales has."""

    max_default_scale_count: ClassVar[int] = 4
    ell_max: Positive | None = None
    """The cutoff of the finest scale. No higher multipole is used."""
    scales: int | None = Field(default=None, ge=1, le=10)
    """Number of scales. Each has half the cutoff of the one before."""


def compute_low_pass(ell: np.ndarray, cutoff: float) -> np.ndarray:
    """Return φ(ℓ) = cos²(π/2 log₂(2ℓ / cutoff)), continued as 1 below `cutoff` / 2 and as 0 above `cutoff`.

    Args:
        ell: Multipoles, of any shape.
        cutoff: The multipole at which the filter reaches 0.
    """
    return (1 + np.cos(np.pi * np.log2(np.clip(2 * ell / cutoff, 1, 2)))) / 2


class Scales:
    """The scales of one statistic.

    Args:
        survey: Provides the geometry.
        settings: The statistic's table.
        name: The statistic's name, for error messages.

    Attributes:
        cutoffs: The multipole at which each scale's filters reach 0, finest scale first.
        ell_max: The first cutoff, (bin,).
    """

    def __init__(self, survey: Survey, settings: ScaleSettings, name: str) -> None:
        self._survey = survey
        fundamental = 2 * np.pi / (survey.pixel * math.sqrt(survey.footprint.any(axis=0).sum()))
        resolved_ell = sphere.RESOLVED_ELL_PER_NSIDE * survey.nside if survey.nside else np.pi / survey.pixel
        # The default is that of the band powers.
        ell_max = settings.ell_max or min(
            resolved_ell * (1 if survey.nside else 2 / 3), max(MAX_DEFAULT_ELL, 16 * fundamental)
        )
        if ell_max > resolved_ell:
            raise SimulatorError(
                f"summaries.{name}: ell_max = {ell_max:g} is not resolved by pixels of {survey.pixel_arcmin:.3g} "
                f"arcmin; expected at most {math.floor(resolved_ell)}. Lower it, or use smaller pixels"
            )
        default_count, max_count = (
            math.floor(math.log2(ell_max / (ratio * fundamental))) + 1
            for ratio in (DEFAULT_CUTOFF_RATIO, MIN_CUTOFF_RATIO)
        )
        scale_count = settings.scales or min(max(default_count, 1), settings.max_default_scale_count)
        self.cutoffs = [ell_max / 2**index for index in range(scale_count)]
        if scale_count > max_count:
            raise SimulatorError(
                f"summaries.{name}: with scales = {scale_count} and ell_max = {ell_max:.0f}, the last scale ends at "
                f"ℓ = {self.cutoffs[-1]:.3g}; expected at least {MIN_CUTOFF_RATIO * fundamental:.3g} on this "
                "footprint. Lower scales, or raise ell_max"
            )
        self.ell_max = np.full(survey.bins, ell_max)

    def make_low_pass_filters(self) -> np.ndarray:
        """Return each scale's smoothing filter φ_j, (scale, *modes)."""
        ell = get_mode_table(self._survey)[0]
        return np.array([compute_low_pass(ell, cutoff) for cutoff in self.cutoffs], np.float32)

    def make_step_filters(self) -> np.ndarray:
        """Return filters that are 1 below each scale's cutoff and 0 from there on, (scale, *modes)."""
        ell = get_mode_table(self._survey)[0]
        # The tolerance excludes a mode on the cutoff, as the band powers do.
        return np.array([ell < cutoff * (1 - 1e-9) for cutoff in self.cutoffs], np.float32)

    def make_wavelet_filters(self) -> np.ndarray:
        """Return each scale's wavelet ψ_j = φ_j − φ_(j+1), (scale, *modes). It peaks at half the scale's cutoff."""
        ell = get_mode_table(self._survey)[0]
        return np.array([compute_low_pass(ell, c) - compute_low_pass(ell, c / 2) for c in self.cutoffs], np.float32)
