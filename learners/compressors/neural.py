"""Neural compression, trained by mean squared error or by variational mutual information (Jeffrey et al. 2021)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import equinox as eqx
import jax
import numpy as np

from lensloop.learners.compressors.protocol import CompressorInput
from lensloop.learners.networks.densities import MixtureDensity
from lensloop.learners.networks.network import Network, TrainingRows, get_network


class SummaryNetwork(eqx.Module):
    """An MLP plus a linear function of the leading whitened axes, so that training starts near score compression."""

    body: eqx.nn.MLP
    shortcut: eqx.nn.Linear
    posterior: MixtureDensity
    """The density of the parameters given the summaries. Only the VMIM loss trains it."""

    def __init__(self, key: jax.Array, feature_count: int, summary_count: int, parameter_count: int, width: int):
        """Initialise the layers at random.

        Args:
            key: JAX random key for the initial weights.
            feature_count: Number of inputs.
            summary_count: Number of outputs.
            parameter_count: Number of inferred parameters.
            width: Number of hidden units per layer.
        """
        keys = jax.random.split(key, 3)
        self.body = eqx.nn.MLP(feature_count, summary_count, width, 2, jax.nn.silu, key=keys[0])
        self.shortcut = eqx.nn.Linear(min(summary_count, feature_count), summary_count, key=keys[1])
        self.posterior = MixtureDensity(keys[2], parameter_count, summary_count, width // 2)

    def __call__(self, data: jax.Array) -> jax.Array:
        """Return the summaries of one row, (summary,).

        Args:
            data: One whitened data vector, (feature,).
        """
        return self.body(data) + self.shortcut(data[: self.shortcut.weight.shape[1]])


def _compute_squared_error(model: SummaryNetwork, data: jax.Array, target: jax.Array) -> jax.Array:
    return ((model(data) - target) ** 2).sum()


def _compute_vmim_loss(model: SummaryNetwork, data: jax.Array, target: jax.Array) -> jax.Array:
    """Return −ln q(target | summaries), whose mean bounds the mutual information (Barber & Agakov 2003)."""
    return -model.posterior.log_prob(target, model(data))


@dataclass(frozen=True)
class NeuralCompressor:
    """A trained `SummaryNetwork`, applied to data @ `whitening` − `centre`."""

    network: Network
    weights: np.ndarray
    whitening: np.ndarray
    centre: np.ndarray

    def __call__(self, data: np.ndarray) -> np.ndarray:
        """Return the summaries, (row, summary).

        Args:
            data: Standardised data vectors, (row, feature).
        """
        return self.network.compute_outputs(self.weights, data @ self.whitening - self.centre)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays to store, by name."""
        return {"weights": self.weights, "whitening": self.whitening, "centre": self.centre}


def fit_mse(inputs: CompressorInput) -> NeuralCompressor:
    """Train summaries that estimate the parameters with the least mean squared error.

    Args:
        inputs: The training rows and emulator of one fold.
    """
    return _train_compressor(inputs, _compute_squared_error, inputs.parameter_count)


def fit_vmim(inputs: CompressorInput) -> NeuralCompressor:
    """Train summaries from which a mixture density network best predicts the parameters.

    Args:
        inputs: The training rows and emulator of one fold.
    """
    return _train_compressor(inputs, _compute_vmim_loss, max(inputs.size, inputs.parameter_count))


def restore_neural_compressor(
    arrays: Mapping[str, np.ndarray], summary_count: int, parameter_count: int, width: int
) -> NeuralCompressor:
    """Rebuild a compressor that `fit_mse` or `fit_vmim` trained.

    Args:
        arrays: The result of its `arrays()`.
        summary_count: Number of outputs.
        parameter_count: Number of inferred parameters.
        width: Number of hidden units per layer.
    """
    # The loss has no influence on the architecture or the outputs.
    sizes = len(arrays["centre"]), summary_count, parameter_count, width
    return NeuralCompressor(get_network(SummaryNetwork, _compute_squared_error, *sizes), **arrays)


def _train_compressor(inputs: CompressorInput, loss: Callable[..., jax.Array], summary_count: int) -> NeuralCompressor:
    training, settings = inputs.training, inputs.settings
    weight = training.row_weight[inputs.rows]
    whitened = training.data[inputs.rows] @ inputs.emulator.whitening
    centre = np.average(whitened, axis=0, weights=weight)
    whitened -= centre
    scale = np.sqrt(np.einsum("r,rf,rf->f", weight, whitened, whitened) / weight.sum()) + 1e-300
    whitened /= scale
    targets = training.posterior_gaussian.whiten(training.row_points)
    targets /= np.sqrt(np.average(targets**2, axis=0, weights=training.row_weight))
    # Early stopping uses a sixth of the training simulations, so that the held-out fold has no influence.
    is_validation = np.unique(training.owner[inputs.rows], return_inverse=True)[1] % 6 == 0
    summary_network = get_network(
        SummaryNetwork, loss, whitened.shape[1], summary_count, inputs.parameter_count, settings.width
    )
    rows = TrainingRows(whitened, targets[inputs.rows], weight, is_validation)
    trained = summary_network.train(rows, settings.learning_rate, settings.weight_decay, inputs.rng)
    return NeuralCompressor(summary_network, trained.weights, inputs.emulator.whitening / scale, centre / scale)
