"""Training of one map network per fold. Weights are flat vectors, as in the store."""

import itertools
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

from lensloop.learners.cnn.architectures import MapNetwork
from lensloop.learners.cnn.batches import (
    Batch,
    BatchLayout,
    MapPool,
    TrainingExamples,
    sample_batch,
    upload_noise_basis,
    upload_pool,
)
from lensloop.learners.cnn.inputs import Maps
from lensloop.learners.networks.optimiser import OptimiserState, apply_adam_update, initialise_optimiser
from lensloop.learners.settings import MapNetworkSettings

LEARNING_RATES = {"small": 0.01, "resnet18": 0.001}
WEIGHT_DECAY = 0.05
STORED_FRACTION = 0.5
"""Fraction of a batch that is stored realisations. The rest has new noise, for which no other summary is known."""
VARIANCE_UPDATE_RATE = 0.1
STANDARDISATION_MAP_COUNT = 256
LOSS_HISTORY_LENGTH = 20
MAX_GRADIENT_NORM = 1.0
MAX_INFERENCE_VALUES = 2**24
"""Limit on pixels × bins of the maps in one call, which on the sphere are whole footprints."""


class _TrainingState(NamedTuple):
    optimiser: OptimiserState
    """Its vector holds the network's weights, and then the gain of the other summaries, (parameter, parameter)."""
    variance: jax.Array | np.ndarray
    """A moving average of the features' variance within a batch, (feature,)."""
    loss_sum: jax.Array | np.ndarray
    """The sum of the losses in the current interval of the history."""


class CnnTrainer:
    """One architecture and loss, compiled once for a fixed batch size."""

    def __init__(self, settings: MapNetworkSettings, bin_count: int, parameter_count: int, band_count: int) -> None:
        """Define the compiled functions; JAX traces each at its first call.

        Args:
            settings: The architecture, loss, batch size and learning rate.
            bin_count: Number of redshift bins, which are the input channels.
            parameter_count: Number of inferred parameters.
            band_count: Number of band powers per pair of bins that the network's head receives.
        """
        self.settings, self._parameter_count = settings, parameter_count
        self._build = lambda seed: MapNetwork(
            jax.random.key(seed), settings.architecture, bin_count, parameter_count, band_count
        )
        arrays, self._static = eqx.partition(self._build(0), eqx.is_inexact_array)
        self._unravel, self._feature_count = ravel_pytree(arrays)[1], arrays.moments.shape[1]
        is_mixed_precision = settings.architecture == "resnet18" and jax.default_backend() == "gpu"
        self._training_dtype = jnp.bfloat16 if is_mixed_precision else jnp.float32
        self._jit_step = jax.jit(self._apply_step)
        self._jit_features = jax.jit(self._compute_features)
        self._jit_outputs = jax.jit(self._estimate_parameters)

    def initialise_weights(self, seed: int) -> np.ndarray:
        """Return random initial weights, (weight,).

        Args:
            seed: Seed of the JAX random key.
        """
        return _flatten_weights(self._build(seed))

    def compute_outputs(self, weights: np.ndarray, maps: Sequence[np.ndarray]) -> np.ndarray:
        """Return the estimated parameters, (map, parameter). Each row depends on its own map only.

        Args:
            weights: Weights of one network, (weight,).
            maps: Noisy maps, each (bin, y, x).
        """
        return self._apply_in_batches(self._jit_outputs, weights, maps)

    def train(
        self, start: np.ndarray, maps: Maps, folds: Sequence[TrainingExamples], step_count: int, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Train every fold's network. There is no early stopping, so a held-out fold has no influence on its network.

        Args:
            start: Initial weights, (fold, weight).
            maps: Provides the noise model and the geometry.
            folds: For each fold, the simulations that its network trains on.
            step_count: Number of optimiser steps.
            seed: Seed of the batches. The folds share their noise, which keeps their networks similar.

        Returns:
            The weights, (fold, weight), and the mean training loss in up to `LOSS_HISTORY_LENGTH` intervals, (fold,
            interval). A fold without simulations keeps its weights, and its losses are NaN.
        """
        stored_count = round(STORED_FRACTION * self.settings.batch)
        layout = BatchLayout(
            self.settings.batch - stored_count, stored_count, maps.example_tile_count or 1, tuple(maps.symmetries)
        )
        noise_basis = upload_noise_basis(maps, np.random.default_rng(seed))
        bounds = np.linspace(0, step_count, min(LOSS_HISTORY_LENGTH, step_count) + 1).astype(int)
        weights, losses = start.copy(), np.full((len(start), len(bounds) - 1), np.nan)
        max_simulation_count = max(len(examples.clean) for examples in folds)
        for fold, examples in enumerate(folds):
            if not examples.clean:
                continue
            gain = np.eye(self._parameter_count, dtype=np.float32).ravel() / 2
            optimiser = initialise_optimiser(np.concatenate([start[fold], gain]))
            state = _TrainingState(optimiser, np.zeros(self._feature_count, np.float32), np.zeros((), np.float32))
            rng, is_pool_complete = np.random.default_rng([seed, fold]), False
            for interval, (first, last) in enumerate(itertools.pairwise(bounds.tolist())):
                if not is_pool_complete:
                    pool, is_pool_complete = upload_pool(examples, maps, max_simulation_count, rng)
                # This loop only enqueues work. Inside `lax.fori_loop`, a step takes four times as long on a CPU.
                for step in range(first, last):
                    batch = _sample_step_batch(seed, step, pool, noise_basis, layout=layout)
                    state = self._jit_step(state, batch, step, step_count)
                losses[fold, interval] = float(state.loss_sum) / (last - first)
                state = state._replace(loss_sum=np.zeros((), np.float32))
            trained = np.asarray(state.optimiser.weights)[: -gain.size]
            map_count = max(STANDARDISATION_MAP_COUNT // len(examples.noisy), 1)
            sample = [noisy for realisations in examples.noisy for noisy in realisations[:map_count]]
            weights[fold] = self.standardise_features(trained, sample, np.asarray(state.variance))
        return weights, losses

    def standardise_features(
        self, weights: np.ndarray, maps: Sequence[np.ndarray], variance: np.ndarray | None = None
    ) -> np.ndarray:
        """Return `weights` with the moments of the network's features replaced.

        Args:
            weights: Weights of one network, (weight,).
            maps: The noisy maps that give the mean, each (bin, y, x).
            variance: The features' variance in training, (feature,); by default that of `maps`.
        """
        features = self._apply_in_batches(self._jit_features, weights, maps)
        moments = np.array([features.mean(0), features.var(0) if variance is None else variance], np.float32)
        return _flatten_weights(eqx.tree_at(lambda model: model.moments, self._build_model(weights), moments))

    def _apply_in_batches(
        self, function: Callable[..., jax.Array], weights: np.ndarray, maps: Sequence[np.ndarray]
    ) -> np.ndarray:
        on_device = jax.device_put(weights)
        batch_size = min(self.settings.batch, max(MAX_INFERENCE_VALUES // maps[0].size, 1))
        batches = (
            np.arange(start, start + batch_size).clip(max=len(maps) - 1) for start in range(0, len(maps), batch_size)
        )
        # A GPU would round to TF32, and a stored network must give the same outputs on any device.
        with jax.default_matmul_precision("highest"):
            outputs = [np.asarray(function(on_device, np.array([maps[i] for i in batch]))) for batch in batches]
        return np.concatenate(outputs)[: len(maps)].astype(float)

    def _build_model(self, weights: jax.Array | np.ndarray) -> MapNetwork:
        return eqx.combine(self._unravel(jnp.asarray(weights)), self._static)

    def _compute_features(self, weights: jax.Array, maps: jax.Array) -> jax.Array:
        return self._build_model(weights).compute_features(jnp.moveaxis(maps.astype(jnp.float32), 1, -1))

    def _estimate_parameters(self, weights: jax.Array, maps: jax.Array) -> jax.Array:
        model = self._build_model(weights)
        return model.estimate_parameters(self._compute_features(weights, maps), model.moments)

    def _compute_loss(
        self, vector: jax.Array, batch: Batch, variance: jax.Array, update_rate: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the loss of a batch, and the updated moving average `variance`."""
        weights, gain = jnp.split(vector, [len(vector) - self._parameter_count**2])
        model = self._build_model(weights)
        features = model.compute_features(batch.maps, self._training_dtype)
        # Batch renormalisation (Ioffe 2017): the value of the moving average, and the gradient of the batch's variance.
        batch_variance = features.var(0) + 1e-12
        variance += update_rate * (jax.lax.stop_gradient(batch_variance) - variance)
        moments = jnp.array([features.mean(0), batch_variance * jax.lax.stop_gradient(variance / batch_variance)])
        fresh, stored = jnp.split(
            model.estimate_parameters(features, moments), [len(features) - len(batch.summary_estimates)]
        )
        # Where the other summaries are known, the loss is that of the joint estimate, so repeating them gains nothing.
        joint = stored + (batch.summary_estimates - stored) @ gain.reshape(self._parameter_count, -1)
        estimate = jnp.concatenate([fresh, joint])
        if self.settings.loss == "mse":
            return jnp.mean(jnp.sum((batch.targets - estimate) ** 2, axis=1)), variance
        # The negative of a lower bound on the mutual information (Barber & Agakov 2003). Modelling the error instead of
        # the parameters keeps the outputs of all folds in similar coordinates.
        return -jnp.mean(jax.vmap(model.posterior.log_prob)(batch.targets - estimate, estimate)), variance

    def _apply_step(self, state: _TrainingState, batch: Batch, step: int, step_count: int) -> _TrainingState:
        (loss, variance), gradient = jax.value_and_grad(self._compute_loss, has_aux=True)(
            state.optimiser.weights, batch, state.variance, jnp.maximum(1 / (step + 1), VARIANCE_UPDATE_RATE)
        )
        peak_rate = self.settings.learning_rate or LEARNING_RATES[self.settings.architecture]
        progress = (step + 0.5) / step_count
        learning_rate = peak_rate * jnp.minimum(20 * progress, 1) * (1 - progress)
        optimiser = apply_adam_update(state.optimiser, gradient, learning_rate, WEIGHT_DECAY, _clip_gradient)
        return _TrainingState(optimiser, variance, state.loss_sum + loss)


@partial(jax.jit, static_argnames="layout")
def _sample_step_batch(seed: int, step: int, pool: MapPool, noise_basis: jax.Array, layout: BatchLayout) -> Batch:
    return sample_batch(jax.random.fold_in(jax.random.key(seed), step), pool, noise_basis, layout)


get_cnn_trainer = lru_cache(maxsize=2)(CnnTrainer)


def _clip_gradient(gradient: jax.Array) -> jax.Array:
    return optax.clip_by_global_norm(MAX_GRADIENT_NORM).update(gradient, optax.EmptyState())[0]


def _flatten_weights(model: MapNetwork) -> np.ndarray:
    return np.asarray(ravel_pytree(eqx.filter(model, eqx.is_inexact_array))[0])
