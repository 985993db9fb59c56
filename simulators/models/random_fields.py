"""The Gaussian and lognormal models. They sample flat patches directly, unless the request needs a sky."""

from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from lensloop.simulators.fast_stage import DrawRenderer
from lensloop.simulators.models.patch_field import PatchField, get_max_multipole
from lensloop.simulators.models.protocol import DEFAULT_PATCH_COUNT, MapModel, MapRequest
from lensloop.simulators.models.shell_model import ShellModel, make_line_of_sight, make_reference_line_of_sight
from lensloop.simulators.models.shells.matter import MatterShells
from lensloop.simulators.models.shells.size import check_memory
from lensloop.simulators.numerics import sphere

if TYPE_CHECKING:
    from lensloop.simulators.cosmology.line_of_sight import LineOfSight


def make_gaussian_model(request: MapRequest) -> MapModel:
    """Return the Gaussian model for `request`."""
    return GaussianSkyModel(request, None) if request.requires_sky else PatchModel(request, None)


def make_lognormal_model(request: MapRequest) -> MapModel:
    """Return the lognormal model for `request`."""
    shift_scale = request.settings.shift_scale
    return RandomShellModel(request, shift_scale) if request.requires_sky else PatchModel(request, shift_scale)


class PatchModel:
    """Convergence that is sampled directly on flat patches, from its Limber spectra.

    Args:
        request: A flat survey and the settings.
        shift_scale: Multiplies the lognormal shifts; None for a Gaussian field.
    """

    size = None

    def __init__(self, request: MapRequest, shift_scale: float | None) -> None:
        self._survey, self._settings, self._shift_scale = request.survey, request.settings, shift_scale
        self.patch_count = request.choose_patch_count(DEFAULT_PATCH_COUNT)
        self._has_fast_parameters = bool(request.fast_ranges)

    def make_field(self, params: Mapping[str, float]) -> PatchField:
        """Return the field at the parameter values `params`, from which any number of patches can be sampled."""
        return self._make_field(make_line_of_sight(params, self._survey, self._settings))

    def sample_maps(self, params: Mapping[str, float], rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return `kappa` and `shear` for the parameter values `params`, with random numbers from `rng`."""
        return self.make_field(params).sample_maps(1 if self._has_fast_parameters else self.patch_count, rng)

    def make_draw_renderer(self, maps: Mapping[str, np.ndarray], params: Mapping[str, float]) -> DrawRenderer:
        """Return a fast stage that samples new patches at the cosmology of `params`. `maps` has no matter to reuse."""
        reference = make_reference_line_of_sight(params, self._survey, self._settings)

        def render_draw(params: Mapping[str, float], indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            return self._make_field(reference.with_systematics(params)).sample_maps(len(indices), rng)["shear"]

        return render_draw

    def _make_field(self, line_of_sight: LineOfSight) -> PatchField:
        survey = self._survey
        shifts = None if self._shift_scale is None else self._shift_scale * line_of_sight.compute_lognormal_shifts()
        return PatchField(
            survey.shape, survey.pixel, line_of_sight.compute_spectra(get_max_multipole(survey.pixel)), shifts
        )


class RandomShellModel(ShellModel):
    """A sky of correlated Gaussian or lognormal shells.

    Args:
        request: The survey, the settings and the resolution that is needed.
        shift: The lognormal shift of δ; None for Gaussian shells.
    """

    def __init__(self, request: MapRequest, shift: float | None) -> None:
        super().__init__(request)
        self._shift = shift
        # Only a lognormal field has a linear part to continue beyond the rings that the footprints see.
        self._bands = self.size.layout.bands if self.size.layout and shift is not None else None

    @cached_property
    def rings(self) -> sphere.Rings:
        """A Gauss–Legendre grid, which is faster than HEALPix."""
        return sphere.Rings.from_gauss_legendre(self.size.nside, self._bands or [(0, self.size.radius)])

    def sample_shells(self, line_of_sight: LineOfSight, rng: np.random.Generator) -> MatterShells:
        """Return shells with the Limber spectra of `line_of_sight`, with random numbers from `rng`."""
        # These import pyccl, which is not needed to validate a config.
        from lensloop.simulators.models.shells.lognormal import sample_random_shells
        from lensloop.simulators.models.shells.windows import Shells

        shells = Shells(line_of_sight, self.settings.shells)
        auto, cross = shells.compute_spectra(self.rings.lmax)
        is_split = self._bands is not None
        return MatterShells(
            shells, self.rings, sample_random_shells(self.rings, auto, cross, self._shift, rng, is_split)
        )


class GaussianSkyModel(RandomShellModel):
    """A Gaussian sky. Only source clustering needs shells; otherwise the convergence is sampled directly."""

    def sample_maps(self, params: Mapping[str, float], rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Return `kappa` and `shear` for the parameter values `params`, with random numbers from `rng`."""
        if self.settings.source_clustering:
            return super().sample_maps(params, rng)
        check_memory(self.size)
        return self.renderer.render_gaussian(make_line_of_sight(params, self.survey, self.settings), rng)

    def make_draw_renderer(self, maps: Mapping[str, np.ndarray], params: Mapping[str, float]) -> DrawRenderer:
        """Return the fast stage of `maps` at the cosmology of `params`. With no shells it samples new footprints."""
        if self.settings.source_clustering:
            return super().make_draw_renderer(maps, params)
        reference, view = make_reference_line_of_sight(params, self.survey, self.settings), self.renderer.view

        def render_draw(params: Mapping[str, float], indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
            spectra = reference.with_systematics(params).compute_spectra(view.ell_max)
            return view.select_patches(indices).sample_gaussian_shear(spectra, rng)

        return render_draw
