"""Unconditional flowjax flows, which are quick to build and compile.

flowjax's own masked layers draw their weights through JAX, which takes longer to compile than these flows take to
train. So the layers here hold plain arrays, which NumPy fills.
"""

import math
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flowjax import bijections, distributions

from lensloop.learners.interpret.samples import Samples
from lensloop.learners.networks.network import Network, TrainingRows, TrainingSchedule, get_network
from lensloop.learners.numerics.compilation import apply_in_blocks

LAYER_COUNT = 4
HIDDEN_WIDTH = 32
MAX_LOG_SCALE = 2.0
LEARNING_RATE = 1e-2
SCHEDULE = TrainingSchedule(batch_size=128, steps_per_evaluation=200, max_validation_rows=8192, max_epoch_evaluations=1)


class Autoregressive(bijections.AbstractBijection):
    """Affine autoregressive layers (Papamakarios et al. 2017) from latent to data space; each reverses the
    coordinates.

    Arrays are (layer, input + 1, output), with the biases last. `output_weights` has a skip connection from the
    layer's input, so linear maps are exact. With `output_weights` at zero the bijection is the identity.
    """

    input_weights: Any
    hidden_weights: Any
    output_weights: Any
    shape: tuple[int, ...]
    cond_shape: ClassVar[None] = None

    def inverse_and_log_det(self, y: Any, condition: Any = None) -> tuple[jax.Array, jax.Array]:
        """Return the latent point and ln |det ∂latent/∂y|.

        Args:
            y: (coordinate,), a data point.
            condition: Unused; required by flowjax.
        """

        def apply_layer(x: jax.Array, weights: Any) -> tuple[jax.Array, jax.Array]:
            shift, log_scale = self._compute_affine_parameters(weights, x)
            return ((x - shift) * jnp.exp(-log_scale))[::-1], -log_scale.sum()

        z, log_dets = jax.lax.scan(apply_layer, y, self._mask_weights())
        return z, log_dets.sum()

    def transform_and_log_det(self, x: Any, condition: Any = None) -> tuple[jax.Array, jax.Array]:
        """Return the data point and ln |det ∂data/∂x|.

        Args:
            x: (coordinate,), a latent point.
            condition: Unused; required by flowjax.
        """

        def apply_layer(z: jax.Array, weights: Any) -> tuple[jax.Array, jax.Array]:
            # Each pass makes one more coordinate exact.
            def refine_coordinates(_: int, state: Any) -> Any:
                shift, log_scale = self._compute_affine_parameters(weights, state[0])
                return z[::-1] * jnp.exp(log_scale) + shift, log_scale.sum()

            return jax.lax.fori_loop(0, len(z), refine_coordinates, (z, jnp.zeros((), z.dtype)))

        y, log_dets = jax.lax.scan(apply_layer, x, self._mask_weights(), reverse=True)
        return y, log_dets.sum()

    def _mask_weights(self) -> tuple[jax.Array, ...]:
        """Return weights masked so that each output depends only on earlier coordinates (Germain et al. 2015)."""
        inputs = np.arange(self.shape[0])
        hidden = np.arange(HIDDEN_WIDTH) % max(self.shape[0] - 1, 1)
        return (
            self.input_weights * (np.r_[inputs, -1][:, None] <= hidden),
            self.hidden_weights * (np.r_[hidden, -1][:, None] <= hidden),
            self.output_weights * (np.r_[hidden, inputs, -1][:, None] < np.tile(inputs, 2)),
        )

    @staticmethod
    def _compute_affine_parameters(weights: Any, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        input_weights, hidden_weights, output_weights = weights
        hidden = jax.nn.silu(
            jax.nn.silu(x @ input_weights[:-1] + input_weights[-1]) @ hidden_weights[:-1] + hidden_weights[-1]
        )
        shift, log_scale = jnp.split(
            hidden @ output_weights[:HIDDEN_WIDTH] + x @ output_weights[HIDDEN_WIDTH:-1] + output_weights[-1], 2
        )
        return shift, MAX_LOG_SCALE * jnp.tanh(log_scale / MAX_LOG_SCALE)


class GaussianMixture(distributions.AbstractDistribution):
    """The latent distribution. It supplies multimodality, which affine layers cannot represent."""

    logits: Any
    means: Any
    """(component, coordinate)."""
    log_precisions: Any
    shape: tuple[int, ...]
    cond_shape: ClassVar[None] = None

    def _log_prob(self, x: jax.Array, condition: Any = None) -> jax.Array:
        whitened = (x - self.means) * jnp.exp(self.log_precisions)
        component_log_densities = jax.nn.log_softmax(self.logits) + (self.log_precisions - whitened**2 / 2).sum(1)
        return jax.nn.logsumexp(component_log_densities) - len(x) * math.log(2 * math.pi) / 2

    def _sample(self, key: jax.Array, condition: Any = None) -> jax.Array:
        keys = jax.random.split(key)
        return self.transform_noise(jax.random.uniform(keys[0]), jax.random.normal(keys[1], self.shape))

    def transform_noise(self, uniform: jax.Array, noise: jax.Array) -> jax.Array:
        """Return the mixture sample that the given base random numbers determine.

        Args:
            uniform: Scalar in [0, 1), which selects the component.
            noise: (coordinate,), standard normal.
        """
        component = (jnp.cumsum(jax.nn.softmax(self.logits))[:-1] < uniform).sum()
        return self.means[component] + noise * jnp.exp(-self.log_precisions[component])


def _initialise_arrays(
    dimension: int, component_count: int, mean_offset: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the arrays of a flow of zero mean and unit covariance, with component pairs at ± `mean_offset`."""
    means = np.zeros((component_count, dimension))
    for pair in range(component_count // 2):
        means[2 * pair : 2 * pair + 2, pair % dimension] = np.array([1, -1]) * mean_offset / (1 + pair // dimension)
    return [
        np.zeros(component_count),
        means,
        -np.log(1 - means**2) / 2,
        rng.normal(0, 0.7, (LAYER_COUNT, dimension + 1, HIDDEN_WIDTH)),
        rng.normal(0, HIDDEN_WIDTH**-0.5, (LAYER_COUNT, HIDDEN_WIDTH + 1, HIDDEN_WIDTH)),
        np.zeros((LAYER_COUNT, HIDDEN_WIDTH + dimension + 1, 2 * dimension)),
    ]


def _build_flow(_: jax.Array, dimension: int, component_count: int) -> distributions.Transformed:
    """Return the flow's pytree structure. Its weights come from `Flow.initialise`."""
    arrays = [
        array.astype(np.float32)
        for array in _initialise_arrays(dimension, component_count, 0, np.random.default_rng(0))
    ]
    base = GaussianMixture(*arrays[:3], (dimension,)) if component_count else distributions.StandardNormal((dimension,))
    return distributions.Transformed(base, Autoregressive(*arrays[3:], (dimension,)))


def _compute_weighted_loss(model: Any, x: jax.Array, weight: jax.Array) -> jax.Array:
    return -weight[0] * model.log_prob(x)


@dataclass(frozen=True)
class Flow:
    """A density over whitened coordinates. With `component_count` 0, its latent distribution is a standard normal."""

    dimension: int
    component_count: int
    weights: np.ndarray

    @classmethod
    def initialise(cls, dimension: int, component_count: int, mean_offset: float, rng: np.random.Generator) -> Flow:
        """Return an untrained flow of zero mean and unit covariance.

        Args:
            dimension: Number of coordinates.
            component_count: Gaussian components of the latent distribution.
            mean_offset: Distance of the component means from the origin, in σ. With 0 the flow is a standard normal.
            rng: Random generator for the hidden weights.
        """
        weights = np.concatenate(
            [array.ravel() for array in _initialise_arrays(dimension, component_count, mean_offset, rng)]
        )
        return cls(dimension, component_count, weights.astype(np.float32))

    @property
    def network(self) -> Network:
        return get_network(_build_flow, _compute_weighted_loss, self.dimension, self.component_count)

    def train(self, points: np.ndarray, held_out: np.ndarray, rng: np.random.Generator) -> Flow:
        """Return a copy fitted by maximum likelihood.

        Args:
            points: (row, coordinate), equally weighted training points.
            held_out: (row, coordinate), validation points for early stopping.
            rng: Random generator for minibatches.
        """
        points, held_out = points[np.argsort(-np.square(points).sum(1))], held_out[: SCHEDULE.max_validation_rows]
        # Oversample distant points and downweight them: the objective is unchanged, with less variance in the tails.
        sampling_weights = np.linspace(1e-4, 1, len(points)) ** -0.5
        sampling_weights = np.r_[sampling_weights / sampling_weights.mean(), np.ones(len(held_out))]
        rows = TrainingRows(
            np.r_[points, held_out],
            1 / sampling_weights[:, None],
            sampling_weights,
            np.arange(len(sampling_weights)) >= len(points),
        )
        # Longer training does not reduce the scatter between flows in the tails; training more flows does.
        schedule = replace(SCHEDULE, max_evaluations=8 + self.dimension)
        return replace(self, weights=self.network.train(rows, LEARNING_RATE, 0.0, rng, schedule, self.weights).weights)

    def compute_log_density(self, points: np.ndarray) -> np.ndarray:
        """Return the log density, (row,), in nats.

        Args:
            points: (row, coordinate), whitened.
        """
        return -self.network.compute_losses(self.weights, points, np.ones((len(points), 1)))

    def compute_sample_log_density(self, uniforms: np.ndarray, noise: np.ndarray) -> np.ndarray:
        """Return the log density, (row,), at the samples that the given base random numbers determine.

        Args:
            uniforms: (row,), in [0, 1).
            noise: (row, coordinate), standard normal.
        """
        function = partial(_compile_batched(_compute_sample_log_density, self.network), jax.device_put(self.weights))
        return apply_in_blocks(function, uniforms.astype(np.float32), noise.astype(np.float32)).astype(float)

    def compute_jacobian(self, points: np.ndarray) -> np.ndarray:
        """Return ∂latent / ∂point, (row, latent, coordinate).

        Args:
            points: (row, coordinate), whitened.
        """
        return np.asarray(
            _compile_batched(_compute_jacobian, self.network)(self.weights, points.astype(np.float32)), float
        )


def _compute_sample_log_density(model: Any, uniform: jax.Array, noise: jax.Array) -> jax.Array:
    latent = model.base_dist.transform_noise(uniform, noise)
    return model.base_dist.log_prob(latent) - model.bijection.transform_and_log_det(latent)[1]


def _compute_jacobian(model: Any, point: jax.Array) -> jax.Array:
    return jax.jacfwd(model.bijection.inverse)(point)


@cache
def _compile_batched(function: Any, net: Network) -> Any:
    return jax.jit(lambda weights, *rows: jax.vmap(partial(function, net.build_model(weights)))(*rows))


@dataclass(frozen=True)
class Whitening:
    """A linear map to zero mean and unit covariance, with the least Gaussian directions as the first axes.

    Autoregressive layers fit a curved degeneracy most easily when it is aligned with their axes.
    """

    centre: np.ndarray
    matrix: np.ndarray
    """(parameter, coordinate)."""

    @classmethod
    def fit(cls, samples: Samples) -> Whitening:
        """Return the whitening transform of a distribution.

        Args:
            samples: Weighted samples, (row, parameter).
        """
        variances, axes = np.linalg.eigh(samples.covariance / np.outer(samples.std, samples.std))
        matrix = axes / np.sqrt(variances) / samples.std[:, None]
        whitened = (samples.values - samples.mean) @ matrix
        weighted = whitened.T * (samples.weights / samples.weights.sum())
        # Third and fourth cumulants, each contracted to a matrix that vanishes for a Gaussian (Cardoso 1989).
        skew = np.concatenate([(weighted * column) @ whitened for column in whitened.T])
        kurtosis = (weighted * np.square(whitened).sum(1)) @ whitened - (len(matrix) + 2) * np.eye(len(matrix))
        return cls(samples.mean, matrix @ np.linalg.eigh(4 * skew.T @ skew + kurtosis @ kurtosis)[1][:, ::-1])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        return (values - self.centre) @ self.matrix
