"""Convolutional networks that reduce a batch of maps, (map, y, x, bin), to a few numbers per map."""

import itertools
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from lensloop.learners.networks.densities import MixtureDensity

WIDTH = 32
BAND_RATIO = 1.6
"""The ratio of consecutive edges of the band powers, from the Nyquist frequency downwards."""


def _initialise_kernel(key: jax.Array, side: int, input_count: int, output_count: int, gain: float = 1.0) -> jax.Array:
    return jax.random.normal(key, (side, side, input_count, output_count)) * math.sqrt(gain / (side**2 * input_count))


def _convolve(x: jax.Array, kernel: jax.Array, stride: int) -> jax.Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), "SAME", dimension_numbers=layout)


def _pool_maxima(x: jax.Array) -> jax.Array:
    """Return the maxima in 3 × 3 windows at stride 2. The gradient of `reduce_window` is not repeatable on a GPU."""
    for axis in (1, 2):
        size, padding = x.shape[axis], [(0, 0)] * 4
        padding[axis] = (size % 2, 1)
        padded, stop = jnp.pad(x, padding, constant_values=-jnp.inf), size - 1 + size % 2
        left, middle, right = (jax.lax.slice_in_dim(padded, start, start + stop, 2, axis) for start in range(3))
        x = jnp.maximum(jnp.maximum(left, middle), right)
    return x


def compute_band_powers(maps: jax.Array, band_count: int) -> jax.Array:
    """Return the contribution of each band to the covariance of each pair of bins, (map, band × pair).

    Args:
        maps: (map, y, x, bin).
        band_count: Number of bands. The first and the last are open-ended.
    """
    _, row_count, column_count, bin_count = maps.shape
    frequency = np.hypot(np.fft.fftfreq(row_count)[:, None], np.fft.rfftfreq(column_count)).ravel()
    bands = np.digitize(frequency, 0.5 / BAND_RATIO ** np.arange(1, band_count))
    modes = jnp.fft.rfft2(jnp.moveaxis(maps, -1, 1)).reshape(len(maps), bin_count, -1) / (row_count * column_count)
    first, second = np.triu_indices(bin_count)
    powers = []
    for band in range(band_count):
        in_band = modes[..., np.flatnonzero(bands == band)]
        components = jnp.concatenate([in_band.real, in_band.imag], axis=-1)
        powers.append(2 * (components @ components.mT)[:, first, second])
    return jnp.concatenate(powers, axis=1)


class SmallCnn(eqx.Module):
    """Four strided convolutions. Each is average-pooled, so every scale contributes directly to the output."""

    kernels: list[jax.Array]
    biases: list[jax.Array]

    def __init__(self, key: jax.Array, bin_count: int):
        """Initialise the kernels at random.

        Args:
            key: JAX random key for the initial weights.
            bin_count: Number of redshift bins, which are the input channels.
        """
        channels = [bin_count, *(c * math.isqrt(bin_count + 2) for c in (8, 16, 16, 16))]
        layers = zip(jax.random.split(key, 4), (4, 2, 2, 2), itertools.pairwise(channels), strict=True)
        self.kernels = [_initialise_kernel(key, side, *sizes) for key, side, sizes in layers]
        self.biases = [jnp.zeros(size) for size in channels[1:]]

    @property
    def output_count(self) -> int:
        """Number of pooled outputs."""
        return sum(map(len, self.biases))

    def __call__(self, x: jax.Array) -> jax.Array:
        """Return the pooled activations, (map, output).

        Args:
            x: Maps, (map, y, x, bin).
        """
        pooled = []
        for kernel, bias in zip(self.kernels, self.biases, strict=True):
            x = _convolve(x, kernel, 2) + bias
            # A smooth rectifier (Barron 2021) that needs no exp. For small x, the mean of its even part measures the
            # map's variance.
            even = jnp.sqrt(x * x + 1) - 1
            pooled.append(even.mean((1, 2)))
            x = x + even
        return jnp.concatenate(pooled, axis=1)


class _ResidualBlock(eqx.Module):
    first: jax.Array
    second: jax.Array
    biases: jax.Array
    shortcut: jax.Array | None
    gain: jax.Array

    def __init__(self, key: jax.Array, input_count: int, output_count: int):
        keys = jax.random.split(key, 3)
        self.first, self.second = (
            _initialise_kernel(keys[0], 3, input_count, output_count, 2),
            _initialise_kernel(keys[1], 3, output_count, output_count, 2),
        )
        self.shortcut = (
            None if input_count == output_count else _initialise_kernel(keys[2], 1, input_count, output_count, 2)
        )
        self.biases, self.gain = jnp.zeros((2, output_count)), jnp.zeros(())

    def __call__(self, x: jax.Array) -> jax.Array:
        stride = 1 if self.shortcut is None else 2
        branch = _convolve(jax.nn.relu(_convolve(x, self.first, stride) + self.biases[0]), self.second, 1)
        x = x if self.shortcut is None else _convolve(x, self.shortcut, stride)
        return jax.nn.relu(x + self.gain * branch + self.biases[1])


class ResNet18(eqx.Module):
    """ResNet-18 (He et al. 2016). Zero-initialised residual branches replace batch normalisation (De & Smith 2020)."""

    stem: jax.Array
    blocks: list[_ResidualBlock]

    def __init__(self, key: jax.Array, bin_count: int):
        """Initialise the kernels at random.

        Args:
            key: JAX random key for the initial weights.
            bin_count: Number of redshift bins, which are the input channels.
        """
        channels, keys = (64, 64, 64, 128, 128, 256, 256, 512, 512), jax.random.split(key, 9)
        self.stem = _initialise_kernel(keys[0], 7, bin_count, 64, 2)
        self.blocks = [
            _ResidualBlock(key, *sizes) for key, sizes in zip(keys[1:], itertools.pairwise(channels), strict=True)
        ]

    @property
    def output_count(self) -> int:
        """Number of pooled outputs."""
        return self.blocks[-1].biases.shape[1]

    def __call__(self, x: jax.Array) -> jax.Array:
        """Return the pooled activations of the last block, (map, output).

        Args:
            x: Maps, (map, y, x, bin).
        """
        x = jax.nn.relu(_pool_maxima(_convolve(x, self.stem, 2)))
        for block in self.blocks:
            x = block(x)
        return x.mean((1, 2), dtype=jnp.float32)


class MapNetwork(eqx.Module):
    """A convolutional body, and a head that estimates the parameters from its outputs and the map's band powers.

    With the band powers given, the body is trained only on what they lack (Makinen et al. 2024).
    """

    body: SmallCnn | ResNet18
    linear: jax.Array
    head: eqx.nn.MLP
    posterior: MixtureDensity
    """The density of the estimate's error. Only the VMIM loss trains it."""
    moments: jax.Array
    """(2, feature): the mean and the variance of the features over the training maps."""
    band_count: int = eqx.field(static=True)

    def __init__(self, key: jax.Array, architecture: str, bin_count: int, parameter_count: int, band_count: int):
        """Initialise the body and the head at random.

        Args:
            key: JAX random key for the initial weights.
            architecture: "small" or "resnet18".
            bin_count: Number of redshift bins, which are the input channels.
            parameter_count: Number of inferred parameters.
            band_count: Number of band powers per pair of bins.
        """
        keys = jax.random.split(key, 3)
        self.body = (SmallCnn if architecture == "small" else ResNet18)(keys[0], bin_count)
        self.band_count = band_count
        feature_count = self.body.output_count + band_count * math.comb(bin_count + 1, 2)
        self.linear = jnp.zeros((feature_count, parameter_count))
        self.head = eqx.nn.MLP(feature_count, parameter_count, WIDTH, 1, jax.nn.silu, key=keys[1])
        self.posterior = MixtureDensity(keys[2], parameter_count, parameter_count, WIDTH)
        self.moments = jnp.zeros((2, feature_count))

    def compute_features(self, maps: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """Return the body's outputs and the band powers, (map, feature), in float32.

        Args:
            maps: (map, y, x, bin).
            dtype: The precision of the convolutions.
        """
        pooled = jax.tree.map(lambda leaf: leaf.astype(dtype), self.body)(maps.astype(dtype))
        return jnp.hstack([pooled, compute_band_powers(maps, self.band_count)]) if self.band_count else pooled

    def estimate_parameters(self, features: jax.Array, moments: jax.Array) -> jax.Array:
        """Return the estimated parameters, (map, parameter), in units of the prior's standard deviation.

        Args:
            features: Outputs of `compute_features`, (map, feature).
            moments: Mean and variance, (2, feature), that standardise `features`, which vary by only a few per cent
                between cosmologies.
        """
        x = (features - moments[0]) * jax.lax.rsqrt(moments[1] + 1e-8)
        return x @ self.linear + jax.vmap(self.head)(x)
