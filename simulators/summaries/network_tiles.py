"""The input of the map network on the sphere: the filtered E map on the HEALPix superpixels that the survey covers."""

import math

import ducc0
import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import (
    KaiserSquires,
    Modes,
    compute_pixel_weights,
    compute_signal_to_noise,
    get_mode_table,
    sum_pixels,
)
from lensloop.simulators.numerics import sphere
from lensloop.simulators.settings import MIN_NSIDE, NetworkInputSettings, Weighting
from lensloop.simulators.summaries.multiscale.transforms import make_transforms
from lensloop.simulators.summaries.power import MAX_DEFAULT_ELL
from lensloop.simulators.survey import Survey
from lensloop.simulators.survey.noise import ShapeNoise

MAX_TILE_SIDE = 32
"""In pixels. It is a multiple of the small network's total stride, so each tile is sampled alike."""
MIN_COVERAGE_RATIO = 0.1
"""A tile is dropped if it has less than this fraction of the footprint pixels that the best covered tile has."""


class NetworkTiles:
    """The map network's input on the sphere. Its own features are each bin's B-map variance, a null test.

    A HEALPix superpixel is a square array of pixels, so no value is interpolated. The tiles are stacked along y in one
    image. The network averages over that image, and simulations and data have the same seams and distortions.

    Args:
        survey: A survey on the sphere.
        settings: The table `[summaries.cnn]`.
    """

    weighting: Weighting = "inverse_variance"

    def __init__(self, survey: Survey, settings: NetworkInputSettings) -> None:
        assert survey.nside
        if survey.nside.bit_count() > 1:
            raise SimulatorError(f'summaries.use: "cnn" got nside = {survey.nside}; expected a power of two')
        self._survey, self._transforms = survey, make_transforms(survey)
        self._cutoff = min(settings.ell_max or MAX_DEFAULT_ELL, sphere.RESOLVED_ELL_PER_NSIDE * survey.nside)
        self.ell_max = np.full(survey.bins, self._cutoff)
        self.names = tuple(f"cnn/{index}/b_variance" for index in range(survey.bins))
        self.symmetries = [(1, 1, False)]

        min_nside = max(self._cutoff / sphere.RESOLVED_ELL_PER_NSIDE, MIN_NSIDE)
        downsampling = 2 ** math.floor(math.log2(survey.nside / min_nside))
        tile_side = min(MAX_TILE_SIDE, survey.nside // downsampling)
        pixels = _list_tile_pixels(survey.footprint.any(axis=0), tile_side * downsampling)
        self.shape: tuple[int, ...] = (len(pixels) * tile_side, tile_side)
        self.example_tile_count: int | None = min(max(round((settings.pixels / tile_side) ** 2), 1), len(pixels))
        # (subpixel, y, x), relative to the transforms' rings. Beyond those rings, where the maps end, the weight is 0.
        pixels = (
            pixels.reshape(-1, downsampling, tile_side, downsampling).transpose(1, 3, 0, 2).reshape(-1, *self.shape)
        )
        pixel_range = self._transforms.pixel_range
        self._weights = (((pixels >= pixel_range.start) & (pixels < pixel_range.stop)) / len(pixels)).astype(np.float32)
        self._pixels = (pixels - pixel_range.start).astype(np.int32)

        # The filter is that of a flat patch, scaled to a noise rms of about 1 inside the footprint.
        snr, (ell, multiplicity) = compute_signal_to_noise(survey), get_mode_table(survey)
        gain = np.sqrt(snr) / (1 + snr) * ((multiplicity > 0) & (ell <= self._cutoff))
        if not gain.any():
            raise SimulatorError(f"summaries.cnn: this survey has no mode below ℓ = {self._cutoff:g}; raise ell_max")
        weighted_noise = compute_pixel_weights(survey, self.weighting) * survey.noise
        noise_variance = sum_pixels(weighted_noise**2) / sum_pixels(survey.footprint)
        filtered_variance = noise_variance * (gain**2 @ multiplicity) / survey.shape[0]
        self._filter = (gain / np.sqrt(filtered_variance)[:, None]).astype(np.float32)

    def __call__(self, modes: Modes) -> np.ndarray:
        """Return the variance of each bin's filtered B map of `modes`, (bin,)."""
        return self._transform_to_tiles(modes.b).var(axis=(1, 2), dtype=float)

    def make_input(self, modes: Modes) -> np.ndarray:
        """Return the network input (bin, y, x) of `modes`, in float16, which suffices at a noise rms of about 1."""
        return self._transform_to_tiles(modes.e).astype(np.float16)

    def sample_noise(self, sample_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return noise-only network inputs, (sample, bin, y, x).

        Args:
            sample_count: Number of samples.
            rng: Source of random numbers.
        """
        noise, inversion = ShapeNoise(self._survey), KaiserSquires(self._survey, self.weighting)
        return np.array([self.make_input(inversion(noise.sample_shear(rng))) for _ in range(sample_count)])

    def _transform_to_tiles(self, modes: np.ndarray) -> np.ndarray:
        maps = self._transforms.synthesise_scalar(modes * self._filter, self._cutoff)
        return np.array([np.sum(values.take(self._pixels, mode="clip") * self._weights, axis=0) for values in maps])


def _list_tile_pixels(footprint: np.ndarray, side: int) -> np.ndarray:
    """Return the RING indices (tile, y, x) of the superpixels, `side` pixels wide, that `footprint` (pixel,) covers."""
    base = ducc0.healpix.Healpix_Base(sphere.get_nside(len(footprint)), "NEST")
    tiles, pixel_counts = np.unique(base.ring2nest(np.flatnonzero(footprint)) // side**2, return_counts=True)
    y, x = np.indices((side, side))
    offsets = base.xyf2pix(np.stack([x, y, 0 * x], axis=-1))
    return base.nest2ring(
        tiles[pixel_counts >= MIN_COVERAGE_RATIO * pixel_counts.max(), None, None] * side**2 + offsets
    )
