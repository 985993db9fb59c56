"""Networks as flat weight vectors, and their training loop with early stopping."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import paramax
from jax.flatten_util import ravel_pytree

from lensloop.learners.networks.optimiser import OptimiserState, apply_adam_update, initialise_optimiser
from lensloop.learners.numerics.compilation import apply_in_blocks, configure_jax
from lensloop.learners.numerics.resampling import resample_multinomial

MAX_GRADIENT_NORM = 5


@dataclass(frozen=True)
class TrainingSchedule:
    """The batch size, and the criteria for reducing the learning rate and for stopping."""

    batch_size: int = 128
    steps_per_evaluation: int = 25
    """Optimiser steps between two evaluations of the validation loss."""
    max_evaluations: int = 800
    """Maximum number of evaluations."""
    max_validation_rows: int = 2048
    """Maximum number of validation rows. Those with the highest weights are used."""
    max_epoch_evaluations: int = 8
    """Maximum length of an epoch, in evaluations, in the threshold for halving the learning rate."""
    plateau_gain: float = np.inf
    """Once the validation loss has fallen by this much, longer plateaus are tolerated."""
    max_row_loss_increase: float = np.inf
    """Cap on one validation row's loss above its initial value, so that outliers cannot stop training."""


DEFAULT_SCHEDULE = TrainingSchedule()


class Network:
    """One architecture and loss, compiled once."""

    def __init__(self, build: Callable[[jax.Array], Any], loss: Callable[[Any, jax.Array, jax.Array], jax.Array]):
        """Define the compiled functions; JAX traces each at its first call.

        Args:
            build: Maps a JAX random key to an Equinox module.
            loss: `loss(model, x, y)` returns the scalar loss of one row.
        """
        self._build = build
        # Built outside any trace, since flowjax's layers close over arrays.
        trainable, self._static = _partition_trainable(build(jax.random.key(0)))
        self._unravel = ravel_pytree(trainable)[1]
        self._loss = loss
        self._jit_losses = jax.jit(self.trace_losses)
        self._jit_steps = jax.jit(self._run_steps)
        self._jit_outputs = jax.jit(lambda weights, x: jax.vmap(self.build_model(weights))(x))

    def build_model(self, weights: jax.Array) -> Any:
        """Return the module with these weights. Its non-trainable leaves are always those of seed 0.

        Args:
            weights: Flat weights, (weight,).
        """
        return paramax.unwrap(eqx.combine(self._unravel(weights), self._static, is_leaf=_is_frozen))

    def initialise_weights(self, rng: np.random.Generator) -> np.ndarray:
        """Return random initial weights, (weight,).

        Args:
            rng: Source of all random numbers.
        """
        # Each operation was compiled in `__init__`. To compile them as one function takes about five seconds more.
        trainable, _ = _partition_trainable(self._build(jax.random.key(rng.integers(2**31))))
        return np.asarray(ravel_pytree(trainable)[0])

    def trace_losses(self, weights: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        """Return the loss of each row, (row,), inside traced code.

        Args:
            weights: Flat weights, (weight,).
            x: First input of the loss, (row, column).
            y: Second input of the loss, (row, column).
        """
        return jax.vmap(partial(self._loss, self.build_model(weights)))(x, y)

    def compute_losses(self, weights: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return the loss of each row, (row,), for any number of rows. It is computed in float32.

        Args:
            weights: Flat weights, (weight,).
            x: First input of the loss, (row, column).
            y: Second input of the loss, (row, column).
        """
        function = partial(self._jit_losses, jax.device_put(weights))
        return apply_in_blocks(function, x.astype(np.float32), y.astype(np.float32)).astype(float)

    def compute_outputs(self, weights: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the outputs of a callable module, (row, output).

        Args:
            weights: Flat weights, (weight,).
            x: Inputs, (row, column).
        """
        return apply_in_blocks(partial(self._jit_outputs, jax.device_put(weights)), x.astype(np.float32)).astype(float)

    def _run_steps(
        self, state: OptimiserState, x: jax.Array, y: jax.Array, learning_rate: float, weight_decay: float
    ) -> tuple[OptimiserState, jax.Array]:
        def apply_step(carry: OptimiserState, batch: Any) -> tuple[OptimiserState, jax.Array]:
            gradient = jax.grad(lambda weights: self.trace_losses(weights, *batch).mean())(carry.weights)
            carry = apply_adam_update(carry, gradient, learning_rate, weight_decay, _clip_gradient)
            return carry, carry.weights

        state, trajectory = jax.lax.scan(apply_step, state, (x, y))
        # Averaging the iterates removes most of the minibatch noise (Polyak & Juditsky 1992).
        return state, trajectory.mean(0)

    def train(
        self,
        rows: TrainingRows,
        learning_rate: float,
        weight_decay: float,
        rng: np.random.Generator,
        schedule: TrainingSchedule = DEFAULT_SCHEDULE,
        start: np.ndarray | None = None,
    ) -> TrainingResult:
        """Minimise the loss with early stopping. The learning rate halves at each plateau; the fourth ends training.

        Args:
            rows: The training and validation rows.
            learning_rate: Initial learning rate.
            weight_decay: Decoupled weight decay, which is multiplied by the learning rate.
            rng: Source of all random numbers.
            schedule: The batch size and stopping criteria.
            start: Initial weights, (weight,), or None for a random initialisation.
        """
        x, y = rows.x.astype(np.float32), rows.y.astype(np.float32)
        training_rows, held_out = np.flatnonzero(~rows.held_out), np.flatnonzero(rows.held_out)
        held_out = held_out[np.argsort(-rows.weight[held_out], kind="stable")[: schedule.max_validation_rows]]
        cumulative = np.cumsum(rows.weight[training_rows])

        start = best_weights = self.initialise_weights(rng) if start is None else start
        max_losses = self.compute_losses(start, x[held_out], y[held_out]) + schedule.max_row_loss_increase

        def compute_validation_loss(weights: np.ndarray) -> float:
            losses = np.minimum(self.compute_losses(weights, x[held_out], y[held_out]), max_losses)
            return float(np.average(losses, weights=rows.weight[held_out]))

        shape = (schedule.steps_per_evaluation, schedule.batch_size)
        state = initialise_optimiser(start)
        history, stall_count, halving_count = [compute_validation_loss(start)], 0, 0
        best_loss = history[0]
        while halving_count < 4 and len(history) < schedule.max_evaluations:
            batches = training_rows[resample_multinomial(cumulative, shape, rng)]
            state, weights = self._jit_steps(
                state, x[batches], y[batches], learning_rate / 2**halving_count, weight_decay
            )
            history.append(compute_validation_loss(weights))
            stall_count = 0 if history[-1] < best_loss - 1e-3 else stall_count + 1
            if history[-1] < best_loss:
                best_weights, best_loss = np.asarray(weights), history[-1]
            # The tolerated plateau grows with the epoch length and with the index of the best evaluation.
            evaluations_per_epoch = min(len(training_rows) / np.prod(shape), schedule.max_epoch_evaluations)
            max_stall_count = 1 + evaluations_per_epoch // 1 + np.nanargmin(history) // 6
            if stall_count >= max_stall_count + (history[0] - best_loss > schedule.plateau_gain) * (
                4 + 10 * min(evaluations_per_epoch, 2)
            ):
                stall_count, halving_count = 0, halving_count + 1
        return TrainingResult(best_weights, start, np.array(history))


@dataclass(frozen=True)
class TrainingRows:
    """The training and validation rows of a network."""

    x: np.ndarray
    y: np.ndarray
    """`x` and `y` are the inputs of the loss, each (row, column)."""
    weight: np.ndarray
    """(row,): proportional to the probability that a row is drawn, or to its weight in the validation loss."""
    held_out: np.ndarray
    """(row,) of bool: the validation rows. All rows of a simulation must have the same value."""


@dataclass(frozen=True)
class TrainingResult:
    """The outcome of `Network.train`."""

    weights: np.ndarray
    """(weight,): the weights with the lowest validation loss."""
    start: np.ndarray
    history: np.ndarray
    """(evaluation,): the validation loss, starting with that of `start`."""


def _clip_gradient(gradient: jax.Array) -> jax.Array:
    return gradient / jnp.maximum(jnp.linalg.norm(gradient) / MAX_GRADIENT_NORM, 1)


def _is_frozen(leaf: Any) -> bool:
    return isinstance(leaf, paramax.NonTrainable)


def _partition_trainable(model: Any) -> tuple[Any, Any]:
    return eqx.partition(model, eqx.is_inexact_array, is_leaf=_is_frozen)


@lru_cache(maxsize=32)
def get_network(build: Callable[..., Any], loss: Callable[..., jax.Array], *sizes: int) -> Network:
    """Return the compiled form of `build(key, *sizes)`, which is cached per process.

    Args:
        build: Maps a JAX random key and `sizes` to an Equinox module.
        loss: `loss(model, x, y)` returns the scalar loss of one row.
        *sizes: The architecture's dimensions.
    """
    configure_jax()
    return Network(lambda key: build(key, *sizes), loss)
