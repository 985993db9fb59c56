"""The interface of a map model, and the arguments that it is created from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol, runtime_checkable

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.fast_stage import DrawRenderer
from lensloop.simulators.models.patch_field import PATCHES_PER_BOX
from lensloop.simulators.models.shells.size import SkySize
from lensloop.simulators.settings import ModelSettings, RenderSettings
from lensloop.simulators.survey import Survey

DEFAULT_PATCH_COUNT = 32
DEFAULT_SKY_PATCH_COUNT = 16
"""For patches cut from a sky: about the octant of Jeffrey, Alsing & Lanusse 2021, at their patch size."""
DEFAULT_FOOTPRINT_COUNT = 4
DEFAULT_MAP_PIXELS = 2**23
"""Limit on patches × bins × pixels for the default patch count: 64 MB of shear."""
MAX_MAP_PIXELS = 2**28


class MapModel(Protocol):
    """A sampler of noiseless maps. `LensingSimulator` applies shear bias, the mask, noise and the summaries.

    A model is also created to validate a config, so its constructor must be fast, and must raise `SimulatorError` for
    a request that it cannot meet.
    """

    @property
    def patch_count(self) -> int:
        """The length of the first axis of `shear`."""

    @property
    def size(self) -> SkySize | None:
        """The dimensions and estimated memory of the simulated sky; None if patches are sampled directly."""

    def sample_maps(self, params: Mapping[str, float], rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return `kappa` and `shear`, as `LensingSimulator.maps` specifies them.

        Args:
            params: Validated parameter values, by name.
            rng: The only source of random numbers.
        """


@runtime_checkable
class FastModel(Protocol):
    """A model whose maps, if its request has `fast_ranges`, give the shear at any values of those parameters."""

    def make_draw_renderer(self, maps: Mapping[str, np.ndarray], params: Mapping[str, float]) -> DrawRenderer:
        """Return the fast stage of one simulation.

        Args:
            maps: The result of its slow stage, which is not modified.
            params: Its parameter values. Those of the fast parameters are ignored.
        """


@dataclass(frozen=True, eq=False)
class MapRequest[Settings: RenderSettings = ModelSettings]:
    """The argument of a model's factory.

    Attributes:
        survey: The geometry and redshift distributions of the maps.
        settings: The `[simulator]` table.
        realisation_count: Number of noisy maps that are made from one call of `sample_maps`.
        ell_max: Highest multipole that the summaries use, (bin,).
        fast_ranges: Minimum and maximum of each fast parameter, except the shear biases, which need no model.
    """

    survey: Survey
    settings: Settings
    realisation_count: int
    ell_max: np.ndarray
    fast_ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)

    @property
    def requires_sky(self) -> bool:
        """Whether directly sampled flat patches are insufficient, whatever the model."""
        return bool(self.survey.nside) or self.settings.source_clustering

    def choose_patch_count(self, default_count: int) -> int:
        """Return `simulator.patches`, or a default that suits the survey.

        Args:
            default_count: The default on a flat survey, before the limits on memory and realisations.

        Raises:
            SimulatorError: If the maps would exceed `MAX_MAP_PIXELS`.
        """
        pixel_count = self.survey.counts.size
        if self.survey.nside:
            # At 70% sky coverage the footprints barely overlap.
            disjoint_count = int(0.7 / self.survey.footprint.any(axis=0).mean())
            default_count = max(min(disjoint_count, DEFAULT_FOOTPRINT_COUNT, 4 * DEFAULT_MAP_PIXELS // pixel_count), 1)
        else:
            box_count = max(DEFAULT_MAP_PIXELS // (PATCHES_PER_BOX * pixel_count), 1)
            default_count = min(default_count, PATCHES_PER_BOX * box_count)
        patch_count = self.settings.patches or min(default_count, self.realisation_count)
        if patch_count > (max_count := max(MAX_MAP_PIXELS // pixel_count, 1)):
            raise SimulatorError(
                f"simulator.patches = {patch_count} needs more than 2 GB of maps on this survey; "
                f"expected at most {max_count}"
            )
        return patch_count
