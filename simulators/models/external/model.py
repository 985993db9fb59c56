"""From external convergence or matter shells to a survey's noiseless maps."""

import itertools
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.fast_stage import DrawRenderer
from lensloop.simulators.io.external_maps import ExternalMap, ShellStack, open_shells, read_maps
from lensloop.simulators.models.external.flat import get_oversampling_factor, render_flat_convergence
from lensloop.simulators.models.external.healpix import PixelAveragedRings, average_to_nside, require_nside
from lensloop.simulators.models.protocol import DEFAULT_SKY_PATCH_COUNT, MapRequest
from lensloop.simulators.models.shells.matter import MatterShells
from lensloop.simulators.models.shells.size import SkySize, compute_sky_size
from lensloop.simulators.numerics import sphere
from lensloop.simulators.parameters import DISTANCE_NAMES, list_redshift_shift_names
from lensloop.simulators.settings import ExternalSettings

if TYPE_CHECKING:
    from lensloop.simulators.models.shells.renderer import SkyRenderer
    from lensloop.simulators.models.shells.windows import TopHatShells

MAX_MISSING_POWER, MAX_UNRESOLVED_POWER = 0.01, 0.1
"""Fractions of a bin's lensing power: from matter outside the shells, and from structure within them."""
MAX_CONVERGENCE_RMS, MAX_CONVERGENCE_MEAN = 0.15, 0.5
"""Sources at z = 1100 have an rms of 0.1. Some suites keep the mean density, which gives κ a mean."""
MIN_OVERDENSITY = -20.0
"""A Gaussian field may fall below -1."""


class ExternalModel:
    """A map model whose matter comes from outside. It adds no random field, so equal input gives equal maps.

    Args:
        request: The survey, the settings and the resolution that is needed.

    Attributes:
        patch_count: Number of patches, or of footprints, that are cut from a sky.
        size: The sky's dimensions; None if the maps may be flat.
    """

    def __init__(self, request: MapRequest[ExternalSettings]) -> None:
        self._request, self._survey, self._settings = request, request.survey, request.settings
        self.patch_count = request.choose_patch_count(DEFAULT_SKY_PATCH_COUNT)
        self.size = self._sky_size if self._survey.nside or self._settings.output == "shells" else None
        get_oversampling_factor(self._survey, self._settings)

    def render_output(
        self, output: Any, params: Mapping[str, float], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """Return the maps that `SurveySimulator.maps` specifies. Shells add `shell_rms`, the rms of each δ.

        Args:
            output: What the simulator returned: arrays or paths, as `simulator.output` declares.
            params: Parameter values by name. Shells need the distances' parameters, and apply the systematics.
            rng: Unused by external maps, but required by the renderer.

        Raises:
            SimulatorError: If the maps' resolution, units, order or depth do not suit the survey.
        """
        if self._settings.output == "shells":
            return self._render_shells(open_shells(output), params, rng)
        return self._render_convergence(read_maps(output), rng)

    def make_draw_renderer(self, maps: Mapping[str, np.ndarray], params: Mapping[str, float]) -> DrawRenderer:
        """Return the fast stage of the simulation that gave `maps` at the parameter values `params`."""
        matter = MatterShells(
            self._make_shells(maps["z_edges"], params), self._get_rings(self._sky_size.nside), (), None
        )
        return self._renderer.make_draw_renderer(maps, matter)

    @cached_property
    def _sky_size(self) -> SkySize:
        request = self._request
        return compute_sky_size(
            request.survey, request.settings, self.patch_count, request.ell_max, has_basis=bool(request.fast_ranges)
        )

    @cached_property
    def _renderer(self) -> SkyRenderer:
        from lensloop.simulators.models.shells.renderer import SkyRenderer  # Deferred: it loads pyccl and SciPy.

        return SkyRenderer(self._survey, self._sky_size)

    def _render_convergence(self, sources: list[ExternalMap], rng: np.random.Generator) -> dict[str, np.ndarray]:
        survey = self._survey
        if len(sources) != survey.bins:
            raise SimulatorError(
                f"the simulator returned {len(sources)} convergence map(s), but the survey has {survey.bins} redshift "
                "bin(s); expected (bin, pixel) or (bin, y, x)"
            )
        labels = [f"the convergence of bin {number}" for number in range(1, survey.bins + 1)]
        shapes = {source.values.shape for source in sources}
        if not survey.nside and len(shapes) == 1 and sources[0].values.ndim == 2:
            kappa = np.array([source.values for source in sources], np.float32)
            _check_convergence(kappa, labels)
            return render_flat_convergence(kappa, survey, self._settings, self.patch_count)
        nside = self._choose_working_nside(require_nside(sources[0], labels[0]))
        kappa = np.array(
            [average_to_nside(source, nside, label) for source, label in zip(sources, labels, strict=True)]
        )
        _check_convergence(kappa, labels)
        rings = self._get_rings(nside)
        maps = self._renderer.view.sample_maps(np.array([rings.analyse_scalar(values) for values in kappa]), None, rng)
        return maps | {"kappa": kappa} if survey.nside else maps

    def _render_shells(
        self, stack: ShellStack, params: Mapping[str, float], rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        survey, fast_ranges = self._survey, self._request.fast_ranges
        shells = self._make_shells(stack.z_edges, params)
        deepest_params = {name: high for name, (_, high) in fast_ranges.items()} | dict(params)
        shift_names = list_redshift_shift_names(survey.bins)
        deepest_shells = shells.with_systematics({name: deepest_params.get(name, 0.0) for name in shift_names})
        _check_depth(shells, stack.z_edges)
        # Files behind every source are never opened.
        is_needed = deepest_shells.compute_born_weights().any(axis=0) | shells.compute_born_weights().any(axis=0)
        sources = _iterate_sources(stack, is_needed)
        first = next(sources)
        nside = self._choose_working_nside(require_nside(*first[1:]))
        sources = itertools.chain([first], sources)
        del first
        shells = shells.with_systematics(params)
        weights = shells.compute_born_weights()
        kappa = np.zeros((survey.bins, 12 * nside**2 if survey.nside else 0), np.float32)
        shell_rms = np.zeros(len(stack.indices))

        def iterate_overdensities() -> Iterator[tuple[int, np.ndarray]]:
            for index, source, label in sources:
                delta = _convert_to_overdensity(average_to_nside(source, nside, label), stack.are_counts, label)
                del source
                shell_rms[index] = delta.std()
                # Unlike the renderer's `kappa`, this has no band limit.
                for total, weight in zip(kappa, weights[:, index], strict=True):
                    total += weight * delta[: len(total)]
                yield index, delta

        matter = MatterShells(shells, self._get_rings(nside), iterate_overdensities(), None)
        has_clustering = self._settings.source_clustering
        if fast_ranges:
            maps = self._renderer.render_basis(matter, params, fast_ranges, has_clustering, rng)
            maps["z_edges"] = stack.z_edges
        else:
            maps = self._renderer.render_shells(matter, params["b_source"] if has_clustering else None, rng)
        maps["shell_rms"] = shell_rms
        return maps | {"kappa": kappa} if survey.nside else maps

    def _make_shells(self, z_edges: np.ndarray, params: Mapping[str, float]) -> TopHatShells:
        """Return the shells at the cosmology of `params`, with no systematics. They never need a power spectrum."""
        from lensloop.simulators.cosmology.line_of_sight import LineOfSight  # Deferred: it loads pyccl.
        from lensloop.simulators.models.shells.windows import TopHatShells

        cosmology = {name: params[name] for name in DISTANCE_NAMES if name in params}
        return TopHatShells(LineOfSight(cosmology, self._survey.z, self._survey.n_of_z, covers_shifts=True), z_edges)

    def _choose_working_nside(self, map_nside: int) -> int:
        """Return the resolution that maps are averaged to. Under flat patches it leaves the aliasing negligible."""
        if self._survey.nside:
            return self._survey.nside
        if map_nside < (sky_nside := self._sky_size.nside):
            raise SimulatorError(
                f"the maps have nside {map_nside}, but the summaries reach ℓ = {self._request.ell_max.max():.0f}; "
                f"expected nside {sky_nside} or more. Use finer maps, or lower the summaries' highest multipole"
            )
        while map_nside % 2 == 0 and map_nside >= 4 * sky_nside:
            map_nside //= 2
        return map_nside

    def _get_rings(self, map_nside: int) -> sphere.Rings:
        return PixelAveragedRings.from_resolutions(map_nside, self._sky_size.nside)


def _iterate_sources(stack: ShellStack, is_needed: np.ndarray) -> Iterator[tuple[int, ExternalMap, str]]:
    """Yield the index, the map and a label for each shell of `stack` that `is_needed` (shell,) selects."""
    shell_count, map_count = len(stack.indices), 0
    # `enumerate` and `zip` would keep each map alive while the next one is made.
    for item in stack.maps:
        if (map_count := map_count + 1) > shell_count:
            break
        if is_needed[index := int(stack.indices[map_count - 1])]:
            label = f"the shell at z = {stack.z_edges[index]:.3g} to {stack.z_edges[index + 1]:.3g}"
            if len(sources := read_maps(item)) != 1:
                raise SimulatorError(f"{label} holds {len(sources)} maps; expected one. Select one, as FILE[NAME]")
            yield index, sources.pop(), label
        del item
    if map_count != shell_count:
        received = f"more than {shell_count}" if map_count > shell_count else map_count
        raise SimulatorError(
            f"there are {received} maps, but {shell_count + 1} redshift edges; expected one edge more than maps"
        )


def _check_depth(shells: TopHatShells, z_edges: np.ndarray) -> None:
    missing, unresolved = shells.estimate_power_losses()
    if missing.max() > MAX_MISSING_POWER:
        raise SimulatorError(
            f"the shells extend from z = {z_edges[0]:.3g} to {z_edges[-1]:.3g}, which omits {missing.max():.1%} of the "
            f"lensing power of bin {missing.argmax() + 1}; expected at most {MAX_MISSING_POWER:.1%}. Supply shells "
            "from z = 0 to the most distant sources, or use a shallower n(z)"
        )
    if unresolved.max() > MAX_UNRESOLVED_POWER:
        raise SimulatorError(
            f"the {len(z_edges) - 1} shells are so thick that they omit {unresolved.max():.0%} of the lensing power of "
            f"bin {unresolved.argmax() + 1}; expected at most {MAX_UNRESOLVED_POWER:.0%}. Use thinner shells"
        )


def _check_convergence(kappa: np.ndarray, labels: list[str]) -> None:
    for values, label in zip(kappa, labels, strict=True):
        mean, rms = values.mean(dtype=float), values.std(dtype=float)
        if not (abs(mean) <= MAX_CONVERGENCE_MEAN and rms <= MAX_CONVERGENCE_RMS):
            raise SimulatorError(
                f"{label} has a mean of {mean:.3g} and an rms of {rms:.3g}; expected dimensionless, noiseless κ, with "
                "an rms of about 0.01. Correct its units"
            )


def _convert_to_overdensity(values: np.ndarray, are_counts: bool, label: str) -> np.ndarray:
    """Return δ of a shell's float32 `values`, which are overwritten."""
    low, high, mean = float(values.min()), float(values.max()), float(values.mean(dtype=float))
    if are_counts:
        if low < 0 or high == 0:
            raise SimulatorError(f"{label} ranges from {low:g} to {high:g}; expected particle counts. Copy it again")
        return np.subtract(np.divide(values, np.float32(mean), out=values), 1, out=values)
    if (0 <= low < high) or low < MIN_OVERDENSITY:
        raise SimulatorError(
            f"{label} ranges from {low:.3g} to {high:.3g}, with a mean of {mean:.3g}; expected the overdensity δ, "
            "which has a mean near 0 and is at least -1. For counts or masses, return values / values.mean() - 1"
        )
    return values
