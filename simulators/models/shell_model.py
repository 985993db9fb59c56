"""The base class of models that simulate a sky of matter shells."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lensloop.simulators.fast_stage import DrawRenderer
from lensloop.simulators.models.protocol import DEFAULT_SKY_PATCH_COUNT, MapRequest
from lensloop.simulators.models.shells.matter import MatterShells
from lensloop.simulators.models.shells.size import Box, check_memory, compute_sky_size
from lensloop.simulators.numerics import sphere
from lensloop.simulators.parameters import SPECTRUM_NAMES
from lensloop.simulators.settings import DEFAULT_SPECTRUM, ModelSettings
from lensloop.simulators.survey import Survey

if TYPE_CHECKING:
    from lensloop.simulators.cosmology.line_of_sight import LineOfSight
    from lensloop.simulators.models.shells.renderer import SkyRenderer


class ShellModel(ABC):
    """A `MapModel` whose subclass provides only the matter. `SkyRenderer` computes the maps from it.

    Args:
        request: The survey, the settings and the resolution that is needed.
        box: The N-body box, if the model has one, for the memory estimate.
    """

    def __init__(self, request: MapRequest, box: Box | None = None) -> None:
        self.survey, self.settings, self.fast_ranges = request.survey, request.settings, request.fast_ranges
        self.patch_count = request.choose_patch_count(DEFAULT_SKY_PATCH_COUNT)
        self.size = compute_sky_size(
            self.survey,
            self.settings,
            self.patch_count,
            request.ell_max,
            box,
            has_basis=bool(self.fast_ranges),
        )

    @abstractmethod
    def sample_shells(self, line_of_sight: LineOfSight, rng: np.random.Generator) -> MatterShells:
        """Return the matter of one simulation.

        Args:
            line_of_sight: Distances, power spectra and source distributions at the simulation's parameters.
            rng: The only source of random numbers.
        """

    def sample_maps(self, params: Mapping[str, float], rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return `kappa` and `shear`, or a basis for fast parameters, at `params`, with random numbers from `rng`."""
        check_memory(self.size)
        if self.fast_ranges:
            matter = self.sample_shells(make_reference_line_of_sight(params, self.survey, self.settings), rng)
            return self.renderer.render_basis(matter, params, self.fast_ranges, self.settings.source_clustering, rng)
        matter = self.sample_shells(make_line_of_sight(params, self.survey, self.settings), rng)
        source_bias = params["b_source"] if self.settings.source_clustering else None
        return self.renderer.render_shells(matter, source_bias, rng)

    def make_draw_renderer(self, maps: Mapping[str, np.ndarray], params: Mapping[str, float]) -> DrawRenderer:
        """Return the fast stage of the simulation that gave `maps` at the parameter values `params`."""
        # Only the shells' geometry is used. Their maps are a generator that is never started.
        line_of_sight = make_reference_line_of_sight(params, self.survey, self.settings)
        return self.renderer.make_draw_renderer(maps, self.sample_shells(line_of_sight, np.random.default_rng(0)))

    @cached_property
    def rings(self) -> sphere.Rings:
        """The grid of the shells' maps: by default the HEALPix pixels of the simulated cap."""
        return sphere.Rings.from_cap(self.size.nside, self.size.radius)

    @cached_property
    def renderer(self) -> SkyRenderer:
        """Created on first use, because its tables and SciPy are not needed to validate a config."""
        from lensloop.simulators.models.shells.renderer import SkyRenderer

        return SkyRenderer(self.survey, self.size)


def make_line_of_sight(
    params: Mapping[str, float], survey: Survey, settings: ModelSettings, covers_shifts: bool = False
) -> LineOfSight:
    """Return the line of sight to the sources of `survey`, with the spectrum of `settings`.

    `params` and `covers_shifts` are as for `LineOfSight`.
    """
    # pyccl takes over a second to import, and is not needed to validate a config or to summarise an observation.
    from lensloop.simulators.cosmology.line_of_sight import LineOfSight

    return LineOfSight(params, survey.z, survey.n_of_z, settings.spectrum or DEFAULT_SPECTRUM, covers_shifts)


def make_reference_line_of_sight(params: Mapping[str, float], survey: Survey, settings: ModelSettings) -> LineOfSight:
    """Return the line of sight of `survey` and `settings` at the cosmology of `params`, with no systematics.

    The shells that are defined on it serve every fast draw.
    """
    return make_line_of_sight({name: params[name] for name in SPECTRUM_NAMES if name in params}, survey, settings, True)
