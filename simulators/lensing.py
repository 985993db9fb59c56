"""The built-in simulator: a map model, then the survey's mask and noise, then the summaries.

On the sphere, the axes y and x of every map are one axis of HEALPix pixels in RING order.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.fast_stage import DrawRenderer, FastDraw
from lensloop.simulators.models.protocol import FastModel, MapModel, MapRequest
from lensloop.simulators.models.shells.size import SkySize
from lensloop.simulators.parameters import check_fast_names, check_parameters, list_shear_bias_names
from lensloop.simulators.registry import MODELS
from lensloop.simulators.settings import ModelSettings, RenderSettings, SummarySettings
from lensloop.simulators.summaries.network_input import NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY
from lensloop.simulators.summaries.pipeline import SummaryPipeline, UserFactories
from lensloop.simulators.survey import Survey, check_shear
from lensloop.simulators.survey.noise import ShapeNoise

DEFAULT_REALISATION_COUNT = 64
SPHERE_REALISATION_COUNT = 4
"""The default on the sphere, where each realisation costs a spherical harmonic transform of every bin."""
_SIGNAL_STREAM, _NOISE_STREAM = range(2)


class SurveySimulator[Settings: RenderSettings](ABC):
    """Simulates the summaries of a weak-lensing survey, from the noiseless maps that a subclass provides.

    Args:
        survey: Geometry, galaxy counts, shape noise and redshift distributions.
        model_settings: The `[simulator]` table.
        summary_settings: The `[summaries]` table.
        user_factories: Factories of the summaries in `summary_settings.use` that are not built in.
        fast_ranges: Minimum and maximum of each fast parameter. With any, `summarise_draws` replaces `summarise`.
        draw_count: The number of fast draws of one simulation, which share its `realisations` evenly.

    Attributes:
        feature_names: The label of each feature.
        realisations: Number of rows of one simulation.
        patches: Number of noiseless patches of one simulation.
        size: The dimensions and estimated memory of the simulated sky; None if patches are sampled directly.
    """

    patches: int
    size: SkySize | None
    model: object

    def __init__(
        self,
        survey: Survey,
        model_settings: Settings,
        summary_settings: SummarySettings,
        user_factories: UserFactories | None = None,
        fast_ranges: Mapping[str, tuple[float, float]] | None = None,
        draw_count: int = 1,
    ) -> None:
        self.survey = survey
        self.settings = model_settings
        self.summaries = SummaryPipeline(survey, summary_settings, user_factories)
        self.feature_names: tuple[str, ...] = self.summaries.names
        self.realisations = model_settings.realisations or max(
            SPHERE_REALISATION_COUNT if survey.nside else DEFAULT_REALISATION_COUNT, model_settings.patches or 1
        )
        self._fast_ranges, self._rows_per_draw = dict(fast_ranges or {}), math.ceil(self.realisations / draw_count)
        check_fast_names(self._fast_ranges, survey.bins)
        if self._fast_ranges:
            self.realisations = self._rows_per_draw * draw_count
        bias_names = list_shear_bias_names(survey.bins)
        self._kernel_ranges = {name: bounds for name, bounds in self._fast_ranges.items() if name not in bias_names}
        self._create_model(
            MapRequest(survey, model_settings, self.realisations, self.summaries.ell_max, self._kernel_ranges)
        )
        if self._kernel_ranges and not isinstance(self.model, FastModel):
            raise SimulatorError(
                f"parameters.{min(self._kernel_ranges)} cannot be fast with this model; remove fast = true"
            )
        self._noise = ShapeNoise(survey)
        self._shear_shape = survey.bins, 2, *survey.shape

    def __call__(self, params: Mapping[str, float], seed: int) -> np.ndarray:
        """Return the summaries (realisation, feature) for the parameter values `params` and the integer `seed`."""
        return self.summarise(self.maps(params, seed), params, seed)

    def maps(self, params: Mapping[str, float], seed: int) -> dict[str, np.ndarray]:
        """Return noiseless, unmasked float32 maps, which include intrinsic alignments.

        Args:
            params: Parameter values by name.
            seed: A non-negative integer.

        Returns:
            `kappa` (bin, y, x), the first patch's convergence: the modes that the grid resolves, with the pixel
            window. `shear` (patch, bin, component, y, x), averaged over each pixel: on a flat patch it includes
            sub-pixel modes, and on the sphere it is 0 on rings far from the footprint. If a parameter other than a
            shear bias is fast, they omit it, and further maps serve `summarise_draws`.
        """
        ranges = self._fast_ranges | {name: (value, value) for name, value in params.items()}
        check_parameters(self.settings, ranges, self.survey.bins)
        return self._sample_maps(params, seed)

    def summarise_draws(self, maps: Mapping[str, np.ndarray], draws: Sequence[FastDraw]) -> Iterator[np.ndarray]:
        """Yield the summaries (realisation, feature) of each of `draws`, for `maps`, the result of `maps`."""
        for draw, patches in self._iterate_draw_patches(maps, draws):
            rows = np.empty((self._rows_per_draw, len(self.feature_names)))
            for row, shear in self.iterate_noisy_shear(patches, draw.params, draw.seed, self._rows_per_draw):
                rows[row] = self.summaries(shear)
            yield rows

    def make_draw_network_maps(
        self, maps: Mapping[str, np.ndarray], draws: Sequence[FastDraw]
    ) -> dict[str, np.ndarray]:
        """Return the network's inputs for `maps`: each patch at the first of `draws`, and each row of each draw."""
        if not self.summaries.network_summary:
            return {}
        render, rng = self._make_draw_renderer(maps, draws[0].params), make_signal_generator(draws[0].seed)
        patches = render(draws[0].params, np.arange(self._count_patches(maps)), rng)
        noisy_inputs = [
            self._make_noisy_inputs(draw_patches, draw.params, draw.seed, self._rows_per_draw)
            for draw, draw_patches in self._iterate_draw_patches(maps, draws)
        ]
        return {
            NOISELESS_INPUTS_KEY: self._make_noiseless_inputs(patches, draws[0].params),
            NOISY_INPUTS_KEY: np.concatenate(noisy_inputs),
        }

    def summarise(self, maps: Mapping[str, np.ndarray], params: Mapping[str, float], seed: int) -> np.ndarray:
        """Apply shear bias, mask and shape noise, and return the summaries, (realisation, feature).

        Args:
            maps: The result of `maps`, of which only `shear` is used.
            params: Parameter values, of which only the shear biases are used.
            seed: Seed of the shape noise.
        """
        rows = np.empty((self.realisations, len(self.feature_names)))
        for row, shear in self.iterate_noisy_shear(maps, params, seed):
            rows[row] = self.summaries(shear)
        return rows

    def make_network_maps(
        self, maps: Mapping[str, np.ndarray], params: Mapping[str, float], seed: int
    ) -> dict[str, np.ndarray]:
        """Return the map network's inputs, of each noiseless patch and each noisy row; empty if there is no network.

        Args:
            maps: The result of `maps`, of which only `shear` is used.
            params: Parameter values, of which only the shear biases are used.
            seed: Seed of the shape noise, as in `summarise`.
        """
        if not self.summaries.network_summary:
            return {}
        return {
            NOISELESS_INPUTS_KEY: self._make_noiseless_inputs(maps["shear"], params),
            NOISY_INPUTS_KEY: self._make_noisy_inputs(maps, params, seed, self.realisations),
        }

    def iterate_noisy_shear(
        self, maps: Mapping[str, np.ndarray], params: Mapping[str, float], seed: int, row_count: int | None = None
    ) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each row's index and its biased, masked, noisy shear (bin, component, y, x), in one reused buffer.

        Row r uses patch r mod the number of patches, with independent noise.

        Args:
            maps: The result of `maps`, of which only `shear` is used.
            params: Parameter values, of which only the shear biases are used.
            seed: Seed of the shape noise.
            row_count: Number of rows; by default `realisations`.
        """
        row_count = row_count or self.realisations
        patches = np.asarray(maps["shear"], dtype=np.float32)
        if patches.shape[1:] != self._shear_shape:
            raise SimulatorError(
                f'maps["shear"] has patches of shape {patches.shape[1:]}; expected {self._shear_shape} for this survey'
            )
        factors, unmasked_indices = self._compute_bias_factors(params), self._noise.unmasked_indices
        buffer = np.zeros(self._shear_shape, dtype=np.float32)
        for patch_index, patch in enumerate(patches[:row_count]):
            signal = (patch.reshape(len(factors), -1) * factors[:, None]).take(unmasked_indices)
            for row in range(patch_index, row_count, len(patches)):
                noise = self._noise.sample_values(_make_generator(seed, _NOISE_STREAM, row))
                buffer.reshape(-1)[unmasked_indices] = signal + noise
                yield row, buffer

    def observe(self, shear: np.ndarray) -> np.ndarray:
        """Return the (feature,) summary of observed `shear` (bin, component, y, x). Masked pixels are ignored."""
        shear, footprint = np.asarray(shear), self.survey.footprint[:, None]
        if shear.shape != self._shear_shape:
            axes = "pixel" if self.survey.nside else "y, x"
            raise SimulatorError(
                f"the shear has shape {shear.shape}; expected (bin, component, {axes}) = {self._shear_shape}"
            )
        check_shear("the shear", shear, footprint, self.survey)
        return self.summaries(np.where(footprint, shear, 0))

    @abstractmethod
    def _create_model(self, request: MapRequest[Settings]) -> None:
        """Set `model`, `patches` and `size`."""

    @abstractmethod
    def _sample_maps(self, params: Mapping[str, float], seed: int) -> dict[str, np.ndarray]:
        """Return the result of `maps` for valid parameters."""

    def _make_draw_renderer(self, maps: Mapping[str, np.ndarray], params: Mapping[str, float]) -> DrawRenderer:
        if not self._kernel_ranges:
            return lambda _params, indices, _rng: maps["shear"][indices]
        assert isinstance(self.model, FastModel)
        return self.model.make_draw_renderer(maps, params)

    def _count_patches(self, maps: Mapping[str, np.ndarray]) -> int:
        return self.patches if self._kernel_ranges else len(maps["shear"])

    def _iterate_draw_patches(
        self, maps: Mapping[str, np.ndarray], draws: Sequence[FastDraw]
    ) -> Iterator[tuple[FastDraw, dict[str, np.ndarray]]]:
        """Yield each draw and the `shear` of its rows. Consecutive draws cycle through the patches."""
        render, patch_count = self._make_draw_renderer(maps, draws[0].params), self._count_patches(maps)
        for draw in draws:
            indices = (
                draw.index * self._rows_per_draw + np.arange(min(self._rows_per_draw, patch_count))
            ) % patch_count
            yield draw, {"shear": render(draw.params, indices, make_signal_generator(draw.seed))}

    def _make_noiseless_inputs(self, patches: np.ndarray, params: Mapping[str, float]) -> np.ndarray:
        factors = self._compute_bias_factors(params)
        return np.array([self.summaries.make_network_input((patch.T * factors).T) for patch in patches])

    def _make_noisy_inputs(
        self, maps: Mapping[str, np.ndarray], params: Mapping[str, float], seed: int, row_count: int
    ) -> np.ndarray:
        noisy_rows = self.iterate_noisy_shear(maps, params, seed, row_count)
        rows = {row: self.summaries.make_network_input(shear) for row, shear in noisy_rows}
        return np.array([rows[row] for row in range(row_count)])

    def _compute_bias_factors(self, params: Mapping[str, float]) -> np.ndarray:
        """Return 1 + m, (bin,)."""
        return np.array(
            [1 + params.get(name, 0.0) for name in list_shear_bias_names(self.survey.bins)], dtype=np.float32
        )


class LensingSimulator(SurveySimulator[ModelSettings]):
    """A `SurveySimulator` of a built-in model. Results depend only on the parameters and the seed."""

    model: MapModel

    def _create_model(self, request: MapRequest) -> None:
        self.model = MODELS[request.settings.model].load_factory()(request)
        self.patches, self.size = self.model.patch_count, self.model.size

    def _sample_maps(self, params: Mapping[str, float], seed: int) -> dict[str, np.ndarray]:
        return self.model.sample_maps(params, make_signal_generator(seed))


def make_signal_generator(seed: int) -> np.random.Generator:
    """Return the generator of the noiseless maps of `seed`, which is independent of their shape noise."""
    return _make_generator(seed, _SIGNAL_STREAM)


def _make_generator(seed: int, *stream: int) -> np.random.Generator:
    return np.random.Generator(np.random.SFC64(np.random.SeedSequence(seed, spawn_key=stream)))
