"""The input of the map network: the Kaiser–Squires E map of the weighted shear, filtered and downsampled."""

import itertools
import math

import ducc0
import numpy as np

from lensloop.simulators.errors import SimulatorError
from lensloop.simulators.kaiser_squires import Modes, compute_pixel_weights, compute_signal_to_noise
from lensloop.simulators.numerics import fourier
from lensloop.simulators.settings import MIN_SIDE, NetworkInputSettings, Weighting
from lensloop.simulators.summaries.network_tiles import NetworkTiles
from lensloop.simulators.summaries.power import MAX_DEFAULT_ELL
from lensloop.simulators.summaries.protocol import NetworkSummary
from lensloop.simulators.survey import Survey

NOISELESS_INPUTS_KEY, NOISY_INPUTS_KEY = "network_clean", "network_noisy"
"""Store keys of a simulation's network inputs: (patch, bin, y, x) and (realisation, bin, y, x)."""


def make_network_summary(survey: Survey, settings: NetworkInputSettings) -> NetworkSummary:
    """Return the map network's input for the geometry of `survey`, with the table `[summaries.cnn]` as `settings`."""
    return (NetworkTiles if survey.nside else NetworkInput)(survey, settings)


class NetworkInput:
    """The map network's input on a flat patch. Its own features are each bin's B-map variance, a null test.

    The learner appends the network's outputs to them.

    Args:
        survey: A flat survey.
        settings: The table `[summaries.cnn]`.
    """

    weighting: Weighting = "inverse_variance"
    example_tile_count: int | None = None

    def __init__(self, survey: Survey, settings: NetworkInputSettings) -> None:
        footprint = survey.footprint.any(axis=0)
        lower_corner, upper_corner = np.argwhere(footprint).min(axis=0), np.argwhere(footprint).max(axis=0)
        extent, ell_max = upper_corner - lower_corner + 1, settings.ell_max or MAX_DEFAULT_ELL
        downsampling = max(
            1, extent.max() / settings.pixels, min(np.pi / ell_max / survey.pixel, extent.min() / MIN_SIDE)
        )
        self._grid_shape = tuple(
            min(n, ducc0.fft.good_size(max(math.floor(n / downsampling), 2), True)) for n in survey.shape
        )
        strides = np.divide(survey.shape, self._grid_shape)
        self.shape = tuple(
            np.minimum(np.ceil(extent / strides).astype(int), self._grid_shape).clip(max=settings.pixels).tolist()
        )
        self.ell_max = np.full(survey.bins, min(ell_max, np.pi / (strides.max() * survey.pixel)))
        self.names = tuple(f"cnn/{index}/b_variance" for index in range(survey.bins))

        self._row_indices = np.rint(np.fft.fftfreq(self._grid_shape[0]) * self._grid_shape[0]).astype(int)
        ell_y, ell_x = fourier.get_multipoles(survey.shape, survey.pixel)
        ell_y, ell_x = ell_y[self._row_indices], ell_x[: self._grid_shape[1] // 2 + 1]
        # The coarse map is centred on the footprint, so that downsampling commutes with its reflections.
        origin = ((lower_corner + upper_corner) / 2 - np.subtract(self.shape, 1) / 2 * strides) * survey.pixel
        phase_shift = np.exp(1j * (ell_y * origin[0] + ell_x * origin[1])) / strides.prod()
        variance = (compute_pixel_weights(survey, self.weighting) * survey.noise) ** 2
        coarse_variance = (
            fourier.compute_irfft2(
                self._truncate_modes(fourier.compute_rfft2(variance)) * phase_shift, self._grid_shape[1]
            )
            / strides.prod()
        )
        self._noise_rms = np.sqrt(np.maximum(coarse_variance, 0)).astype(np.float32)[:, None]

        # The variance of a map with this filter is the optimal quadratic estimator of the signal amplitude.
        snr, ell = self._truncate_modes(compute_signal_to_noise(survey)), np.hypot(ell_y, ell_x)
        gain = np.sqrt(snr) / (1 + snr) * ((ell > 0) & (ell < self.ell_max[0] * (1 - 1e-9)))
        if not gain.any():
            raise SimulatorError(f"summaries.cnn: this survey has no mode below ℓ = {ell_max:g}; raise ell_max")
        power = np.sum(gain**2 * fourier.get_multiplicity(self._grid_shape), axis=(1, 2)) * np.sum(
            self._noise_rms**2, axis=(1, 2, 3)
        )
        gain *= np.sqrt(np.prod(self._grid_shape) * np.prod(self.shape) / power)[:, None, None]
        self._filter, angle = (gain * phase_shift).astype(np.complex64), 2 * np.arctan2(ell_y, ell_x)
        self._noise_filters = (gain * np.array([np.cos(angle), np.sin(angle)])[:, None]).astype(np.complex64)

        cropped_variance = variance[:, lower_corner[0] : upper_corner[0] + 1, lower_corner[1] : upper_corner[1] + 1]
        is_square = survey.shape[0] == survey.shape[1] and self.shape[0] == self.shape[1]
        self.symmetries = [
            (y_stride, x_stride, transposed)
            for y_stride, x_stride, transposed in itertools.product((1, -1), (1, -1), (False, True)[: 1 + is_square])
            if np.array_equal(
                (cropped_variance.mT if transposed else cropped_variance)[:, ::y_stride, ::x_stride], cropped_variance
            )
        ]
        """Operations that preserve the mask and noise: an optional transposition, then strides of ±1 in y and x."""

    def __call__(self, modes: Modes) -> np.ndarray:
        """Return the variance of each bin's filtered B map of `modes`, (bin,)."""
        return self._transform_to_maps(self._truncate_modes(modes.b) * self._filter).var(axis=(1, 2), dtype=float)

    def make_input(self, modes: Modes) -> np.ndarray:
        """Return the network input (bin, y, x) of `modes`, in float16, which suffices at a noise rms of about 1."""
        return self._transform_to_maps(self._truncate_modes(modes.e) * self._filter).astype(np.float16)

    def sample_noise(self, sample_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return noise-only network inputs, (sample, bin, y, x). They are for training, so the coarse grid suffices.

        Args:
            sample_count: Number of samples.
            rng: Source of random numbers.
        """
        white_noise = rng.standard_normal((sample_count, len(self._noise_rms), 2, *self._grid_shape), dtype=np.float32)
        modes = fourier.compute_rfft2(white_noise * self._noise_rms)
        return self._transform_to_maps(
            self._noise_filters[0] * modes[:, :, 0] + self._noise_filters[1] * modes[:, :, 1]
        )

    def _truncate_modes(self, modes: np.ndarray) -> np.ndarray:
        return modes[..., self._row_indices, : self._grid_shape[1] // 2 + 1]

    def _transform_to_maps(self, modes: np.ndarray) -> np.ndarray:
        return fourier.compute_irfft2(modes, self._grid_shape[1])[..., : self.shape[0], : self.shape[1]]
